/* The device code. Weights stay in GGUF's layout. Every sum has a fixed order, with no atomics, so
 * results repeat bit for bit. Blocks are one-dimensional and THREADS wide. */
#ifndef GPUREADY_KERNELS_CUH
#define GPUREADY_KERNELS_CUH

enum { WARP = 32, WARPS = 4, THREADS = WARP * WARPS, TILE = 4 };
constexpr unsigned ALL_LANES = 0xffffffffu;

/* 32 activations rounded to bytes, as on the CPU. */
struct RoundedBlock {
    int8_t quants[BLOCK];
    float scale;
};

struct Sum {
    __device__ float operator()(float a, float b) const { return a + b; }
};

struct Max {
    template <typename T> __device__ T operator()(T a, T b) const { return a > b ? a : b; }
};

template <typename T, typename Operation> __device__ T across_warp(T value, Operation operation) {
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        value = operation(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

template <typename Operation> __device__ float across_block(float value, Operation operation) {
    __shared__ float partial[WARPS];
    value = across_warp(value, operation);
    if (threadIdx.x % WARP == 0) partial[threadIdx.x / WARP] = value;
    __syncthreads(); /* every warp has written its part */
    value = partial[0];
    for (int i = 1; i < WARPS; i++) value = operation(value, partial[i]);
    __syncthreads(); /* and has read them all, before the next call writes again */
    return value;
}

/* ---- Rows: a block for each. */

static __global__ void embed_rows(TensorType type, const char *table, const int32_t *ids, int dim,
                                  float scale, float *out) {
    const char *row = table + ids[blockIdx.x] * row_bytes(type, dim);
    for (int i = threadIdx.x; i < dim; i += THREADS)
        out[(size_t)blockIdx.x * dim + i] = weight_at(type, row, i) * scale;
}

/* `out` may be `x`. */
static __global__ void rmsnorm_rows(const float *x, const float *weight, int dim, float epsilon,
                                    float *out) {
    size_t start = (size_t)blockIdx.x * dim;
    float squares = 0;
    for (int i = threadIdx.x; i < dim; i += THREADS) squares += x[start + i] * x[start + i];
    float scale = 1 / sqrtf(across_block(squares, Sum()) / dim + epsilon);
    for (int i = threadIdx.x; i < dim; i += THREADS)
        out[start + i] = x[start + i] * scale * weight[i];
}

static __global__ void gather_rows(const float *x, const int32_t *rows, int dim, float *out) {
    for (int i = threadIdx.x; i < dim; i += THREADS)
        out[(size_t)blockIdx.x * dim + i] = x[(size_t)rows[blockIdx.x] * dim + i];
}

static __global__ void mix_rows(const float *x, const int32_t *rows, const float *weights, int ways,
                                int dim, float *out) {
    int first = blockIdx.x * ways;
    for (int i = threadIdx.x; i < dim; i += THREADS) {
        float sum = out[(size_t)blockIdx.x * dim + i];
        for (int j = first; j < first + ways; j++) sum += weights[j] * x[(size_t)rows[j] * dim + i];
        out[(size_t)blockIdx.x * dim + i] = sum;
    }
}

/* ---- Matrix products. */

/* A warp for each block of 32. */
static __global__ void round_blocks(const float *x, size_t blocks, RoundedBlock *out) {
    size_t block = (size_t)blockIdx.x * WARPS + threadIdx.x / WARP;
    int lane = threadIdx.x % WARP;
    if (block >= blocks) return;
    float value = x[block * BLOCK + lane];
    /* Compared as integers a NaN is the largest, so it reaches the scale and is not lost. */
    float largest = float_from_bits(across_warp(__float_as_int(value) & INT32_MAX, Max()));
    float inverse = largest > 1e-30f ? 127 / largest : 0;
    out[block].quants[lane] = (int8_t)__float2int_rn(value * inverse);
    if (lane == 0) out[block].scale = largest / 127;
}

/* Four lanes share a block of 32 weights, so that a warp's loads lie side by side. Lane `part`
 * takes weights 4 part.. of each half, as signed bytes. */
struct Quarter {
    int halves[2];
    float scales[2];
};

static __device__ int dot_bytes(int a, int b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 610
    int sum = 0;
    for (int shift = 0; shift < 32; shift += 8) sum += (int8_t)(a >> shift) * (int8_t)(b >> shift);
    return sum;
#else
    return __dp4a(a, b, 0);
#endif
}

/* GGUF's blocks are only aligned to two bytes. */
static __device__ unsigned load_word(const void *at) {
    return ((const uint16_t *)at)[0] | (unsigned)((const uint16_t *)at)[1] << 16;
}

template <TensorType type> __device__ Quarter load_quarter(const char *row, int block, int part) {
    Quarter quarter;
    for (int half = 0; half < 2; half++) {
        int at = half * 16 + part * 4;
        if constexpr (type == TYPE_Q8_0) {
            const BlockQ8 *q8 = (const BlockQ8 *)row + block;
            quarter.halves[half] = load_word(q8->quants + at);
            quarter.scales[half] = from_f16(q8->scale);
        } else if constexpr (type == TYPE_Q4_0) {
            const BlockQ4 *q4 = (const BlockQ4 *)row + block;
            unsigned nibbles = load_word(q4->nibbles + part * 4) >> half * 4 & 0x0f0f0f0f;
            quarter.halves[half] = __vsub4(nibbles, 0x08080808);
            quarter.scales[half] = from_f16(q4->scale);
        } else {
            static_assert(type == TYPE_Q6_K, "a quantized type has no case here");
            const BlockQ6 *q6 = (const BlockQ6 *)row + block / 8;
            int side = block % 8 / 4, run = block % 4;
            unsigned low = load_word(q6->low + side * 64 + run % 2 * 32 + at) >> run / 2 * 4;
            unsigned high = load_word(q6->high + side * 32 + at) >> run * 2;
            unsigned bits = (low & 0x0f0f0f0f) | (high & 0x03030303) << 4;
            quarter.halves[half] = __vsub4(bits, 0x20202020);
            quarter.scales[half] = from_f16(q6->scale) * q6->subscales[block % 8 * 2 + half];
        }
    }
    return quarter;
}

/* One row of weights times `count` inputs from `first` on; every lane gets every sum. */
template <TensorType type>
__device__ void dot_row(const char *row, int cols, const void *inputs, int first, int count,
                        float (&sums)[TILE]) {
    int lane = threadIdx.x % WARP, blocks = cols / BLOCK, part = lane % 4;
    for (int t = 0; t < TILE; t++) sums[t] = 0;
    if constexpr (type != TYPE_F32 && type != TYPE_F16 && type != TYPE_BF16) {
        const RoundedBlock *x = (const RoundedBlock *)inputs + (size_t)first * blocks;
        for (int block = lane / 4; block < blocks; block += WARP / 4) {
            Quarter weights = load_quarter<type>(row, block, part);
            for (int t = 0; t < TILE && t < count; t++)
                for (int half = 0; half < 2; half++) {
                    const RoundedBlock *input = x + t * blocks + block;
                    int dot = dot_bytes(weights.halves[half],
                                        ((const int *)input->quants)[half * 4 + part]);
                    sums[t] = fmaf((float)dot, weights.scales[half] * input->scale, sums[t]);
                }
        }
    } else {
        const float *x = (const float *)inputs + (size_t)first * cols;
        for (int col = lane; col < cols; col += WARP) {
            float weight = weight_at(type, row, col);
            for (int t = 0; t < TILE && t < count; t++)
                sums[t] = fmaf(weight, x[t * cols + col], sums[t]);
        }
    }
    for (int t = 0; t < TILE && t < count; t++) sums[t] = across_warp(sums[t], Sum());
}

/* A warp for each row (blockIdx.x) and tile of inputs (blockIdx.y). See Product for the meaning. */
template <TensorType type>
__global__ void multiply_rows(const char *weights, const char *gate, const float *bias, int rows,
                              int cols, const void *inputs, int count, float scale, bool accumulate,
                              float *out) {
    int row = blockIdx.x * WARPS + threadIdx.x / WARP, first = blockIdx.y * TILE;
    if (row >= rows) return;
    size_t offset = row * row_bytes(type, cols);
    float values[TILE], gates[TILE] = {};
    dot_row<type>(weights + offset, cols, inputs, first, count - first, values);
    if (gate) dot_row<type>(gate + offset, cols, inputs, first, count - first, gates);
    if (threadIdx.x % WARP) return;
    for (int t = 0; t < TILE && first + t < count; t++) {
        float value = values[t] + (bias ? bias[row] : 0);
        if (gate) value *= gates[t] / (1 + expf(-gates[t]));
        float *cell = out + (size_t)(first + t) * rows + row;
        *cell = fmaf(value, scale, accumulate ? *cell : 0);
    }
}

/* ---- Attention: a block for each head (blockIdx.x) and token (blockIdx.y).
 * Keys are cached as [head][dimension][position] and values as [head][position][dimension], so
 * that neighbouring threads read neighbouring floats of both. */

static __device__ size_t own_head(int head_dim) {
    return ((size_t)blockIdx.y * gridDim.x + blockIdx.x) * head_dim;
}

static __global__ void rotate_heads(float *x, const float *rotations, AttentionShape shape,
                                    int position) {
    int pairs = shape.head_dim / 2;
    x += own_head(shape.head_dim);
    rotations += (size_t)(position + blockIdx.y) * shape.head_dim;
    for (int i = threadIdx.x; i < pairs; i += THREADS) {
        int a = shape.split_pairs ? i : 2 * i, b = shape.split_pairs ? i + pairs : 2 * i + 1;
        float cosine = rotations[2 * i], sine = rotations[2 * i + 1], first = x[a], second = x[b];
        x[a] = first * cosine - second * sine;
        x[b] = first * sine + second * cosine;
    }
}

static __global__ void append_heads(const float *k, const float *v, AttentionShape shape,
                                    int position, float *keys, float *values) {
    size_t head = (size_t)blockIdx.x * shape.context * shape.head_dim, at = position + blockIdx.y;
    for (int d = threadIdx.x; d < shape.head_dim; d += THREADS) {
        keys[head + (size_t)d * shape.context + at] = k[own_head(shape.head_dim) + d];
        values[head + at * shape.head_dim + d] = v[own_head(shape.head_dim) + d];
    }
}

/* Takes THREADS positions at a time with a running softmax, so any context fits shared memory. */
static __global__ void attend_heads(const float *q, const float *keys, const float *values,
                                    AttentionShape shape, int position, float *out) {
    __shared__ float query[MAX_HEAD_DIM], shares[THREADS];
    enum { DIMS_EACH = MAX_HEAD_DIM / (int)THREADS };
    int thread = threadIdx.x, head_dim = shape.head_dim, end = position + blockIdx.y + 1;
    size_t head = (size_t)(blockIdx.x / (shape.heads / shape.kv_heads)) * shape.context * head_dim;
    for (int d = thread; d < head_dim; d += THREADS) query[d] = q[own_head(head_dim) + d];
    __syncthreads(); /* the query is whole */

    float top = -INFINITY, total = 0, sums[DIMS_EACH] = {};
    for (int start = MAX(end - shape.window, 0); start < end; start += THREADS) {
        int width = MIN(end - start, (int)THREADS);
        float score = -INFINITY;
        if (thread < width) {
            score = 0;
            for (int d = 0; d < head_dim; d++)
                score += query[d] * keys[head + (size_t)d * shape.context + start + thread];
            score *= shape.scale;
        }
        /* The barriers inside each reduction also order the writes and reads of `shares`. */
        float new_top = Max()(top, across_block(score, Max())), fade = expf(top - new_top);
        top = new_top;
        shares[thread] = expf(score - top);
        total = total * fade + across_block(shares[thread], Sum());
        for (int i = 0, d = thread; i < DIMS_EACH && d < head_dim; i++, d += THREADS) {
            sums[i] *= fade;
            for (int p = 0; p < width; p++)
                sums[i] += shares[p] * values[head + (size_t)(start + p) * head_dim + d];
        }
    }
    for (int i = 0, d = thread; i < DIMS_EACH && d < head_dim; i++, d += THREADS)
        out[own_head(head_dim) + d] = sums[i] / total;
}

#endif
