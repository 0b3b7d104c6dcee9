/* The CUDA back end. nvcc builds it for a GPU; a C++ compiler builds it on the emulator. */
#ifdef __CUDACC__
#include <cuda_runtime.h>
#define KERNELS_NAME "cuda"
#else
#include "emulator.h"
#define KERNELS_NAME "emulated"
#endif

#include <math.h>
#include <stdio.h>

#include <vector>

extern "C" {
#include "../backend.h"
}
#include "kernels.cuh"

namespace {

struct Cuda : Backend {
    int ordinal;
    cudaStream_t compute, transfer; /* experts arrive on the second while the first works */
    std::vector<void *> reserved;
    RoundedBlock *rounded;
    size_t rounded_blocks;
};

Cuda &cuda(Backend *backend) { return *static_cast<Cuda *>(backend); }

const char *remedy(cudaError_t error) {
    switch (error) {
    case cudaErrorMemoryAllocation:
        return "free the GPU, or use a smaller quantization, --tokens or --expert-mb";
    case cudaErrorIllegalAddress:
    case cudaErrorMisalignedAddress:
    case cudaErrorLaunchFailure:
        return "NVIDIA's compute-sanitizer names the faulty kernel, and --backend cpu avoids it";
    case cudaErrorNoKernelImageForDevice:
        return "rebuild for this GPU with `gpuready build --backend cuda`";
    default: return "`gpuready preflight` finds the cause, and --backend cpu needs no GPU";
    }
}

void check(cudaError_t error, const char *what) {
    if (error != cudaSuccess)
        fail(error == cudaErrorMemoryAllocation ? DEVICE_FULL : NO_BACKEND, remedy(error),
             "%s: %s (%s)", what, cudaGetErrorString(error), cudaGetErrorName(error));
}
#define CHECK(call) check(call, #call)

template <typename... Parameters, typename... Arguments>
void launch(Backend *backend, void (*kernel)(Parameters...), dim3 grid, Arguments... arguments) {
#ifdef __CUDACC__
    kernel<<<grid, THREADS, 0, cuda(backend).compute>>>(arguments...);
#else
    emulator::launch(kernel, grid, THREADS, static_cast<Parameters>(arguments)...);
#endif
    check(cudaGetLastError(), "a CUDA kernel could not be launched");
    backend->launches++;
}

void finish(Backend *backend) { CHECK(cudaStreamSynchronize(cuda(backend).compute)); }

void *reserve(Backend *backend, size_t bytes) {
    void *memory;
    char what[64];
    snprintf(what, sizeof what, "cannot reserve %.1f MB more on the GPU", (double)bytes / 1e6);
    check(cudaMalloc(&memory, bytes), what);
    cuda(backend).reserved.push_back(memory);
    return memory;
}

size_t free_bytes(Backend *) {
    size_t free, total;
    CHECK(cudaMemGetInfo(&free, &total));
    return free;
}

bool is_on_device(Backend *, const void *memory) {
    cudaPointerAttributes attributes;
    CHECK(cudaPointerGetAttributes(&attributes, memory));
    return attributes.type == cudaMemoryTypeDevice;
}

void copy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
    CHECK(cudaMemcpyAsync(to, from, bytes, kind, stream));
    CHECK(cudaStreamSynchronize(stream));
}

void upload(Backend *backend, void *to, const void *host, size_t bytes) {
    copy(to, host, bytes, cudaMemcpyHostToDevice, cuda(backend).compute);
}

void download(Backend *backend, void *host, const void *from, size_t bytes) {
    copy(host, from, bytes, cudaMemcpyDeviceToHost, cuda(backend).compute);
}

size_t key_cells(const AttentionShape &shape) {
    return (size_t)shape.kv_heads * shape.context * shape.head_dim;
}

size_t cache_bytes(const AttentionShape *shape) { return 2 * key_cells(*shape) * sizeof(float); }

size_t matrix_bytes(const Matrix *matrix) {
    return matrix->rows * row_bytes(matrix->type, matrix->cols);
}

void fill(Backend *backend, const Matrix *matrix, int first, int count, const void *host) {
    size_t stride = row_bytes(matrix->type, matrix->cols);
    CHECK(cudaSetDevice(cuda(backend).ordinal)); /* each thread has its own current device */
    copy((char *)matrix->data + first * stride, host, count * stride, cudaMemcpyHostToDevice,
         cuda(backend).transfer);
}

void embed(Backend *backend, const Matrix *table, const int32_t *ids, int count, float scale,
           float *out) {
    launch(backend, embed_rows, count, table->type, (const char *)table->data, ids, table->cols,
           scale, out);
}

void rmsnorm(Backend *backend, const float *x, const float *weight, int count, int dim,
             float epsilon, float *out) {
    launch(backend, rmsnorm_rows, count, x, weight, dim, epsilon, out);
}

void gather(Backend *backend, const float *x, const int32_t *rows, int count, int dim, float *out) {
    launch(backend, gather_rows, count, x, rows, dim, out);
}

