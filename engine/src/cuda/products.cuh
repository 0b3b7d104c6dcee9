/* Matrix products: one kernel for a single token, and one for a batch.
 *
 * A row's steps are cut into SLICES runs. Both kernels sum each run by itself and then the runs in
 * order, which is why a token has the same bits whether it is decoded or prefilled. */
#ifndef GPUREADY_PRODUCTS_CUH
#define GPUREADY_PRODUCTS_CUH

#include "weights.cuh"

constexpr int SLICES = THREADS / QUADS;
constexpr int TOKENS_EACH = 4, TILE_TOKENS = SLICES * TOKENS_EACH, STAGED_STEPS = 4;

/* A Product, as a kernel needs it. */
struct Target {
    TensorType type;
    Activation activation;
    int rows, blocks; /* `blocks` is its share of gridDim.x */
    size_t panel_bytes;
    const char *weights, *gate;
    const float *bias;
    float scale;
    bool accumulate;
    float *out;
};

struct Job {
    Target targets[MAX_FUSED];
    Stack stack;           /* with no spans, its rows are all for one matrix */
    int cols, tiles;       /* gridDim.y counts the tiles of one span, then those of the next */
    const float *x;        /* [stack.rows][cols] */
    const Inputs *rounded; /* [stack.rows][cols / BLOCK], if any target is quantized */
};

/* What one block does: part `index` of a target's rows, for the inputs of `span`. */
struct Share {
    Target target;
    Span span;
    int index;
};

static __device__ Share share_of(const Job &job, int tokens) {
    Share share = {job.targets[0], {0, 0, job.stack.rows}, (int)blockIdx.x};
    UNROLLED for (int i = 1; i < MAX_FUSED; i++) {
        if (share.index < share.target.blocks) break;
        share.index -= share.target.blocks;
        share.target = job.targets[i];
    }
    if (job.stack.spans) share.span = job.stack.spans[blockIdx.y / job.tiles];
    int done = blockIdx.y % job.tiles * tokens;
    share.span.first += done * job.stack.step;
    share.span.count = MIN(share.span.count - done, tokens);
    return share;
}

static __device__ const char *panel_of(const Job &job, const Share &share, bool gate, int panel) {
    return (gate ? share.target.gate : share.target.weights) +
           share.span.matrix * job.stack.stride + panel * share.target.panel_bytes;
}

template <Form form> __device__ Inputs load_inputs(const Job &job, size_t input, int step) {
    if constexpr (form != FLOATS) {
        return job.rounded[input * (job.cols / BLOCK) + step];
    } else {
        Inputs x = {};
        UNROLLED for (int c = 0; c < WORDS; c++) {
            int col = step * WORDS + c;
            if (col < job.cols) x.words[c] = __float_as_int(job.x[input * job.cols + col]);
        }
        return x;
    }
}

static __device__ void store(const Target &target, size_t input, int row, float value, float g) {
    if (row >= target.rows) return;
    if (target.bias) value += target.bias[row];
    if (target.gate) {
        float logit = target.activation == GELU ? g * (GELU_LINEAR + GELU_CUBIC * g * g) : g;
        value *= g / (1 + expf(-logit));
    }
    float *cell = target.out + input * target.rows + row;
    *cell = fmaf(value, target.scale, target.accumulate ? *cell : 0);
}

/* ---- One token: a block for each panel, and a thread for each quad and slice. */

template <TensorType type>
__device__ void sum_slice(float *sums, const Job &job, const char *panel, int input) {
    constexpr Form form = form_of(type);
    int steps = step_count(form, job.cols), each = CEIL_DIV(steps, SLICES);
    int first = threadIdx.x / QUADS * each, end = MIN(first + each, steps);
    UNROLLED_BY(2) for (int step = first; step < end; step++)
        accumulate<form>(sums, load_weights<type>(panel, step, threadIdx.x % QUADS * QUAD),
                         load_inputs<form>(job, input, step));
}

