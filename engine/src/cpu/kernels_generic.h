/* The kernels that work along a row, and the table of all of them. Each kernels_*.c file includes
 * this after it has defined its primitives. */
#include <math.h>

#include "products_generic.h"

/* See Activations.offsets. */
static float zero_point_of(TensorType type) {
    switch (type) {
    case TYPE_Q4_0: return 8;
    case TYPE_Q5_0: return 16;
    case TYPE_Q4_K:
    case TYPE_Q5_K: return 1;
    case TYPE_Q6_K: return 32;
    case TYPE_Q8_0: return BYTE_ZERO_POINT;
    case TYPE_F32:
    case TYPE_F16:
    case TYPE_BF16: __builtin_unreachable();
    }
    __builtin_unreachable();
}

static void quantize(const float *x, int cols, TensorType weights, Activations *out) {
    float zero_point = zero_point_of(weights);
    for (; cols > 0; cols -= BLOCK, x += BLOCK, out++) {
        /* Compared as integers a NaN is the largest, so it reaches the scale and is not lost. */
        Ints top = {0};
        UNROLLED for (int i = 0; i < BLOCK; i += LANES) {
            Ints magnitude = load_ints(x + i) & INT32_MAX;
            top = (Ints)choose(magnitude > top, (Floats)magnitude, (Floats)top);
        }
        float largest = float_from_bits((uint32_t)max_lanes(top));
        float inverse = largest > 1e-30f ? 127 / largest : 0;
        Floats halves[2] = {0};
        UNROLLED for (int i = 0; i < BLOCK; i += LANES) {
            Floats shifted = load_floats(x + i) * inverse + ROUNDER;
            store_bytes(out->quants + i, rounded_bits(shifted));
            halves[i / 16] += shifted - ROUNDER;
        }
        out->scale = largest / 127;
        if (weights == TYPE_Q6_K) out->offsets[1] = -zero_point * sum_lanes(halves[1]) * out->scale;
        else halves[0] += halves[1];
        out->offsets[0] = -zero_point * sum_lanes(halves[0]) * out->scale;
#ifdef WINOGRAD
        if (weights == TYPE_Q8_0) out->correction = correction_of(out->quants);
#endif
    }
}

static void rmsnorm(const float *x, const float *weight, int dim, float epsilon, float *out) {
    int whole = dim / LANES * LANES;
    Floats squares = {0};
    for (int i = 0; i < whole; i += LANES)
        squares = multiply_add(load_floats(x + i), load_floats(x + i), squares);
    float sum = sum_lanes(squares);
    for (int i = whole; i < dim; i++) sum += x[i] * x[i];
    float scale = 1 / sqrtf(sum / (float)dim + epsilon);
    for (int i = 0; i < whole; i += LANES)
        store_floats(out + i, load_floats(x + i) * scale * load_floats(weight + i));
    for (int i = whole; i < dim; i++) out[i] = x[i] * scale * weight[i];
}

/* exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, by Taylor's series to r^7. Keeps a NaN, and gives 0
 * well before the denormals, which some CPUs are very slow to multiply. */
INLINE Floats exponential(Floats x) {
    static const float SERIES[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    x = choose(x > 80, splat(80), x);
    Floats shifted = multiply_add(x, splat(1.44269504f), splat(ROUNDER)), n = shifted - ROUNDER;
    Floats r = multiply_add(n, splat(-0.693359375f), x); /* ln(2) in two parts, the first exact */
    r = multiply_add(n, splat(2.12194440e-4f), r);
    Floats sum = splat(1 / 5040.f);
    UNROLLED for (size_t i = 0; i < COUNT_OF(SERIES); i++)
        sum = multiply_add(sum, r, splat(SERIES[i]));
    Floats power = (Floats)(((Words)rounded_bits(shifted) + 127) << 23);
    return choose(x < -60, splat(0), sum * power);
}

static void gate(float *x, const float *gates, int count, Activation activation) {
    for (int i = 0; i < count; i += LANES) {
        Floats g = load_floats(gates + i);
        Floats logit = activation == GELU ? g * (GELU_LINEAR + GELU_CUBIC * g * g) : g;
        store_floats(x + i, load_floats(x + i) * g / (1 + exponential(-logit)));
    }
}

static float exponentiate(float *x, int count, float scale) {
    Floats tops = splat(-INFINITY), sums = {0};
    store_floats(x + count, tops);
    for (int i = 0; i < count; i += LANES)
        tops = choose(load_floats(x + i) > tops, load_floats(x + i), tops);
    float top = tops[0];
    for (int i = 1; i < LANES; i++) top = MAX(top, tops[i]);
    for (int i = 0; i < count; i += LANES) {
        Floats weights = exponential((load_floats(x + i) - top) * scale);
        store_floats(x + i, weights);
        sums += weights;
    }
    return sum_lanes(sums);
}

static void add_scaled(float *out, const float *x, float scale, int count) {
    int i = 0;
    for (; i + LANES <= count; i += LANES)
        store_floats(out + i, load_floats(out + i) + load_floats(x + i) * scale);
    for (; i < count; i++) out[i] += x[i] * scale;
}

const Kernels KERNELS = {
    .name = KERNELS_NAME,
    .product = {TENSOR_TYPES(PRODUCT)},
    .streams = {TENSOR_TYPES(STREAMS)},
    .quantize = quantize,
    .rmsnorm = rmsnorm,
    .gate = gate,
    .exponentiate = exponentiate,
    .add_scaled = add_scaled,
};
