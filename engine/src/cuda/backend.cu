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

#include <deque>
#include <vector>

extern "C" {
#include "../panels.h"
}
#include "attention.cuh"
#include "products.cuh"
#include "routing.cuh"
#include "rows.cuh"

#ifndef __CUDACC__ /* lets the emulator check the pointers within a kernel's arguments */
#define POINTERS(type, ...)                                                                       \
    static bool is_valid(const type &it) { return emulator::all_valid(__VA_ARGS__); }
POINTERS(Target, it.weights, it.gate, it.bias, it.out)
POINTERS(Job, it.targets[0], it.targets[1], it.targets[2], it.stack.spans, it.x, it.rounded)
POINTERS(Norm, it.weight, it.addend_weight, it.addend, it.x, it.out)
POINTERS(Attention, it.q_norm, it.k_norm, it.rotations, it.q, it.k, it.v, it.q_latent, it.out,
         it.cache)
POINTERS(Routing, it.logits, it.bias, it.choices, it.weights, it.rows, it.tokens, it.spans, it.uses)
#endif

namespace {

/* The end of an activity, in the order of the compute stream. */
struct Mark {
    cudaEvent_t event;
    Activity activity;
};

struct Scratch {
    void *memory;
    size_t bytes;
};

struct Cuda : Backend {
    int ordinal;
    cudaStream_t compute, transfer; /* experts arrive on the second while the first works */
    bool busy;                      /* with kernels that nobody has waited for */
    std::vector<void *> reserved;
    std::deque<std::vector<char>> uploads; /* until the next wait */
    Scratch rounded, partials;
    /* What `rounded` holds, if the last operation rounded its output as it wrote it. */
    const float *rounded_from;
    size_t rounded_cells;