static __global__ void __launch_bounds__(THREADS) multiply_vector(Job job) {
    __shared__ float slices[2][SLICES][PANEL]; /* the second for the gate */
    Share share = share_of(job, 1);
    if (!share.span.count) return;
    int sides = share.target.gate ? 2 : 1;
    UNROLLED_BY(1) for (int side = 0; side < sides; side++) {
        const char *panel = panel_of(job, share, side, share.index);
        float sums[QUAD] = {};
#define SUM_SLICE(name, id)                                                                       \
    case TYPE_##name: sum_slice<TYPE_##name>(sums, job, panel, share.span.first); break;
        switch (share.target.type) { TENSOR_TYPES(SUM_SLICE) }
        EACH_ROW slices[side][threadIdx.x / QUADS][threadIdx.x % QUADS * QUAD + r] = sums[r];
    }
    __syncthreads(); /* every slice is summed */
    if (threadIdx.x >= PANEL) return;
    float value = 0, gate = 0;
    for (int slice = 0; slice < SLICES; slice++) {
        value += slices[0][slice][threadIdx.x];
        if (share.target.gate) gate += slices[1][slice][threadIdx.x];
    }
    store(share.target, share.span.first, share.index * PANEL + threadIdx.x, value, gate);
}

/* ---- A batch: a block for two panels and TILE_TOKENS tokens, so that a whole batch reads each
 * weight twice. The two are neighbours, or a panel and its gate's. A thread has one quad of each,
 * for TOKENS_EACH tokens. */

struct Staged {
    Weights weights[STAGED_STEPS][2][QUADS];
    Inputs inputs[TILE_TOKENS][STAGED_STEPS];
};

#define EACH_SIDE UNROLLED for (int side = 0; side < 2; side++)
#define EACH_TOKEN UNROLLED for (int t = 0; t < TOKENS_EACH; t++)

static __device__ int tile_panel(const Share &share, int side) {
    return share.target.gate ? share.index : 2 * share.index + side;
}

template <Form form>
__device__ void stage(Staged &staged, const Job &job, const Share &share, int first, int count) {
    int step = threadIdx.x / (2 * QUADS), side = threadIdx.x / QUADS % 2;
    int quad = threadIdx.x % QUADS;
    if (step < count) {
        int panel = MIN(tile_panel(share, side), (share.target.rows - 1) / PANEL);
        unpack(&staged.weights[step][side][quad], share.target.type,
               panel_of(job, share, side && share.target.gate, panel), first + step, quad * QUAD);
    }
    for (int i = threadIdx.x; i < share.span.count * count; i += THREADS)
        staged.inputs[i / count][i % count] = load_inputs<form>(
            job, share.span.first + i / count * job.stack.step, first + i % count);
}

template <Form form> __device__ void sum_tile(Staged &staged, const Job &job, const Share &share) {
    int quad = threadIdx.x % QUADS, token = threadIdx.x / QUADS * TOKENS_EACH;
    int steps = step_count(form, job.cols), each = CEIL_DIV(steps, SLICES), left = each;
    float sums[2][TOKENS_EACH][QUAD] = {}, totals[2][TOKENS_EACH][QUAD] = {};
    for (int first = 0; first < steps; first += STAGED_STEPS) {
        int count = MIN(steps - first, STAGED_STEPS);
        stage<form>(staged, job, share, first, count);
        __syncthreads(); /* the steps are staged */
        UNROLLED_BY(1) for (int step = 0; step < count && token < share.span.count; step++) {
            EACH_SIDE {
                Weights w = staged.weights[step][side][quad];
                EACH_TOKEN accumulate<form>(sums[side][t], w, staged.inputs[token + t][step]);
            }
            if (--left && first + step + 1 < steps) continue;
            left = each;
            EACH_SIDE EACH_TOKEN EACH_ROW {
                totals[side][t][r] += sums[side][t][r];
                sums[side][t][r] = 0;
            }
        }
        __syncthreads(); /* and used, before the next ones take their place */
    }
    EACH_SIDE EACH_TOKEN EACH_ROW {
        if (token + t >= share.span.count || (side && share.target.gate)) continue;
        store(share.target, share.span.first + (token + t) * job.stack.step,
              tile_panel(share, side) * PANEL + quad * QUAD + r, totals[side][t][r],
              totals[1][t][r]);
    }
}

static __global__ void __launch_bounds__(THREADS) multiply_tiles(Job job) {
    __shared__ Staged staged;
    Share share = share_of(job, TILE_TOKENS);
    if (share.span.count <= 0) return;
    switch (form_of(share.target.type)) {
    case FLOATS: sum_tile<FLOATS>(staged, job, share); break;
    case BYTES: sum_tile<BYTES>(staged, job, share); break;
    case HALVES: sum_tile<HALVES>(staged, job, share); break;
    }
}

/* A thread for each block of 32. */
static __global__ void round_blocks(const float *x, size_t blocks, Inputs *out) {
    size_t block = (size_t)blockIdx.x * THREADS + threadIdx.x;
    if (block < blocks) round_block(x + block * BLOCK, out + block);
}

#endif
