/* Just enough CUDA to run backend.cu on a CPU, for tests. It checks logic, not speed or drivers.
 *
 * Each thread of a block is a fiber. A warp runs as far ahead of the others as its barriers allow,
 * so a missing __syncthreads() gives a wrong answer every time instead of once in a while. Device
 * memory is unreadable outside kernels and copies, starts as NaN, and lies between guard bytes.
 * A vector load must be aligned, and a result or an event must be waited for before it is read.
 * An upload's source may not change before a wait, and a divergent barrier or shuffle is refused.
 *
 * It cannot show races between blocks or streams, limits on registers or shared memory, or faults
 * in the code that nvcc generates. */
#ifndef GPUREADY_EMULATOR_H
#define GPUREADY_EMULATOR_H

#include <math.h>
#include <stdint.h>
#include <string.h>

#include <functional>
#include <type_traits>

#define __global__
#define __device__
#define __host__
#define __launch_bounds__(threads)
#define __shared__ static /* blocks run one at a time */

struct dim3 {
    unsigned x, y;
    dim3(unsigned width = 1, unsigned height = 1) : x(width), y(height) {}
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t {
    cudaSuccess,
    cudaErrorInvalidValue,
    cudaErrorInvalidConfiguration,
    cudaErrorMemoryAllocation,
    cudaErrorNoKernelImageForDevice,
    cudaErrorIllegalAddress,
    cudaErrorMisalignedAddress,
    cudaErrorLaunchFailure,
    cudaErrorNotReady,
};
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum cudaMemoryType { cudaMemoryTypeUnregistered, cudaMemoryTypeDevice };
enum { cudaStreamNonBlocking };
using cudaStream_t = struct Stream *;
using cudaEvent_t = struct Event *;

struct cudaPointerAttributes {
    cudaMemoryType type;
};

struct cudaDeviceProp {
    const char *name;
    size_t totalGlobalMem;
    int major, minor;
};

const char *cudaGetErrorName(cudaError_t error);
const char *cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetLastError();
cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device);
cudaError_t cudaMalloc(void **memory, size_t bytes);
cudaError_t cudaFree(void *memory);
cudaError_t cudaMemGetInfo(size_t *free, size_t *total);
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *memory);
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind, cudaStream_t);
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, int flags);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaEventCreate(cudaEvent_t *event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end);
cudaError_t cudaEventDestroy(cudaEvent_t event);

inline cudaError_t cudaGetDeviceCount(int *count) { return *count = 1, cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

namespace emulator {

uint32_t exchange(uint32_t value, int lane_mask);
void run_grid(dim3 grid, unsigned threads, bool arguments_valid, const std::function<void()> &body);
bool on_device(const void *memory, size_t bytes);

void misaligned();

/* A kernel's argument that is a struct needs an is_valid() of its own. */
template <typename T> std::enable_if_t<!std::is_class_v<T>, bool> is_valid(T) { return true; }
template <typename T> bool is_valid(T *pointer) { return !pointer || on_device(pointer, 1); }
template <typename... T> bool all_valid(const T &...values) { return (is_valid(values) && ...); }

template <typename T> struct alignas(4 * sizeof(T)) Vector {
    T x, y, z, w;

    Vector(const Vector &other) {
        const void *address = &other;
        asm("" : "+r"(address)); /* or the compiler would take the alignment for granted */
        if ((uintptr_t)address % sizeof *this) misaligned();
        memcpy((void *)this, address, sizeof *this);
    }
};

template <typename... Parameters>
void launch(void (*kernel)(Parameters...), dim3 grid, unsigned threads, Parameters... arguments) {
    run_grid(grid, threads, all_valid(arguments...), [&] { kernel(arguments...); });
}

template <typename To, typename From> To same_bits(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

} // namespace emulator

using uint4 = emulator::Vector<unsigned>;
using float4 = emulator::Vector<float>;
using ushort4 = emulator::Vector<uint16_t>;
using char4 = emulator::Vector<int8_t>;

void __syncthreads();

/* Only whole warps may shuffle; the scheduler refuses anything else. */
template <typename T> T __shfl_xor_sync(unsigned, T value, int lane_mask) {
    return emulator::same_bits<T>(
        emulator::exchange(emulator::same_bits<uint32_t>(value), lane_mask));
}

/* The product is exact, so this is fused but for a rare second rounding, and needs no call. */
#define fmaf(a, b, c) ((float)((double)(a) * (double)(b) + (double)(c)))

template <typename T> T __ldg(const T *address) { return *address; }

inline int __float_as_int(float value) { return emulator::same_bits<int>(value); }
inline float __int_as_float(int bits) { return emulator::same_bits<float>(bits); }
inline int __float2int_rn(float value) { return isnan(value) ? 0 : (int)lrintf(value); }

inline int __dp4a(int a, int b, int sum) {
    return sum + (int8_t)a * (int8_t)b + (int8_t)(a >> 8) * (int8_t)(b >> 8) +
           (int8_t)(a >> 16) * (int8_t)(b >> 16) + (a >> 24) * (b >> 24);
}

#endif
