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

void pack_row(const Matrix *matrix, int row, const void *from) {
    void *panel = panel_at(matrix, row / PANEL);
    int lane = row % PANEL, cols = matrix->cols;
    switch (matrix->type) {
    case TYPE_F32:
        for (int c = 0; c < cols; c++) ((float *)panel)[c * PANEL + lane] = ((const float *)from)[c];
        break;
    case TYPE_Q8_0:
        for (int b = 0; b < cols / BLOCK; b++) {
            PanelQ8 *to = (PanelQ8 *)panel + b;
            const BlockQ8 *block = (const BlockQ8 *)from + b;
            to->scales[lane] = block->scale;
            for (int g = 0; g < 8; g++) memcpy(to->quants[g][lane], block->quants + g * GROUP, GROUP);
        }
        break;
    case TYPE_Q4_0:
        for (int b = 0; b < cols / BLOCK; b++) {
            PanelQ4 *to = (PanelQ4 *)panel + b;
            const BlockQ4 *block = (const BlockQ4 *)from + b;
            to->scales[lane] = block->scale;
            for (int g = 0; g < 4; g++)
                memcpy(to->nibbles[g][lane], block->nibbles + g * GROUP, GROUP);
        }
        break;
    case TYPE_Q6_K:
        for (int c = 0; c < cols; c += BLOCK)
            pack_q6((PanelQ6 *)panel + c / BLOCK, lane, (const BlockQ6 *)from + c / SUPERBLOCK,
                    c % SUPERBLOCK);
        break;
    default:
        for (int c = 0; c < cols; c++)
            ((uint16_t *)panel)[c * PANEL + lane] = ((const uint16_t *)from)[c];
    }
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
    default: return weight_at(type, panel, col * PANEL + lane);
    }
}

void unpack_row(const Matrix *matrix, int row, float *out) {
    const void *panel = panel_at(matrix, row / PANEL);
    for (int col = 0; col < matrix->cols; col++)
        out[col] = packed_weight(matrix->type, panel, row % PANEL, col);
}
