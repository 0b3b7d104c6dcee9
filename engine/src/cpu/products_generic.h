/* The matrix products, written once over the few primitives that each kernels_*.c file defines:
 *
 *   dot_bytes(sums, w, x)     adds to each lane the dot product of its four signed weights, each
 *                             raised by BYTE_ZERO_POINT, with four signed activations
 *   dot_nibbles(sums, w, x)   the same for small unsigned weights, in a form of the set's choosing
 *   finish_nibbles(sums)      turns that form into 32-bit sums. It holds eight groups of weights
 *                             below 16, four of weights below 32, or two below 64.
 *   NARROW_SUMS               is 0 if that form has no such limit
 *   TILE                      how many inputs' sums fit in the registers, two vectors each
 *   IN_TURNS                  is 1 if a decode may read several panels in turns
 *
 * Each output sees the same operations in the same order whatever the tile, so batching and
 * threads never change a bit. Contraction is off for that reason: fusing is always spelled out. */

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

/* Adds group `g` of small unsigned weights to the `open` sums, and if `last` those to `sums`. */
INLINE void add_group(Sums sums, Sums open, const Words *weights, const Activations **x, int g,
                      bool last, int count) {
    EACH_INPUT EACH_VECTOR {
        Ints inputs = splat_group(x[t]->quants + g * GROUP);
        open[t][v] = dot_nibbles(open[t][v], (Ints)weights[v], inputs);
        if (!last) continue;
        sums[t][v] += finish_nibbles(open[t][v]);
        open[t][v] = (Ints){0};
    }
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
        add_group(sums, open, weights, x, g, g == 7 || (NARROW_SUMS && five_bits && g == 3), count);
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
        Sums sums = {0}, open = {0};
        Floats scales[WIDE];
        UNROLLED for (int g = 0; g < 4; g++) {
            Words weights[WIDE];
            EACH_VECTOR {
                Words high = (Words)load_ints(block->high[half][row + v * LANES]);
                weights[v] = nibbles_of(block->low[g][row + v * LANES], half) |
                             ((g < 2 ? high << (4 - 2 * g) : high >> (2 * g - 4)) & 0x30303030);
            }
            bool last = g == 3 || (NARROW_SUMS && g == 1);
            add_group(sums, open, weights, x, 4 * half + g, last, count);
        }
        EACH_VECTOR scales[v] = load_f16(block->scales + row + v * LANES) *
                                to_floats(load_bytes(block->subscales[half] + row + v * LANES));
        add_block(totals, sums, scales, x, half, count);
    }
}

