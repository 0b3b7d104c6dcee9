/* The operations that take a block for each row. Those whose output a product reads next round it
 * for that product too, unless `rounded` is null. */
#ifndef GPUREADY_ROWS_CUH
#define GPUREADY_ROWS_CUH

#include "weights.cuh"

/* One warp wide. */
static __global__ void embed_rows(TensorType type, const char *table, size_t panel_bytes,
                                  const int32_t *ids, int dim, float scale, float *out) {
    __shared__ Weights unpacked[WARP];
    Weights &w = unpacked[threadIdx.x];
    Form form = form_of(type);
    int id = ids[blockIdx.x], r = id % QUAD, width = form == FLOATS ? WORDS : BLOCK;
    for (int step = threadIdx.x; step * width < dim; step += WARP) {
        unpack(&w, type, table + id / PANEL * panel_bytes, step, id % PANEL - r);
        for (int c = 0; c < width && step * width + c < dim; c++) {
            float byte = (int8_t)(w.words[c / GROUP][r] >> c % GROUP * 8);
            float weight = w.scales[form == HALVES && c >= 16][r] * byte - w.mins[r];
            if (form == FLOATS) weight = __int_as_float(w.words[c][r]);
            out[(size_t)blockIdx.x * dim + step * width + c] = weight * scale;
        }
    }
}

static __device__ float inverse_rms(const float *x, int dim, float epsilon) {
    float squares = 0;
    for (int i = threadIdx.x; i < dim; i += blockDim.x) squares = fmaf(x[i], x[i], squares);
    return 1 / sqrtf(sum_across_block(squares) / dim + epsilon);
}

static __global__ void rmsnorm_rows(Norm norm, Inputs *rounded) {
    size_t start = (size_t)blockIdx.x * norm.dim;
    float *x = norm.x + start;
    if (norm.addend) {
        float scale = inverse_rms(norm.addend + start, norm.dim, norm.epsilon);
        for (int i = threadIdx.x; i < norm.dim; i += blockDim.x)
            x[i] += norm.addend[start + i] * scale * norm.addend_weight[i];
    }
    float scale = inverse_rms(x, norm.dim, norm.epsilon);
    for (int i = threadIdx.x; i < norm.dim; i += blockDim.x)
        norm.out[start + i] = x[i] * scale * norm.weight[i];
    round_written(norm.out, start, norm.dim, rounded);
}

static __global__ void gather_rows(const float *x, const int32_t *rows, int dim, float *out,
                                   Inputs *rounded) {
    size_t start = (size_t)blockIdx.x * dim;
    for (int i = threadIdx.x; i < dim; i += blockDim.x)
        out[start + i] = x[(size_t)rows[blockIdx.x] * dim + i];
    round_written(out, start, dim, rounded);
}

static __global__ void mix_rows(const float *x, const int32_t *rows, const float *weights, int ways,
                                int dim, float *out) {
    int first = blockIdx.x * ways;
    for (int i = threadIdx.x; i < dim; i += blockDim.x) {
        float sum = out[(size_t)blockIdx.x * dim + i];
        for (int j = first; j < first + ways; j++) sum += weights[j] * x[(size_t)rows[j] * dim + i];
        out[(size_t)blockIdx.x * dim + i] = sum;
    }
}

#endif
