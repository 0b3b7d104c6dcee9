#include "panels.h"

INLINE uint32_t load_group(const uint8_t *from) {
    uint32_t group;
    memcpy(&group, from, GROUP);
    return group;
}

INLINE void store_group(uint8_t *to, uint32_t group) { memcpy(to, &group, GROUP); }

INLINE void pack_q4(PanelQ4 *to, int lane, uint16_t scale, const uint8_t *nibbles) {
    to->scales[lane] = scale;
    UNROLLED for (int g = 0; g < 4; g++) memcpy(to->nibbles[g][lane], nibbles + g * GROUP, GROUP);
}

INLINE void pack_q5(PanelQ5 *to, int lane, const BlockQ5 *from) {
    uint32_t bits = load_group(from->high), high = 0;
    pack_q4(&to->low, lane, from->scale, from->nibbles);
    UNROLLED for (int g = 0; g < 8; g++) /* the product moves bit i to byte i */
        high |= ((bits >> g * GROUP & 15) * 0x00204081u & 0x01010101u) << g;
    store_group(to->high[lane], high);
}

/* From 32 bytes that each have a column's nibble at `shift`. */
INLINE void pack_nibbles(Nibbles to, int lane, const uint8_t *from, int shift) {
    UNROLLED for (int g = 0; g < 4; g++) {
        uint32_t front = load_group(from + g * GROUP) >> shift & 0x0f0f0f0f;
        uint32_t back = load_group(from + 16 + g * GROUP) >> shift & 0x0f0f0f0f;
        store_group(to[g][lane], front | back << 4);
    }
}

/* From `groups` groups of bytes that each have a column's `width` bits at `shift`. */
INLINE uint32_t gather_bits(const uint8_t *from, int groups, int shift, int width) {
    uint32_t bits = 0, mask = 0x01010101u * ((1u << width) - 1);
    UNROLLED for (int g = 0; g < groups; g++)
        bits |= (load_group(from + g * GROUP) >> shift & mask) << g * width;
    return bits;
}

INLINE void pack_k(PanelQ4K *to, int lane, const ScalesK *scales, const uint8_t *nibbles) {
    to->scales[lane] = scales->scale;
    to->mins[lane] = scales->min;
    UNROLLED for (int j = 0; j < SUBBLOCKS; j++) {
        to->blocks[j].subscales[lane] = (int8_t)k_subscale(scales, j, 0);
        to->blocks[j].submins[lane] = (int8_t)k_subscale(scales, j, 1);
        pack_nibbles(to->blocks[j].nibbles, lane, nibbles + j / 2 * BLOCK, j % 2 * 4);
    }
}

INLINE void pack_q5k(PanelQ5K *to, int lane, const BlockQ5K *from) {
    pack_k(&to->low, lane, &from->scales, from->nibbles);
    for (int j = 0; j < SUBBLOCKS; j++)
        store_group(to->high[j][lane], gather_bits(from->high, 8, j, 1));
}

INLINE void pack_q6(PanelQ6 *to, int lane, const BlockQ6 *from) {
    for (int j = 0; j < SUBBLOCKS; j++, to++) {
        int side = j / 4, run = j % 4;
        to->scales[lane] = from->scale;
        pack_nibbles(to->low, lane, from->low + side * 64 + run % 2 * BLOCK, run / 2 * 4);
        for (int half = 0; half < 2; half++) {
            to->subscales[half][lane] = from->subscales[2 * j + half];
            store_group(to->high[half][lane],
                        gather_bits(from->high + side * BLOCK + half * 16, 4, 2 * run, 2));
        }
    }
}

/* One row's share of a block of the file. For floats, a block is one column. */
INLINE void pack_block(TensorType type, void *to, int lane, const void *from) {
    const BlockQ8 *q8 = from;
    const BlockQ4 *q4 = from;
    const BlockQ4K *q4k = from;
    switch (type) {
    case TYPE_F32: ((float *)to)[lane] = *(const float *)from; break;
    case TYPE_F16:
    case TYPE_BF16: ((uint16_t *)to)[lane] = *(const uint16_t *)from; break;
    case TYPE_Q8_0:
        ((PanelQ8 *)to)->scales[lane] = q8->scale;
        UNROLLED for (int g = 0; g < 8; g++)
            memcpy(((PanelQ8 *)to)->quants[g][lane], q8->quants + g * GROUP, GROUP);
        break;
    case TYPE_Q4_0: pack_q4(to, lane, q4->scale, q4->nibbles); break;
    case TYPE_Q5_0: pack_q5(to, lane, from); break;
    case TYPE_Q4_K: pack_k(to, lane, &q4k->scales, q4k->nibbles); break;
    case TYPE_Q5_K: pack_q5k(to, lane, from); break;
    case TYPE_Q6_K: pack_q6(to, lane, from); break;
    }
}

