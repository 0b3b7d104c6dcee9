/* What every kernel shares. Each sum has a fixed order, with no atomics and no contraction, so
 * results repeat bit for bit. Blocks are one-dimensional, and at most THREADS wide. */
#ifndef GPUREADY_DEVICE_CUH
#define GPUREADY_DEVICE_CUH

#ifdef __CUDACC__
#define PRAGMA(words) _Pragma(#words)
#define UNROLLED PRAGMA(unroll) /* keeps an array that the loop indexes in registers */
#define UNROLLED_BY(times) PRAGMA(unroll times)
#else
#define UNROLLED
#define UNROLLED_BY(times)
#endif

constexpr int WARP = 32, THREADS = 256, WARPS = THREADS / WARP;
constexpr unsigned ALL_LANES = 0xffffffffu;

template <typename T, typename Vector> __device__ void spread(T *to, Vector vector) {
    to[0] = vector.x;
    to[1] = vector.y;
    to[2] = vector.z;
    to[3] = vector.w;
}

static __device__ float half_to_float(uint16_t bits) {
#ifdef __CUDACC__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    return from_f16(bits);
#endif
}

/* sum + the dot product of four signed bytes with four more */
static __device__ int dot_bytes(int a, int b, int sum) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 610
    for (int shift = 0; shift < 32; shift += 8) sum += (int8_t)(a >> shift) * (int8_t)(b >> shift);
    return sum;
#else
    return __dp4a(a, b, sum);
#endif
}

struct Sum {
    __device__ float operator()(float a, float b) const { return a + b; }
};

struct Max {
    __device__ float operator()(float a, float b) const { return a > b ? a : b; }
};

template <typename Operation> __device__ float across_warp(float value, Operation operation) {
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        value = operation(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

static __device__ float sum_across_block(float value) {
    __shared__ float partial[WARPS];
    value = across_warp(value, Sum());
    if (threadIdx.x % WARP == 0) partial[threadIdx.x / WARP] = value;
    __syncthreads(); /* every warp has written its part */
    value = partial[0];
    for (unsigned i = 1; i < blockDim.x / WARP; i++) value += partial[i];
    __syncthreads(); /* and has read them all, before the next call writes again */
    return value;
}

/* A product takes its columns a step at a time: 32 for quantized weights, and else 8. */
constexpr int WORDS = 8;

/* One step of an input row: activations rounded to bytes as on the CPU, or floats. */
struct alignas(16) Inputs {
    unsigned words[WORDS];
    float scale, sum; /* of a byte's unit, and of all 32 as they were rounded */
};

static __device__ void round_block(const float *x, Inputs *out) {
    float values[BLOCK];
    UNROLLED for (int i = 0; i < BLOCK; i += 4) spread(values + i, *(const float4 *)(x + i));
    /* Compared as integers a NaN is the largest, so it reaches the scale and is not lost. */
    int top = 0, sum = 0;
    UNROLLED for (int i = 0; i < BLOCK; i++) top = MAX(top, __float_as_int(values[i]) & INT32_MAX);
    float largest = __int_as_float(top), inverse = largest > 1e-30f ? 127 / largest : 0;
    Inputs rounded = {};
    UNROLLED for (int i = 0; i < BLOCK; i++) {
        int quant = __float2int_rn(values[i] * inverse);
        rounded.words[i / GROUP] |= (unsigned)(quant & 0xff) << i % GROUP * 8;
        sum += quant;
    }
    rounded.scale = largest / 127;
    rounded.sum = rounded.scale * (float)sum;
    *out = rounded;
}

/* Rounds x[first, first + count), which this block has just written, unless `out` is null. */
static __device__ void round_written(const float *x, size_t first, int count, Inputs *out) {
    if (!out) return;
    __syncthreads(); /* the floats are all there */
    for (int i = threadIdx.x * BLOCK; i < count; i += blockDim.x * BLOCK)
        round_block(x + first + i, out + (first + i) / BLOCK);
}

#endif
