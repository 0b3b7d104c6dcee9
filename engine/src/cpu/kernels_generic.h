/* Every kernel, written once over the few primitives that each kernels_*.c file defines:
 *
 *   dot_bytes(sums, w, x)     adds to each lane the dot product of its four signed weights, each
 *                             raised by BYTE_ZERO_POINT, with four signed activations
 *   dot_nibbles(sums, w, x)   the same for small unsigned weights, in a form of the set's choosing
 *   finish_nibbles(sums)      turns that form into 32-bit sums. It holds eight groups of weights
 *                             below 16, or four of weights below 32.
 *   NARROW_SUMS               is 0 if that form has no such limit
 *   TILE                      how many inputs' sums fit in the registers, two vectors each
 *
 * Each output sees the same operations in the same order whatever the tile, so batching and
 * threads never change a bit. Contraction is off for that reason: fusing is always spelled out. */
#include <math.h>

enum { WIDE = MIN(PANEL / LANES, 4) };

/* One input leaves registers for more rows. A second pass over a panel would leave memory idle. */
INLINE int vectors_for(int count) { return count == 1 ? WIDE : 2; }

#define EACH_VECTOR UNROLLED for (int v = 0; v < vectors_for(count); v++)
#define EACH_INPUT UNROLLED for (int t = 0; t < count; t++)

typedef Floats Totals[TILE][WIDE];
typedef Ints Sums[TILE][WIDE];

/* totals += weight scale * (input scale * sums + input offset) */
INLINE void add_block(Totals totals, Sums sums, const Floats *scales, const Activations **x,
                      int half, int count) {
    EACH_INPUT EACH_VECTOR {
        Floats dot =
            multiply_add(to_floats(sums[t][v]), splat(x[t]->scale), splat(x[t]->offsets[half]));
        totals[t][v] = multiply_add(dot, scales[v], totals[t][v]);
    }
}

INLINE void block_q8(Totals totals, const PanelQ8 *block, int row, const Activations **x,
                     int count) {
    Sums sums = {0};
    Floats scales[WIDE];
    UNROLLED for (int g = 0; g < 8; g++) {
        Ints weights[WIDE];
        EACH_VECTOR weights[v] = load_ints(block->quants[g][row + v * LANES]);
        EACH_INPUT EACH_VECTOR sums[t][v] =
            dot_bytes(sums[t][v], weights[v], splat_group(x[t]->quants + g * GROUP));
    }
    EACH_VECTOR scales[v] = load_f16(block->scales + row + v * LANES);
    add_block(totals, sums, scales, x, 0, count);
}

INLINE Words nibbles_of(const uint8_t *groups, int half) {
    return (Words)load_ints(groups) >> 4 * half & 0x0f0f0f0f;
}

/* The sums of one block of four-bit weights, or of five-bit ones with `high`. */
INLINE void dot_unsigned(Sums sums, const Nibbles nibbles, const FifthBits high, bool five_bits,
                         int row, const Activations **x, int count) {
    Sums open = {0};
    UNROLLED for (int g = 0; g < 8; g++) {
        Words weights[WIDE];
        EACH_VECTOR {
            weights[v] = nibbles_of(nibbles[g % 4][row + v * LANES], g / 4);
            if (!five_bits) continue;
            Words bits = (Words)load_ints(high[row + v * LANES]);
            weights[v] |= (g < 4 ? bits << (4 - g) : bits >> (g - 4)) & 0x10101010;
        }
        EACH_INPUT EACH_VECTOR {
            open[t][v] =
                dot_nibbles(open[t][v], (Ints)weights[v], splat_group(x[t]->quants + g * GROUP));
            if (g != 7 && !(NARROW_SUMS && five_bits && g == 3)) continue;
            sums[t][v] += finish_nibbles(open[t][v]);
            open[t][v] = (Ints){0};
        }
    }
}

INLINE void block_q4(Totals totals, const PanelQ4 *block, const FifthBits high, bool five_bits,
                     int row, const Activations **x, int count) {
    Sums sums = {0};
    Floats scales[WIDE];
    dot_unsigned(sums, block->nibbles, high, five_bits, row, x, count);
    EACH_VECTOR scales[v] = load_f16(block->scales + row + v * LANES);
    add_block(totals, sums, scales, x, 0, count);
}

INLINE void block_k(Totals totals, const PanelQ4K *panel, int j, const FifthBits high,
                    bool five_bits, int row, const Activations **x, int count) {
    Sums sums = {0};
    dot_unsigned(sums, panel->blocks[j].nibbles, high, five_bits, row, x, count);
    EACH_VECTOR {
        int at = row + v * LANES;
        Floats scale =
            load_f16(panel->scales + at) * to_floats(load_bytes(panel->blocks[j].subscales + at));
        Floats min =
            load_f16(panel->mins + at) * to_floats(load_bytes(panel->blocks[j].submins + at));
        EACH_INPUT {
            totals[t][v] = multiply_add(to_floats(sums[t][v]) * x[t]->scale, scale, totals[t][v]);
            totals[t][v] = multiply_add(splat(x[t]->offsets[0]), min, totals[t][v]);
        }
    }
}