INLINE void sum_block(TensorType type, Totals totals, const char *at, int b, int row,
                      const char *inputs, size_t stride, int count) {
    const Activations *x[TILE];
    int j = b % SUBBLOCKS;
    const void *block = at, *superblock = at - (size_t)j * panel_bytes(type, BLOCK);
    const PanelQ5 *q5 = block;
    const PanelQ5K *q5k = superblock;
    EACH_INPUT x[t] = input_at(inputs, stride, t) + b;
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

INLINE void sum_column(TensorType type, Totals totals, const char *column, int c, int row,
                       const char *inputs, size_t stride, int count) {
    Floats x[TILE];
    EACH_INPUT x[t] = splat(((const float *)(inputs + (size_t)t * stride))[c]);
    UNROLLED for (int v = 0; v < WIDE; v++) {
        const void *at = column + row_bytes(type, (size_t)(row + v * LANES));
        Floats weights;
        switch (type) {
        case TYPE_F32: weights = load_floats(at); break;
        case TYPE_F16: weights = load_f16(at); break;
        case TYPE_BF16: weights = (Floats)(load_shorts(at) << 16); break;
        case TYPE_Q8_0:
        case TYPE_Q4_0:
        case TYPE_Q5_0:
        case TYPE_Q4_K:
        case TYPE_Q5_K:
        case TYPE_Q6_K: __builtin_unreachable();
        }
        EACH_INPUT totals[t][v] = multiply_add(weights, x[t], totals[t][v]);
    }
}

/* A step is a block of quantized weights, or a column of floats. */
INLINE int step_columns(TensorType type) { return is_quantized(type) ? BLOCK : 1; }

INLINE void sum_step(TensorType type, Totals totals, const char *at, int step, int row,
                     const char *inputs, size_t stride, int count) {
    if (is_quantized(type)) sum_block(type, totals, at, step, row, inputs, stride, count);
    else sum_column(type, totals, at, step, row, inputs, stride, count);
}

/* `type` and `count` are constants wherever this is inlined, so the sums live in registers. */
INLINE void tile(TensorType type, const void *panel, int cols, const char *inputs, size_t stride,
                 int count, float (*out)[PANEL]) {
    size_t bytes = panel_bytes(type, step_columns(type));
    int vectors = is_quantized(type) ? vectors_for(count) : WIDE; /* floats need no sums */
    for (int row = 0; row < PANEL; row += vectors * LANES) {
        Totals totals = {0};
        const char *at = panel;
        for (int step = 0; step < cols / step_columns(type); step++, at += bytes) {
            if (row == 0) prefetch_after(at, bytes);
            sum_step(type, totals, at, step, row, inputs, stride, count);
        }
        EACH_INPUT UNROLLED for (int v = 0; v < vectors; v++)
            store_floats(out[t] + row + v * LANES, totals[t][v]);
    }
}

/* On Zen 2, a prefetch that is long or far ahead hinders the hardware's own. So this asks for the
 * stream's next weights if they are few, and otherwise for the first of the next stream's. */
INLINE void prefetch_turn(const char *own, const char *next, size_t bytes) {
    enum { FEW_BYTES = 800, FIRST_BYTES = 256 };
    if (bytes < FEW_BYTES) prefetch(own, bytes);
    else prefetch(next, FIRST_BYTES);
}

INLINE void in_turns(TensorType type, const char *const *panels, int cols,
                     const char *const *inputs, int streams, float (*out)[PANEL]) {
    const int count = 1, steps = cols / step_columns(type), turn = is_quantized(type) ? 1 : 8;
    size_t bytes = panel_bytes(type, step_columns(type));
    memset(out, 0, (size_t)streams * sizeof *out);
    for (int first = 0; first < steps; first += turn) {
        int end = MIN(first + turn, steps);
        for (int s = 0; s < streams; s++) {
            const char *at = panels[s];
            prefetch_turn(at + end * bytes,
                          s + 1 < streams ? panels[s + 1] + first * bytes : panels[0] + end * bytes,
                          turn * bytes);
            for (int row = 0; row < PANEL; row += WIDE * LANES) {
                Totals totals;
                EACH_VECTOR totals[0][v] = load_floats(out[s] + row + v * LANES);
                for (int step = first; step < end; step++)
                    sum_step(type, totals, at + step * bytes, step, row, inputs[s], 0, count);
                EACH_VECTOR store_floats(out[s] + row + v * LANES, totals[0][v]);
            }
        }
    }
}

INLINE void product(TensorType type, const void *panel, int cols, const char *x, size_t stride,
                    int count, float (*out)[PANEL]) {
#ifdef WINOGRAD
    if (type == TYPE_Q8_0 && count >= WINOGRAD_INPUTS) {
        winograd_product(panel, cols, x, stride, count, out);
        return;
    }
#endif
    for (; count >= TILE; count -= TILE, out += TILE, x += TILE * stride)
        tile(type, panel, cols, x, stride, TILE, out);
    UNROLLED for (int rest = 1; rest < TILE; rest++)
        if (count == rest) tile(type, panel, cols, x, stride, rest, out);
}

#define DEFINE_PRODUCT(name, id)                                                                  \
    static void product_##name(const void *panel, int cols, const void *inputs, size_t stride,    \
                               int count, float(*out)[PANEL]) {                                   \
        product(TYPE_##name, panel, cols, inputs, stride, count, out);                            \
    }                                                                                             \
    static void streams_##name(const char *const *panels, int cols, const char *const *inputs,    \
                               int streams, float(*out)[PANEL]) {                                 \
        in_turns(TYPE_##name, panels, cols, inputs, streams, out);                                \
    }
#define PRODUCT(name, id) product_##name,
#define STREAMS(name, id) IN_TURNS ? streams_##name : NULL,

TENSOR_TYPES(DEFINE_PRODUCT)