    std::deque<Mark> marks; /* the first is where the time not yet in the profile begins */
    size_t marks_passed;
    std::vector<cudaEvent_t> spare_events;
    double settled_at, timed; /* the host's clock, and the seconds between marks since then */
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
void launch(Backend *backend, void (*kernel)(Parameters...), dim3 grid, int threads,
            Arguments... arguments) {
#ifdef __CUDACC__
    kernel<<<grid, threads, 0, cuda(backend).compute>>>(arguments...);
#else
    emulator::launch(kernel, grid, threads, static_cast<Parameters>(arguments)...);
#endif
    check(cudaGetLastError(), "a CUDA kernel could not be launched");
    backend->profile.launches++;
    cuda(backend).busy = true;
    cuda(backend).rounded_from = nullptr;
}

/* ---- Time. */

void charge(Backend *backend, Activity activity) {
    Cuda &gpu = cuda(backend);
    if (gpu.spare_events.empty()) CHECK(cudaEventCreate(&gpu.spare_events.emplace_back()));
    gpu.marks.push_back({gpu.spare_events.back(), activity});
    gpu.spare_events.pop_back();
    CHECK(cudaEventRecord(gpu.marks.back().event, gpu.compute));
}

void drop_mark(Cuda &gpu) {
    gpu.spare_events.push_back(gpu.marks.front().event);
    gpu.marks.pop_front();
}

void read_passed_marks(Cuda &gpu) {
    for (; gpu.marks_passed > 1; gpu.marks_passed--) {
        float milliseconds;
        CHECK(cudaEventElapsedTime(&milliseconds, gpu.marks[0].event, gpu.marks[1].event));
        gpu.profile.seconds[gpu.marks[1].activity] += milliseconds * 1e-3;
        gpu.timed += milliseconds * 1e-3;
        drop_mark(gpu);
    }
}

/* Comes before a copy to the host, which may itself block: the device is then busy meanwhile. */
void prepare_to_wait(Cuda &gpu) {
    read_passed_marks(gpu);
    gpu.profile.synchronizations++;
}

void wait(Cuda &gpu) {
    CHECK(cudaStreamSynchronize(gpu.compute));
    gpu.marks_passed = gpu.marks.size();
    gpu.uploads.clear();
    gpu.busy = false;
}

void finish(Backend *backend) {
    if (!cuda(backend).busy) return;
    prepare_to_wait(cuda(backend));
    wait(cuda(backend));
}

/* What the marks do not cover was the host's own time. */
void settle(Backend *backend) {
    Cuda &gpu = cuda(backend);
    finish(backend);
    read_passed_marks(gpu);
    while (!gpu.marks.empty()) drop_mark(gpu);
    double now = seconds_now();
    gpu.profile.seconds[TIME_OTHER] += MAX(now - gpu.settled_at - gpu.timed, 0);
    gpu.settled_at = now;
    gpu.timed = 0;
    gpu.marks_passed = 0;
    charge(backend, TIME_OTHER);
}

/* ---- Memory. */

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

/* Does not wait, so it copies from bytes that will outlast the caller's. */
void upload(Backend *backend, void *to, const void *host, size_t bytes) {
    auto &kept = cuda(backend).uploads.emplace_back((const char *)host, (const char *)host + bytes);
    CHECK(cudaMemcpyAsync(to, kept.data(), bytes, cudaMemcpyHostToDevice, cuda(backend).compute));
    cuda(backend).rounded_from = nullptr;
}

void download(Backend *backend, void *host, const void *from, size_t bytes) {
    prepare_to_wait(cuda(backend));
    CHECK(cudaMemcpyAsync(host, from, bytes, cudaMemcpyDeviceToHost, cuda(backend).compute));
    wait(cuda(backend));
}

void *at_least(Backend *backend, Scratch &scratch, size_t bytes) {
    if (bytes > scratch.bytes) { /* doubling bounds what the outgrown buffers waste */
        scratch.bytes = MAX(bytes, 2 * scratch.bytes);
        scratch.memory = reserve(backend, scratch.bytes);
    }
    return scratch.memory;
}

size_t cache_bytes(const AttentionShape *shape) {
    return shape->kv_heads * head_cells(*shape) * sizeof(float);
}

size_t device_panel_bytes(const Matrix &matrix) {
    return panel_bytes(matrix.type, CEIL_DIV(matrix.cols, WORDS) * WORDS);
}

size_t matrix_bytes(const Matrix *matrix) {
    size_t bytes = CEIL_DIV(matrix->rows, PANEL) * device_panel_bytes(*matrix);
    return CEIL_DIV(bytes, CACHE_LINE) * CACHE_LINE;
}

void pack_floats(char *panel, const char *rows, size_t stride, int count) {
    for (int row = 0; row < count; row++)
        for (size_t at = 0; at < stride; at += PIECE_BYTES)
            memcpy(panel + piece_offset(at / PIECE_BYTES, row), rows + row * stride + at,
                   MIN(stride - at, (size_t)PIECE_BYTES));
}

void fill(Backend *backend, const Matrix *matrix, int first, int count, const void *host) {
    size_t stride = row_bytes(matrix->type, matrix->cols), bytes = device_panel_bytes(*matrix);
    std::vector<char> panels(CEIL_DIV(count, PANEL) * bytes);
    for (int row = 0; row < count; row += PANEL) {
        char *panel = &panels[row / PANEL * bytes];
        const char *rows = (const char *)host + row * stride;
        int height = MIN(count - row, (int)PANEL);
        if (is_quantized(matrix->type)) pack_panel(matrix->type, matrix->cols, panel, rows, height);
        else pack_floats(panel, rows, stride, height);
    }
    cudaStream_t stream = cuda(backend).transfer;
    CHECK(cudaSetDevice(cuda(backend).ordinal)); /* each thread has its own current device */
    CHECK(cudaMemcpyAsync((char *)matrix->data + first / PANEL * bytes, panels.data(),
                          panels.size(), cudaMemcpyHostToDevice, stream));
    CHECK(cudaStreamSynchronize(stream));
}

/* ---- Operations. */

Inputs *rounding_room(Backend *backend, size_t cells) {
    return (Inputs *)at_least(backend, cuda(backend).rounded, cells / BLOCK * sizeof(Inputs));
}

/* One for each item, as far as a block goes. */
int threads_for(int items) { return MIN(CEIL_DIV(items, WARP) * WARP, THREADS); }

/* For a kernel that writes out[rows][cols], and whose last argument is where to round that. */
template <typename Kernel, typename... Arguments>
void launch_rounding(Backend *backend, Kernel kernel, dim3 grid, const float *out, size_t rows,
                     int cols, Arguments... arguments) {
    Inputs *rounded = cols % BLOCK ? nullptr : rounding_room(backend, rows * cols);
    launch(backend, kernel, grid, threads_for(cols), arguments..., rounded);
    cuda(backend).rounded_from = rounded ? out : nullptr;
    cuda(backend).rounded_cells = rows * cols;
}

const Inputs *rounded(Backend *backend, const float *x, size_t cells) {
    Inputs *room = rounding_room(backend, cells);
    if (cuda(backend).rounded_from != x || cuda(backend).rounded_cells < cells)
        launch(backend, round_blocks, (unsigned)CEIL_DIV(cells / BLOCK, THREADS), THREADS, x,
               cells / BLOCK, room);
    return room;
}

void embed(Backend *backend, const Matrix *table, const int32_t *ids, int count, float scale,
           float *out) {
    launch(backend, embed_rows, count, WARP, table->type, (const char *)table->data,
           device_panel_bytes(*table), ids, table->cols, scale, out);
}

void rmsnorm(Backend *backend, const Norm *norm) {
    launch_rounding(backend, rmsnorm_rows, norm->count, norm->out, norm->count, norm->dim, *norm);
}

void gather(Backend *backend, const float *x, const int32_t *rows, int count, int dim, float *out) {
    launch_rounding(backend, gather_rows, count, out, count, dim, x, rows, dim, out);
}

void mix(Backend *backend, const float *x, const int32_t *rows, const float *weights, int count,
         int ways, int dim, float *out) {
    launch(backend, mix_rows, count, threads_for(dim), x, rows, weights, ways, dim, out);
}

void multiply_all(Backend *backend, const float *x, const Product *products, int count,
                  const Stack &stack) {
    bool lone = stack.longest == 1;
    int cols = products->weights->cols, blocks = 0;
    Job job = {{}, stack, cols, CEIL_DIV(stack.longest, TILE_TOKENS), x, nullptr};
    for (int i = 0; i < count; i++) {
        const Product &p = products[i];
        const Matrix &matrix = *p.weights;
        int own = CEIL_DIV(matrix.rows, lone || p.gate ? (int)PANEL : 2 * PANEL);
        job.targets[i] = {matrix.type, p.activation, matrix.rows, own, device_panel_bytes(matrix),
                          (const char *)matrix.data, p.gate ? (const char *)p.gate->data : nullptr,
                          p.bias, p.scale, p.accumulate, p.out};
        blocks += own;
        if (is_quantized(matrix.type) && !job.rounded)
            job.rounded = rounded(backend, x, (size_t)stack.rows * cols);
    }
    launch(backend, lone ? multiply_vector : multiply_tiles,
           dim3(blocks, stack.span_count * job.tiles), THREADS, job);
}

void multiply(Backend *backend, const float *x, int rows, const Product *products, int count) {
    multiply_all(backend, x, products, count, Stack{0, nullptr, 1, 1, rows, rows});
}

void multiply_stack(Backend *backend, const float *x, const Product *product, const Stack *stack) {
    multiply_all(backend, x, product, 1, *stack);
}

void attend(Backend *backend, const Attention *a) {
    const AttentionShape &shape = a->shape;
    bool lone = a->count == 1;
    int splits = lone ? a->position / CHUNK + 1 - first_chunk(*a, 0) : 1;
    int width = shape.heads * shape.value_dim;
    size_t cells = (size_t)a->count * shape.heads * splits * partial_cells(shape);
    float *partials = (float *)at_least(backend, cuda(backend).partials, cells * sizeof(float));
    launch(backend, encode_and_append, dim3(shape.heads + shape.kv_heads, a->count), WARP, *a);
    launch(backend, lone ? attend_chunks<1> : attend_chunks<QUERY_TILE>,
           dim3(shape.heads, lone ? splits : CEIL_DIV(a->count, QUERY_TILE)), CHUNK, *a, partials);
    launch_rounding(backend, merge_splits, dim3(CEIL_DIV(width, THREADS), a->count), a->out,
                    a->count, width, *a, partials, splits);
}

void route(Backend *backend, const Routing *routing) {
    launch(backend, choose_experts, routing->count, threads_for(routing->shape.experts), *routing);
    launch(backend, sort_pairs, 1, threads_for(routing->shape.experts), *routing);
}

void close_cuda(Backend *backend) {
    Cuda *gpu = &cuda(backend);
    wait(*gpu);
    while (!gpu->marks.empty()) drop_mark(*gpu);
    for (cudaEvent_t event : gpu->spare_events) CHECK(cudaEventDestroy(event));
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
    gpu->multiply_stack = multiply_stack;
    gpu->attend = attend;
    gpu->route = route;
    gpu->gather = gather;
    gpu->mix = mix;
    gpu->charge = charge;
    gpu->settle = settle;
    gpu->finish = finish;
    gpu->close = close_cuda;
    return gpu;
}