void mix(Backend *backend, const float *x, const int32_t *rows, const float *weights, int count,
         int ways, int dim, float *out) {
    launch(backend, mix_rows, count, x, rows, weights, ways, dim, out);
}

const RoundedBlock *round_inputs(Backend *backend, const float *x, size_t blocks) {
    Cuda &gpu = cuda(backend);
    if (blocks > gpu.rounded_blocks) { /* doubling bounds what the outgrown buffers waste */
        gpu.rounded_blocks = MAX(blocks, 2 * gpu.rounded_blocks);
        gpu.rounded = (RoundedBlock *)reserve(backend, gpu.rounded_blocks * sizeof(RoundedBlock));
    }
    launch(backend, round_blocks, (unsigned)CEIL_DIV(blocks, WARPS), x, blocks, gpu.rounded);
    return gpu.rounded;
}

void multiply(Backend *backend, const float *x, const Product *products, int count) {
#define KERNEL(name, id) multiply_rows<TYPE_##name>,
    static decltype(&multiply_rows<TYPE_F32>) const KERNELS[] = {TENSOR_TYPES(KERNEL)};
    int first, end;
    product_span(products, count, &first, &end);
    size_t cols = products->weights->cols, blocks = cols / BLOCK;
    const RoundedBlock *rounded = nullptr;
    for (const Product *p = products; p < products + count; p++) {
        const Matrix &matrix = *p->weights;
        const void *inputs = x + p->first * cols;
        if (is_quantized(matrix.type)) {
            if (!rounded) rounded = round_inputs(backend, x + first * cols, (end - first) * blocks);
            inputs = rounded + (p->first - first) * blocks;
        }
        dim3 grid(CEIL_DIV(matrix.rows, WARPS), CEIL_DIV(p->count, TILE));
        launch(backend, KERNELS[matrix.type], grid, (const char *)matrix.data,
               p->gate ? (const char *)p->gate->data : nullptr, p->bias, matrix.rows, matrix.cols,
               inputs, p->count, p->scale, p->accumulate, p->out + (size_t)p->first * matrix.rows);
    }
}

void encode_positions(Backend *backend, const Attention *a, float *x, const float *norm,
                      int heads) {
    if (norm)
        rmsnorm(backend, x, norm, a->count * heads, a->shape.head_dim, a->shape.norm_epsilon, x);
    launch(backend, rotate_heads, dim3(heads, a->count), x, a->rotations, a->shape, a->position);
}

void attend(Backend *backend, const Attention *a) {
    const AttentionShape &shape = a->shape;
    float *keys = a->cache, *values = keys + key_cells(shape);
    encode_positions(backend, a, a->q, a->q_norm, shape.heads);
    encode_positions(backend, a, a->k, a->k_norm, shape.kv_heads);
    launch(backend, append_heads, dim3(shape.kv_heads, a->count), a->k, a->v, shape, a->position,
           keys, values);
    launch(backend, attend_heads, dim3(shape.heads, a->count), a->q, keys, values, shape,
           a->position, a->out);
}

void close_cuda(Backend *backend) {
    Cuda *gpu = &cuda(backend);
    finish(backend);
    for (void *memory : gpu->reserved) CHECK(cudaFree(memory));
    CHECK(cudaStreamDestroy(gpu->compute));
    CHECK(cudaStreamDestroy(gpu->transfer));
    delete gpu;
}

void start_device(Cuda *gpu) {
    int devices = 0;
    check(cudaGetDeviceCount(&devices), "CUDA found no usable GPU");
    if (gpu->ordinal >= devices)
        fail(NO_BACKEND, "check --device", "CUDA sees %d GPU(s), so there is no device %d",
             devices, gpu->ordinal);
    cudaDeviceProp device;
    CHECK(cudaSetDevice(gpu->ordinal));
    CHECK(cudaGetDeviceProperties(&device, gpu->ordinal));
    snprintf(gpu->device, sizeof gpu->device, "%.200s, %.1f GB, sm_%d%d", device.name,
             (double)device.totalGlobalMem / 1e9, device.major, device.minor);
    CHECK(cudaStreamCreateWithFlags(&gpu->compute, cudaStreamNonBlocking));
    CHECK(cudaStreamCreateWithFlags(&gpu->transfer, cudaStreamNonBlocking));
}

} // namespace

Backend *cuda_open(int device) {
    Cuda *gpu = new Cuda();
    gpu->name = gpu->kernels = KERNELS_NAME;
    gpu->threads = 1;
    gpu->ordinal = device;
    start_device(gpu);
    gpu->reserve = reserve;
    gpu->free_bytes = free_bytes;
    gpu->is_on_device = is_on_device;
    gpu->upload = upload;
    gpu->download = download;
    gpu->cache_bytes = cache_bytes;
    gpu->matrix_bytes = matrix_bytes;
    gpu->fill = fill;
    gpu->embed = embed;
    gpu->rmsnorm = rmsnorm;
    gpu->multiply = multiply;
    gpu->attend = attend;
    gpu->gather = gather;
    gpu->mix = mix;
    gpu->finish = finish;
    gpu->close = close_cuda;
    return gpu;
}
