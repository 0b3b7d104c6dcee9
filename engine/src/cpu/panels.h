/* How the CPU keeps a matrix: in panels of 32 rows, interleaved so that a vector lane is a row.
 *
 * A product then needs no sums across lanes, reads memory in one stream, and adds each row up in
 * column order whatever the tile or thread. Floats lie as [column][row]. Quantized weights lie in
 * blocks of 32 columns, in groups of four bytes: the unit of an integer dot product instruction. */
#ifndef GPUREADY_PANELS_H
#define GPUREADY_PANELS_H

#include "../backend.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

enum { PANEL = FILL_ROWS, GROUP = 4, PREFETCH_BYTES = 4096 };

typedef struct {
    uint16_t scales[PANEL];
    int8_t quants[8][PANEL][GROUP];
} PanelQ8;

/* Group g holds columns 4g.. in its low nibbles and 16 + 4g.. in its high ones. */
typedef struct {
    uint16_t scales[PANEL];
    uint8_t nibbles[4][PANEL][GROUP];
} PanelQ4;

/* `low` is as in Q4. high[h] holds the top two bits of half h, those of group g at bit 2g. */
typedef struct {
    uint16_t scales[PANEL];
    int8_t subscales[2][PANEL];
    uint8_t low[4][PANEL][GROUP];
    uint8_t high[2][PANEL][GROUP];
} PanelQ6;

static inline size_t panel_bytes(TensorType type, int cols) {
    switch (type) {
    case TYPE_Q8_0: return (size_t)cols / BLOCK * sizeof(PanelQ8);
    case TYPE_Q4_0: return (size_t)cols / BLOCK * sizeof(PanelQ4);
    case TYPE_Q6_K: return (size_t)cols / BLOCK * sizeof(PanelQ6);
    case TYPE_F32:
    case TYPE_F16:
    case TYPE_BF16: return row_bytes(type, (size_t)cols) * PANEL;
    }
    __builtin_unreachable();
}

static inline void *panel_at(const Matrix *matrix, int panel) {
    return (char *)matrix->data + (size_t)panel * panel_bytes(matrix->type, matrix->cols);
}

/* The hardware's prefetcher alone does not look far enough ahead to keep memory busy. */
INLINE void prefetch_after(const void *block, size_t bytes) {
    UNROLLED for (size_t i = 0; i < bytes; i += CACHE_LINE)
        __builtin_prefetch((const void *)((uintptr_t)block + PREFETCH_BYTES + i));
}

/* `rows` are at most PANEL rows in GGUF's layout. */
void pack_panel(const Matrix *matrix, int panel, const void *rows, int count);
void unpack_row(const Matrix *matrix, int row, float *out);

#endif
