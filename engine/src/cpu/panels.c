#include "panels.h"

static void pack_q6(PanelQ6 *to, int lane, const BlockQ6 *from, int first) {
    to->scales[lane] = from->scale;
    for (int half = 0; half < 2; half++)
        to->subscales[half][lane] = from->subscales[first / 16 + half];
    for (int i = 0; i < GROUP; i++) {
        int high[2] = {0, 0};
        for (int g = 0; g < 4; g++) {
            int front = q6_bits(from, first + g * GROUP + i);
            int back = q6_bits(from, first + 16 + g * GROUP + i);
            to->low[g][lane][i] = (uint8_t)((front & 15) | (back & 15) << 4);
            high[0] |= front >> 4 << 2 * g;
            high[1] |= back >> 4 << 2 * g;
        }
        for (int half = 0; half < 2; half++) to->high[half][lane][i] = (uint8_t)high[half];
    }
}

/* One row's share of the block that starts at `col`. For floats, a block is one column. */
INLINE void pack_block(TensorType type, void *to, int lane, const void *row, int col) {
    switch (type) {
    case TYPE_Q8_0: {
        PanelQ8 *out = to;
        const BlockQ8 *block = (const BlockQ8 *)row + col / BLOCK;
        out->scales[lane] = block->scale;
        UNROLLED for (int g = 0; g < 8; g++)
            memcpy(out->quants[g][lane], block->quants + g * GROUP, GROUP);
        break;
    }
    case TYPE_Q4_0: {
        PanelQ4 *out = to;
        const BlockQ4 *block = (const BlockQ4 *)row + col / BLOCK;
        out->scales[lane] = block->scale;
        UNROLLED for (int g = 0; g < 4; g++)
            memcpy(out->nibbles[g][lane], block->nibbles + g * GROUP, GROUP);
        break;
    }
    case TYPE_Q6_K:
        pack_q6(to, lane, (const BlockQ6 *)row + col / SUPERBLOCK, col % SUPERBLOCK);
        break;
    case TYPE_F32: ((float *)to)[lane] = ((const float *)row)[col]; break;
    case TYPE_F16:
    case TYPE_BF16: ((uint16_t *)to)[lane] = ((const uint16_t *)row)[col]; break;
    }
}

/* Every streamed expert passes through here. The rows are in the CPU's cache and the panel is not,
 * so it is the panel that is walked in order. */
INLINE void pack_as(TensorType type, char *to, const char *rows, int count, int cols) {
    int width = is_quantized(type) ? BLOCK : 1;
    size_t stride = row_bytes(type, (size_t)cols), bytes = panel_bytes(type, width);
    for (int col = 0; col < cols; col += width, to += bytes) {
        prefetch_after(to, bytes);
        for (int lane = 0; lane < count; lane++)
            pack_block(type, to, lane, rows + (size_t)lane * stride, col);
    }
}

void pack_panel(const Matrix *matrix, int panel, const void *rows, int count) {
    char *to = panel_at(matrix, panel);
#define PACK(name, id) /* so that each loop is compiled for one type */                            \
    case TYPE_##name: pack_as(TYPE_##name, to, rows, count, matrix->cols); break;
    switch (matrix->type) { TENSOR_TYPES(PACK) }
}

static float packed_weight(TensorType type, const void *panel, int lane, int col) {
    int half = col % BLOCK / 16, g = col % 16 / GROUP, i = col % GROUP;
    switch (type) {
    case TYPE_Q8_0: {
        const PanelQ8 *block = (const PanelQ8 *)panel + col / BLOCK;
        return from_f16(block->scales[lane]) * block->quants[half * 4 + g][lane][i];
    }
    case TYPE_Q4_0: {
        const PanelQ4 *block = (const PanelQ4 *)panel + col / BLOCK;
        int nibble = block->nibbles[g][lane][i] >> half * 4 & 15;
        return from_f16(block->scales[lane]) * (float)(nibble - 8);
    }
    case TYPE_Q6_K: {
        const PanelQ6 *block = (const PanelQ6 *)panel + col / BLOCK;
        int low = block->low[g][lane][i] >> half * 4 & 15;
        int high = block->high[half][lane][i] >> 2 * g & 3;
        return from_f16(block->scales[lane]) * block->subscales[half][lane] *
               (float)((low | high << 4) - 32);
    }
    case TYPE_F32:
    case TYPE_F16:
    case TYPE_BF16: return weight_at(type, panel, col * PANEL + lane);
    }
    __builtin_unreachable();
}

void unpack_row(const Matrix *matrix, int row, float *out) {
    const void *panel = panel_at(matrix, row / PANEL);
    for (int col = 0; col < matrix->cols; col++)
        out[col] = packed_weight(matrix->type, panel, row % PANEL, col);
}