INLINE void block_q6(Totals totals, const PanelQ6 *block, int row, const Activations **x,
                     int count) {
    UNROLLED for (int half = 0; half < 2; half++) {
        Sums sums = {0};
        Floats scales[WIDE];
        UNROLLED for (int g = 0; g < 4; g++) {
            Ints weights[WIDE];
            EACH_VECTOR {
                Words low = nibbles_of(block->low[g][row + v * LANES], half);
                Words high = (Words)load_ints(block->high[half][row + v * LANES]) >> 2 * g;
                weights[v] = (Ints)((Bytes)(low | (high & 0x03030303) << 4) - 32);
            }
            EACH_INPUT EACH_VECTOR sums[t][v] = dot_bytes(
                sums[t][v], weights[v], splat_group(x[t]->quants + half * 16 + g * GROUP));
        }
        EACH_VECTOR scales[v] = load_f16(block->scales + row + v * LANES) *
                                to_floats(load_bytes(block->subscales[half] + row + v * LANES));
        add_block(totals, sums, scales, x, half, count);
    }
}

INLINE void sum_blocks(TensorType type, Totals totals, const char *panel, int row, int cols,
                       const char *inputs, size_t stride, int count) {
    size_t block_bytes = panel_bytes(type, BLOCK);
    for (int b = 0; b < cols / BLOCK; b++, panel += block_bytes) {
        const Activations *x[TILE];
        int j = b % SUBBLOCKS;
        const void *block = panel, *superblock = panel - (size_t)j * block_bytes;
        const PanelQ5 *q5 = block;
        const PanelQ5K *q5k = superblock;
        EACH_INPUT x[t] = (const Activations *)(inputs + (size_t)t * stride) + b;
        if (row == 0) prefetch_after(panel, block_bytes);
        switch (type) {
        case TYPE_Q8_0: block_q8(totals, block, row, x, count); break;
        case TYPE_Q4_0: block_q4(totals, block, NULL, false, row, x, count); break;
        case TYPE_Q5_0: block_q4(totals, &q5->low, q5->high, true, row, x, count); break;
        case TYPE_Q4_K: block_k(totals, superblock, j, NULL, false, row, x, count); break;
        case TYPE_Q5_K: block_k(totals, &q5k->low, j, q5k->high[j], true, row, x, count); break;
        case TYPE_Q6_K: block_q6(totals, block, row, x, count); break;
        case TYPE_F32:
        case TYPE_F16:
        case TYPE_BF16: __builtin_unreachable();
        }
    }
}

INLINE void sum_columns(TensorType type, Totals totals, const char *panel, int row, int cols,
                        const char *inputs, size_t stride, int count) {
    for (int c = 0; c < cols; c++, panel += panel_bytes(type, 1)) {
        Floats weights[WIDE];
        if (row == 0) prefetch_after(panel, panel_bytes(type, 1));
        EACH_VECTOR {
            const void *at = panel + row_bytes(type, (size_t)(row + v * LANES));
            switch (type) {
            case TYPE_F32: weights[v] = load_floats(at); break;
            case TYPE_F16: weights[v] = load_f16(at); break;
            case TYPE_BF16: weights[v] = (Floats)(load_shorts(at) << 16); break;
            case TYPE_Q8_0:
            case TYPE_Q4_0:
            case TYPE_Q5_0:
            case TYPE_Q4_K:
            case TYPE_Q5_K:
            case TYPE_Q6_K: __builtin_unreachable();
            }
        }
        EACH_INPUT {
            Floats x = splat(((const float *)(inputs + (size_t)t * stride))[c]);
            EACH_VECTOR totals[t][v] = multiply_add(weights[v], x, totals[t][v]);
        }
    }
}

/* `type` and `count` are constants wherever this is inlined, so the sums live in registers. */
INLINE void tile(TensorType type, const void *panel, int cols, const char *inputs, size_t stride,
                 int count, float (*out)[PANEL]) {
    for (int row = 0; row < PANEL; row += vectors_for(count) * LANES) {
        Totals totals = {0};
        if (is_quantized(type)) sum_blocks(type, totals, panel, row, cols, inputs, stride, count);
        else sum_columns(type, totals, panel, row, cols, inputs, stride, count);
        EACH_INPUT EACH_VECTOR store_floats(out[t] + row + v * LANES, totals[t][v]);
    }
}

#define DEFINE_PRODUCT(name, id)                                                                  \
    static void product_##name(const void *panel, int cols, const void *inputs, size_t stride,    \
                               int count, float(*out)[PANEL]) {                                   \
        const char *x = inputs;                                                                   \
        for (; count >= TILE; count -= TILE, out += TILE, x += TILE * stride)                     \
            tile(TYPE_##name, panel, cols, x, stride, TILE, out);                                 \
        UNROLLED for (int rest = 1; rest < TILE; rest++)                                          \
            if (count == rest) tile(TYPE_##name, panel, cols, x, stride, rest, out);              \
    }
#define PRODUCT(name, id) product_##name,

TENSOR_TYPES(DEFINE_PRODUCT)

/* See Activations.offsets. */
static float zero_point_of(TensorType type) {
    switch (type) {
    case TYPE_Q4_0: return 8;
    case TYPE_Q5_0: return 16;
    case TYPE_Q4_K:
    case TYPE_Q5_K: return 1;
    case TYPE_Q8_0:
    case TYPE_Q6_K: return BYTE_ZERO_POINT;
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
    .quantize = quantize,
    .rmsnorm = rmsnorm,
    .gate = gate,
    .exponentiate = exponentiate,
    .add_scaled = add_scaled,
};