/* Every streamed expert passes through here. The rows are in the CPU's cache and the panel is not,
 * so it is the panel that is walked in order. */
INLINE void pack_as(TensorType type, char *to, const char *rows, int count, int cols) {
    int width = block_length(type);
    size_t stride = row_bytes(type, (size_t)cols), bytes = panel_bytes(type, width);
    for (int col = 0; col < cols; col += width, to += bytes, rows += row_bytes(type, width)) {
        prefetch_after(to, bytes);
        for (int lane = 0; lane < count; lane++)
            pack_block(type, to, lane, rows + (size_t)lane * stride);
    }
}

void pack_panel(TensorType type, int cols, void *panel, const void *rows, int count) {
#define PACK(name, id) /* so that each loop is compiled for one type */                            \
    case TYPE_##name: pack_as(TYPE_##name, panel, rows, count, cols); break;
    switch (type) { TENSOR_TYPES(PACK) }
}

/* The four or five bits of column `col` of a block. `high` may be NULL. */
static int packed_quant(const Nibbles nibbles, const FifthBits high, int lane, int col) {
    int g = col / GROUP, i = col % GROUP;
    return (nibbles[g % 4][lane][i] >> g / 4 * 4 & 15) | (high ? high[lane][i] >> g & 1 : 0) << 4;
}

static float packed_k(const PanelQ4K *panel, const FifthBits *high, int lane, int col) {
    int j = col / BLOCK;
    int quant = packed_quant(panel->blocks[j].nibbles, high ? high[j] : NULL, lane, col % BLOCK);
    return from_f16(panel->scales[lane]) * (float)(panel->blocks[j].subscales[lane] * quant) -
           from_f16(panel->mins[lane]) * panel->blocks[j].submins[lane];
}

INLINE float packed_weight(TensorType type, const void *panel, int lane, int col) {
    int at = col % BLOCK;
    switch (type) {
    case TYPE_F32:
    case TYPE_F16:
    case TYPE_BF16: return weight_at(type, panel, col * PANEL + lane);
    case TYPE_Q8_0: {
        const PanelQ8 *block = (const PanelQ8 *)panel + col / BLOCK;
        return from_f16(block->scales[lane]) * block->quants[at / GROUP][lane][at % GROUP];
    }
    case TYPE_Q4_0: {
        const PanelQ4 *block = (const PanelQ4 *)panel + col / BLOCK;
        int quant = packed_quant(block->nibbles, NULL, lane, at);
        return from_f16(block->scales[lane]) * (float)(quant - 8);
    }
    case TYPE_Q5_0: {
        const PanelQ5 *block = (const PanelQ5 *)panel + col / BLOCK;
        int quant = packed_quant(block->low.nibbles, block->high, lane, at);
        return from_f16(block->low.scales[lane]) * (float)(quant - 16);
    }
    case TYPE_Q4_K:
        return packed_k((const PanelQ4K *)panel + col / SUPERBLOCK, NULL, lane, col % SUPERBLOCK);
    case TYPE_Q5_K: {
        const PanelQ5K *block = (const PanelQ5K *)panel + col / SUPERBLOCK;
        return packed_k(&block->low, block->high, lane, col % SUPERBLOCK);
    }
    case TYPE_Q6_K: {
        const PanelQ6 *block = (const PanelQ6 *)panel + col / BLOCK;
        int high = block->high[at / 16][lane][at % GROUP] >> at % 16 / GROUP * 2 & 3;
        return from_f16(block->scales[lane]) * block->subscales[at / 16][lane] *
               (float)((packed_quant(block->low, NULL, lane, at) | high << 4) - 32);
    }
    }
    __builtin_unreachable();
}

void unpack_row(TensorType type, int cols, const void *panel, int lane, float *out) {
#define UNPACK(name, id)                                                                          \
    case TYPE_##name:                                                                             \
        for (int col = 0; col < cols; col++)                                                      \
            out[col] = packed_weight(TYPE_##name, panel, lane, col);                              \
        break;
    switch (type) { TENSOR_TYPES(UNPACK) }
}
