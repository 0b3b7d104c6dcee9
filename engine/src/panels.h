/* How a matrix is kept: in panels of 32 rows, interleaved so that a vector lane is a row.
 *
 * A product then needs no sums across lanes, reads memory in one stream, and adds each row up in
 * column order whatever the tile or thread. Floats lie as [column][row]. Quantized weights lie in
 * blocks of 32 columns, in groups of four bytes: the unit of an integer dot product instruction.
 * On a GPU, one 128-bit load is then one group of four neighbouring rows. */
#ifndef GPUREADY_PANELS_H
#define GPUREADY_PANELS_H

#include "backend.h"

enum { PANEL = FILL_ROWS, GROUP = 4, PREFETCH_BYTES = 4096 };

typedef struct {
    uint16_t scales[PANEL];
    int8_t quants[8][PANEL][GROUP];
} PanelQ8;

/* Group g holds columns 4g.. in its low nibbles and 16 + 4g.. in its high ones. */
typedef uint8_t Nibbles[4][PANEL][GROUP];
/* Bit g of byte i tops column 4g + i. */
typedef uint8_t FifthBits[PANEL][GROUP];

typedef struct {
    uint16_t scales[PANEL];
    Nibbles nibbles;
} PanelQ4;

typedef struct {
    PanelQ4 low;
    FifthBits high;
} PanelQ5;

/* These two hold 256 columns. */
typedef struct {
    uint16_t scales[PANEL], mins[PANEL];
    struct {
        int8_t subscales[PANEL], submins[PANEL];
        Nibbles nibbles;
    } blocks[SUBBLOCKS];
} PanelQ4K;

typedef struct {
    PanelQ4K low;
    FifthBits high[SUBBLOCKS];
} PanelQ5K;

/* high[h] holds the top two bits of half h, those of group g at bit 2g. */
typedef struct {
    uint16_t scales[PANEL];
    int8_t subscales[2][PANEL];
    Nibbles low;
    uint8_t high[2][PANEL][GROUP];
} PanelQ6;

static inline size_t panel_bytes(TensorType type, int cols) {
    switch (type) {
    case TYPE_Q8_0: return (size_t)cols / BLOCK * sizeof(PanelQ8);
    case TYPE_Q4_0: return (size_t)cols / BLOCK * sizeof(PanelQ4);
    case TYPE_Q5_0: return (size_t)cols / BLOCK * sizeof(PanelQ5);
    case TYPE_Q4_K: return (size_t)cols / BLOCK * (sizeof(PanelQ4K) / SUBBLOCKS);
    case TYPE_Q5_K: return (size_t)cols / BLOCK * (sizeof(PanelQ5K) / SUBBLOCKS);
    case TYPE_Q6_K: return (size_t)cols / BLOCK * sizeof(PanelQ6);
    case TYPE_F32:
    case TYPE_F16:
    case TYPE_BF16: return row_bytes(type, (size_t)cols) * PANEL;
    }
    __builtin_unreachable();
}

#ifndef __cplusplus
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

/* Asking for the second-level cache is faster than asking for the first. */
INLINE void prefetch(const void *from, size_t bytes) {
    UNROLLED for (size_t i = 0; i < bytes; i += CACHE_LINE)
        __builtin_prefetch((const void *)((uintptr_t)from + i), 0, 2);
}

/* For one stream, the hardware's prefetcher does not look far enough ahead to keep memory busy. */
INLINE void prefetch_after(const void *block, size_t bytes) {
    prefetch((const void *)((uintptr_t)block + PREFETCH_BYTES), bytes);
}
#endif

/* `rows` are at most PANEL rows in GGUF's layout. All pointers are to host memory. */
void pack_panel(TensorType type, int cols, void *panel, const void *rows, int count);
void unpack_row(TensorType type, int cols, const void *panel, int lane, float *out);

#endif
