/* Just enough CUDA to run backend.cu on a CPU, for tests. It checks logic, not speed or drivers.
 *
 * Each thread of a block is a fiber. A warp runs as far ahead of the others as its barriers allow,
 * so a missing __syncthreads() gives a wrong answer every time instead of once in a while. Device
 * memory is unreadable outside kernels and copies, starts as NaN, and lies between guard bytes. */
#ifndef GPUREADY_EMULATOR_H
#define GPUREADY_EMULATOR_H

#include <math.h>
#include <stdint.h>
#include <string.h>

#include <functional>

#define __global__
#define __device__
#define __shared__ static /* blocks run one at a time */

struct dim3 {
    unsigned x, y;
    dim3(unsigned width = 1, unsigned height = 1) : x(width), y(height) {}
};
extern dim3 threadIdx, blockIdx, gridDim;

enum cudaError_t {
    cudaSuccess,
    cudaErrorInvalidValue,
    cudaErrorInvalidConfiguration,
    cudaErrorMemoryAllocation,
    cudaErrorNoKernelImageForDevice,
    cudaErrorIllegalAddress,
    cudaErrorMisalignedAddress,
    cudaErrorLaunchFailure,
};
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum cudaMemoryType { cudaMemoryTypeUnregistered, cudaMemoryTypeDevice };
enum { cudaStreamNonBlocking };
using cudaStream_t = void *;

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

/* There is one device, and everything is finished by the time that its call returns. */
inline cudaError_t cudaGetDeviceCount(int *count) { return *count = 1, cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t *, int) { return cudaSuccess; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

namespace emulator {

uint32_t exchange(uint32_t value, int lane_mask);
void run_grid(dim3 grid, unsigned threads, bool arguments_valid, const std::function<void()> &body);
bool on_device(const void *memory, size_t bytes);

template <typename T> bool is_valid(T) { return true; }
template <typename T> bool is_valid(T *pointer) { return !pointer || on_device(pointer, 1); }

template <typename... Parameters>
void launch(void (*kernel)(Parameters...), dim3 grid, unsigned threads, Parameters... arguments) {
    run_grid(grid, threads, (is_valid(arguments) && ...), [&] { kernel(arguments...); });
}

template <typename To, typename From> To same_bits(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

} // namespace emulator

void __syncthreads();

/* Only whole warps may shuffle; the scheduler refuses anything else. */
template <typename T> T __shfl_xor_sync(unsigned, T value, int lane_mask) {
    return emulator::same_bits<T>(
        emulator::exchange(emulator::same_bits<uint32_t>(value), lane_mask));
}

inline int __float_as_int(float value) { return emulator::same_bits<int>(value); }
inline int __float2int_rn(float value) { return isnan(value) ? 0 : (int)lrintf(value); }

inline int __dp4a(int a, int b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (int8_t)(a >> shift) * (int8_t)(b >> shift);
    return sum;
}

inline unsigned __vsub4(unsigned a, unsigned b) {
    unsigned result = 0;
    for (int shift = 0; shift < 32; shift += 8)
        result |= (((a >> shift) - (b >> shift)) & 0xff) << shift;
    return result;
}

#endif
