/* Q8_0 products for many inputs, on AVX2. Its multiplication of bytes saturates, so the generic
 * kernel takes two multiplications for each 32 weights, and Zen 2 has one unit for them. Winograd's
 * inner product takes one:
 *
 *     (256 x1 + w0) (256 x0 + w1)  =  256 (w0 x0 + w1 x1)  +  65536 x0 x1  +  w0 w1
 *
 * The last two terms need only the input or only the weights, so each is found once. The weights
 * are made unsigned, so that a factor is just two bytes side by side. Sums may wrap on the way, but
 * what remains is exact, so the result has the same bits as the generic kernel's. */

enum { WINOGRAD_INPUTS = 6 }; /* fewer do not repay the widening */
enum { VECTORS = PANEL / LANES };

/* The four bytes of a group, as two pairs of 16-bit numbers. */
typedef struct {
    Words even, odd;
} Pairs;

typedef struct {
    Pairs weights[8][VECTORS];
    Words corrections[VECTORS];
    Floats scales[VECTORS];
} WideBlock;

INLINE Pairs weight_pairs(Ints weights) {
    Words raised = (Words)weights ^ 0x80808080;
    return (Pairs){raised & 0x00ff00ff, (Words)_mm256_srli_epi16((__m256i)raised, 8)};
}

INLINE Pairs input_pairs(Ints x) {
    return (Pairs){(Words)_mm256_slli_epi16((__m256i)x, 8), (Words)x & 0xff00ff00};
}

INLINE Words cross(Pairs w, Pairs x) {
    return (Words)_mm256_madd_epi16((__m256i)(w.even | x.odd), (__m256i)(w.odd | x.even));
}

/* Cancels what a block of inputs adds to every row's sum: all that it gives with no weights. */
INLINE uint32_t correction_of(const int8_t *quants) {
    Words terms = cross(weight_pairs((Ints){0}), input_pairs(load_ints(quants)));
    uint32_t sum = 0;
    UNROLLED for (int i = 0; i < LANES; i++) sum -= terms[i];
    return sum;
}

INLINE void widen(WideBlock *wide, const PanelQ8 *block) {
    const Pairs no_input = {{0}, {0}};
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        Words sum = 8 * cross(weight_pairs((Ints){0}), no_input); /* or it is cancelled twice */
        UNROLLED for (int g = 0; g < 8; g++) {
            Pairs weights = weight_pairs(load_ints(block->quants[g][v * LANES]));
            wide->weights[g][v] = weights;
            sum -= cross(weights, no_input);
        }
        wide->corrections[v] = sum;
        wide->scales[v] = load_f16(block->scales + v * LANES) / 256;
    }
}

/* One input's sums, which are still to be scaled. That is done between the next input's
 * multiplications, which would otherwise wait for it. */
typedef struct {
    Words sums[VECTORS];
    float scale, *totals;
} Pending;

INLINE void add_pending(const Pending *pending, const WideBlock *wide, int v) {
    float *totals = pending->totals + v * LANES;
    Floats dot = to_floats((Ints)pending->sums[v]) * pending->scale;
    store_floats(totals, multiply_add(dot, wide->scales[v], load_floats(totals)));
}

static void winograd_product(const PanelQ8 *panel, int cols, const void *inputs, size_t stride,
                             int count, float (*out)[PANEL]) {
    memset(out, 0, (size_t)count * sizeof *out);
    for (int b = 0; b < cols / BLOCK; b++) {
        WideBlock wide;
        Pending pending = {.totals = out[0]};
        prefetch_after(panel + b, sizeof *panel);
        widen(&wide, panel + b);
        for (int t = 0; t < count; t++) {
            const Activations *x = input_at(inputs, stride, t) + b;
            Pending next = {.scale = x->scale, .totals = out[t]};
            __asm__ volatile("" : "+m"(wide)); /* or GCC copies it to the stack a second time */
            UNROLLED for (int v = 0; v < VECTORS; v++)
                next.sums[v] = x->correction + wide.corrections[v];
            UNROLLED for (int g = 0; g < 8; g++) {
                Pairs pairs = input_pairs(splat_group(x->quants + g * GROUP));
                UNROLLED for (int v = 0; v < VECTORS; v++)
                    next.sums[v] =
                        (Words)settled((Ints)(next.sums[v] + cross(wide.weights[g][v], pairs)));
                if (g < VECTORS) add_pending(&pending, &wide, g);
            }
            pending = next;
        }
        UNROLLED for (int v = 0; v < VECTORS; v++) add_pending(&pending, &wide, v);
    }
}
