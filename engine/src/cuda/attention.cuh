/* Attention. A head's cache is its keys as [key_dim][position], then its values as
 * [position][value_dim], so that neighbouring threads read neighbouring floats of both.
 *
 * Positions are taken in fixed chunks, each with a softmax of its own, and the chunks are merged in
 * order. A lone token has a block for each chunk. A batch has a block for each few tokens, which
 * share their reads and merge as they go. The arithmetic is the same. */
#ifndef GPUREADY_ATTENTION_CUH
#define GPUREADY_ATTENTION_CUH

#include "device.cuh"

constexpr int CHUNK = 128, QUERY_TILE = 8;
constexpr float LOWEST = -1e30f; /* the top score of nothing; being finite, it merges cleanly */

ANYWHERE size_t head_cells(const AttentionShape &shape) {
    return (size_t)shape.context * (key_dim(&shape) + shape.value_dim);
}

static __device__ float *keys_of(const Attention &a, int kv_head) {
    return a.cache + kv_head * head_cells(a.shape);
}

static __device__ float *values_of(const Attention &a, int kv_head) {
    return keys_of(a, kv_head) + (size_t)a.shape.context * key_dim(&a.shape);
}

/* Normalises and rotates one head, and stores its dimensions `stride` apart. `out` may be `x`. */
static __device__ void encode(const Attention &a, const float *x, const float *norm, int position,
                              float *out, size_t stride) {
    int head_dim = a.shape.head_dim, pairs = a.shape.rotary_dim / 2;
    float scale = 0;
    if (norm) {
        for (int d = threadIdx.x; d < head_dim; d += WARP) scale = fmaf(x[d], x[d], scale);
        scale = 1 / sqrtf(across_warp(scale, Sum()) / head_dim + a.shape.norm_epsilon);
    }
    for (int i = threadIdx.x; i < head_dim / 2; i += WARP) {
        bool split = a.shape.split_pairs && i < pairs;
        int front = split ? i : 2 * i, back = split ? i + pairs : 2 * i + 1;
        float first = x[front], second = x[back], cosine = 1, sine = 0;
        if (norm) {
            first = first * scale * norm[front];
            second = second * scale * norm[back];
        }
        if (i < pairs) {
            const float *turn = a.rotations + 2 * ((size_t)position * pairs + i);
            cosine = turn[0];
            sine = turn[1];
        }
        out[front * stride] = first * cosine - second * sine;
        out[back * stride] = first * sine + second * cosine;
    }
}

/* One warp for each token (blockIdx.y) and each query head or, after those, key head. */
static __global__ void encode_and_append(Attention a) {
    const AttentionShape &shape = a.shape;
    int position = a.position + blockIdx.y, kv_head = (int)blockIdx.x - shape.heads;
    if (kv_head < 0) {
        float *q = a.q + ((size_t)blockIdx.y * shape.heads + blockIdx.x) * shape.head_dim;
        encode(a, q, a.q_norm, position, q, 1);
        return;
    }
    size_t row = (size_t)blockIdx.y * shape.kv_heads + kv_head;
    float *key = keys_of(a, kv_head) + position;
    encode(a, a.k + row * shape.head_dim, a.k_norm, position, key, shape.context);
    for (int d = threadIdx.x; d < shape.value_dim; d += WARP) {
        float value = a.v[row * shape.value_dim + d];
        values_of(a, kv_head)[(size_t)position * shape.value_dim + d] = value;
        if (shape.latent) key[(size_t)(shape.head_dim + d) * shape.context] = value;
    }
}

/* How a softmax so far takes in one more part, whose sums are relative to a top of its own. */
struct Merge {
    float top, keep, gain;

    __device__ static Merge of(float top, float other) {
        float both = Max()(top, other);
        return {both, expf(top - both), expf(other - both)};
    }
    __device__ float operator()(float sum, float other) const {
        return fmaf(other, gain, sum * keep);
    }
};

/* Partial results are [token][head][split] of value_dim sums, their top score and their total. */
ANYWHERE int partial_cells(const AttentionShape &shape) { return shape.value_dim + 2; }

ANYWHERE int first_chunk(const Attention &a, int token) {
    return MAX(a.position + token + 1 - a.shape.window, 0) / CHUNK;
}

template <int TOKENS> struct alignas(16) ChunkState {
    float queries[MAX_HEAD_DIM + MAX_LATENT_DIM][TOKENS];
    float shares[CHUNK][TOKENS]; /* the scores, then their exponentials */
    Merge merges[TOKENS];
    float totals[TOKENS];
};

#define EACH_QUERY UNROLLED for (int t = 0; t < TOKENS; t++)

template <int TOKENS>
__device__ void load_queries(ChunkState<TOKENS> &state, const Attention &a, int token, int count) {
    int head_dim = a.shape.head_dim;
    EACH_QUERY {
        size_t row = (size_t)(token + MIN(t, count - 1)) * a.shape.heads + blockIdx.x;
        for (int d = threadIdx.x; d < key_dim(&a.shape); d += CHUNK)
            state.queries[d][t] = d < head_dim ? a.q[row * head_dim + d]
                                               : a.q_latent[row * a.shape.value_dim + d - head_dim];
    }
    if (threadIdx.x < TOKENS) {
        state.merges[threadIdx.x].top = LOWEST;
        state.totals[threadIdx.x] = 0;
    }
}

/* A thread for each position. The first token is at `own`, and the cache is filled up to `end`. */
template <int TOKENS>
__device__ void score_chunk(ChunkState<TOKENS> &state, const AttentionShape &shape,
                            const float *keys, int start, int own, int end) {
    int position = start + threadIdx.x, dims = position < end ? key_dim(&shape) : 0;
    float scores[TOKENS] = {};
    UNROLLED_BY(16) for (int d = 0; d < dims; d++) {
        float key = keys[(size_t)d * shape.context + position];
        EACH_QUERY scores[t] = fmaf(state.queries[d][t], key, scores[t]);
    }
    EACH_QUERY {
        bool seen = position <= own + t && position > own + t - shape.window;
        state.shares[threadIdx.x][t] = seen ? scores[t] * shape.scale : -INFINITY;
    }
}

/* A warp for each token. */
template <int TOKENS> __device__ void soften_chunk(ChunkState<TOKENS> &state) {
    int lane = threadIdx.x % WARP;
    for (int t = threadIdx.x / WARP; t < TOKENS; t += CHUNK / WARP) {
        float top = LOWEST, total = 0;
        for (int p = lane; p < CHUNK; p += WARP) top = Max()(state.shares[p][t], top);
        top = across_warp(top, Max());
        for (int p = lane; p < CHUNK; p += WARP)
            total += state.shares[p][t] = expf(state.shares[p][t] - top);
        total = across_warp(total, Sum());
        if (lane) continue;
        state.merges[t] = Merge::of(state.merges[t].top, top);
        state.totals[t] = state.merges[t](state.totals[t], total);
    }
}

/* CHUNK threads for each head (blockIdx.x), and for each chunk of a lone token or each TOKENS
 * tokens of a batch (blockIdx.y). */
template <int TOKENS> __global__ void attend_chunks(Attention a, float *partials) {
    __shared__ ChunkState<TOKENS> state;
    constexpr bool LONE = TOKENS == 1;
    const AttentionShape &shape = a.shape;
    int token = LONE ? 0 : blockIdx.y * TOKENS, count = MIN(a.count - token, TOKENS);
    int split = LONE ? blockIdx.y : 0, splits = LONE ? gridDim.y : 1;
    int first = (first_chunk(a, token) + split) * CHUNK, end = a.position + token + count;
    int kv_head = blockIdx.x / (shape.heads / shape.kv_heads), value_dim = shape.value_dim;
    size_t stride = (size_t)shape.heads * splits * partial_cells(shape); /* between tokens */
    partials += token * stride + (size_t)(blockIdx.x * splits + split) * partial_cells(shape);

    load_queries(state, a, token, count);
    for (int start = first; start < (LONE ? first + 1 : end); start += CHUNK) {
        __syncthreads(); /* the queries are whole, and the last chunk's shares are used */
        score_chunk(state, shape, keys_of(a, kv_head), start, a.position + token, end);
        __syncthreads(); /* the chunk is scored */
        soften_chunk(state);
        __syncthreads(); /* its shares and merges are known */
        const float *values = values_of(a, kv_head) + (size_t)start * value_dim;
        int width = MIN(end - start, CHUNK);
        for (int d = threadIdx.x; d < value_dim; d += CHUNK) {
            float sums[TOKENS] = {};
            UNROLLED_BY(16) for (int p = 0; p < width; p++) {
                float value = values[p * value_dim + d];
                EACH_QUERY sums[t] = fmaf(state.shares[p][t], value, sums[t]);
            }
            EACH_QUERY {
                float *sum = partials + t * stride + d;
                if (t < count) *sum = state.merges[t](start == first ? 0 : *sum, sums[t]);
            }
        }
    }
    if ((int)threadIdx.x >= count) return;
    partials[threadIdx.x * stride + value_dim] = state.merges[threadIdx.x].top;
    partials[threadIdx.x * stride + value_dim + 1] = state.totals[threadIdx.x];
}

/* A thread for each column (blockIdx.x) of each token (blockIdx.y) of the output. */
static __global__ void merge_splits(Attention a, const float *partials, int splits,
                                    Inputs *rounded) {
    int value_dim = a.shape.value_dim, width = a.shape.heads * value_dim;
    int first = blockIdx.x * THREADS, col = first + threadIdx.x;
    size_t start = (size_t)blockIdx.y * width;
    if (col < width) {
        const float *part = partials + (start + col) / value_dim * splits * partial_cells(a.shape);
        float top = LOWEST, total = 0, sum = 0;
        for (int split = 0; split < splits; split++, part += partial_cells(a.shape)) {
            Merge merge = Merge::of(top, part[value_dim]);
            top = merge.top;
            total = merge(total, part[value_dim + 1]);
            sum = merge(sum, part[col % value_dim]);
        }
        a.out[start + col] = sum / total;
    }
    round_written(a.out, start + first, MIN(width - first, THREADS), rounded);
}

#endif
