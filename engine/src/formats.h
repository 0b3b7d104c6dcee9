/* The tensor types that the engine runs, as GGUF stores them. Shared by host and device code. */
#ifndef GPUREADY_FORMATS_H
#define GPUREADY_FORMATS_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define ANYWHERE __host__ __device__ inline /* if static, Clang as the host calls some unused */
#else
#define ANYWHERE static inline
#endif

/* Each with its id in GGUF. Tables are made from this list and switches have no default, so a new
 * type does not compile until every place has a case for it. */
#define TENSOR_TYPES(X)                                                                           \
    X(F32, 0) X(F16, 1) X(BF16, 30) X(Q8_0, 8) X(Q4_0, 2) X(Q5_0, 6) X(Q4_K, 12) X(Q5_K, 13)      \
    X(Q6_K, 14)

#define TYPE_CONSTANT(name, id) TYPE_##name,
#define ONE_MORE(name, id) +1
typedef enum { TENSOR_TYPES(TYPE_CONSTANT) } TensorType;
enum { TYPE_COUNT = TENSOR_TYPES(ONE_MORE) };

enum { BLOCK = 32, SUPERBLOCK = 256, SUBBLOCKS = SUPERBLOCK / BLOCK };

/* weight = scale * quant */
typedef struct {
    uint16_t scale;
    int8_t quants[BLOCK];
} BlockQ8;

/* weight = scale * (nibble - 8). Byte i holds weight i in its low half and i + 16 in its high. */
typedef struct {
    uint16_t scale;
    uint8_t nibbles[BLOCK / 2];
} BlockQ4;

/* weight = scale * (five bits - 16). The nibbles are as in Q4_0, and bit i of `high` tops i. */
typedef struct {
    uint16_t scale;
    uint8_t high[BLOCK / 8];
    uint8_t nibbles[BLOCK / 2];
} BlockQ5;

/* In Q4_K and Q5_K, weight = scale * subscale * quant - min * submin. Every 32 weights have a
 * subscale and a submin of six bits each, and share 32 bytes of nibbles with their neighbours. */
typedef struct {
    uint16_t scale, min;
    uint8_t packed[12];
} ScalesK;

typedef struct {
    ScalesK scales;
    uint8_t nibbles[SUPERBLOCK / 2];
} BlockQ4K;

typedef struct {
    ScalesK scales;
    uint8_t high[BLOCK]; /* bit j of byte i tops weight 32 j + i */
    uint8_t nibbles[SUPERBLOCK / 2];
} BlockQ5K;

/* weight = scale * subscale * (six bits - 32), with one subscale for every 16 weights. */
typedef struct {
    uint8_t low[SUPERBLOCK / 2];
    uint8_t high[SUPERBLOCK / 4];
    int8_t subscales[SUPERBLOCK / 16];
    uint16_t scale;
} BlockQ6;

/* A row's length must be a multiple of this. */
ANYWHERE int block_length(TensorType type) {
    switch (type) {
    case TYPE_F32:
    case TYPE_F16:
    case TYPE_BF16: return 1;
    case TYPE_Q8_0:
    case TYPE_Q4_0:
    case TYPE_Q5_0: return BLOCK;
    case TYPE_Q4_K:
    case TYPE_Q5_K:
    case TYPE_Q6_K: return SUPERBLOCK;
    }
    __builtin_unreachable();
}

ANYWHERE int is_quantized(TensorType type) { return block_length(type) > 1; }

ANYWHERE size_t row_bytes(TensorType type, size_t cols) {
    switch (type) {
    case TYPE_F32: return cols * 4;
    case TYPE_F16:
    case TYPE_BF16: return cols * 2;
    case TYPE_Q8_0: return cols / BLOCK * sizeof(BlockQ8);
    case TYPE_Q4_0: return cols / BLOCK * sizeof(BlockQ4);
    case TYPE_Q5_0: return cols / BLOCK * sizeof(BlockQ5);
    case TYPE_Q4_K: return cols / SUPERBLOCK * sizeof(BlockQ4K);
    case TYPE_Q5_K: return cols / SUPERBLOCK * sizeof(BlockQ5K);
    case TYPE_Q6_K: return cols / SUPERBLOCK * sizeof(BlockQ6);
    }
    __builtin_unreachable();
}

ANYWHERE float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

ANYWHERE float from_bf16(uint16_t bits) { return float_from_bits((uint32_t)bits << 16); }

ANYWHERE float from_f16(uint16_t bits) {
    uint32_t magnitude = bits & 0x7fffu;
    float value = magnitude >= 0x7c00u ? float_from_bits(0x7f800000u | magnitude << 13)
                  : magnitude >= 0x400u ? float_from_bits((magnitude << 13) + (112u << 23))
                                        : (float)magnitude / 16777216.0f;
    return bits & 0x8000u ? -value : value;
}

/* The six bits of weight i. Each half of a block spreads four runs of 32 over shared bytes. */
ANYWHERE int q6_bits(const BlockQ6 *block, int i) {
    int half = i / 128, run = i % 128 / 32, at = i % 32;
    int low = block->low[half * 64 + run % 2 * 32 + at] >> (run / 2 * 4) & 15;
    int high = block->high[half * 32 + at] >> (run * 2) & 3;
    return low | high << 4;
}

/* The subscale of run j, or with `of_min` its submin. */
ANYWHERE int k_subscale(const ScalesK *scales, int j, int of_min) {
    const uint8_t *packed = scales->packed;
    if (j < 4) return packed[j + 4 * of_min] & 63;
    return (packed[j + 4] >> 4 * of_min & 15) | packed[j - 4 + 4 * of_min] >> 6 << 4;
}

ANYWHERE float k_weight(const ScalesK *scales, const uint8_t *nibbles, int i, int fifth_bit) {
    int j = i / BLOCK;
    int quant = (nibbles[j / 2 * BLOCK + i % BLOCK] >> j % 2 * 4 & 15) | fifth_bit << 4;
    return from_f16(scales->scale) * (float)(k_subscale(scales, j, 0) * quant) -
           from_f16(scales->min) * (float)k_subscale(scales, j, 1);
}

/* One weight of a row: the plain definition of each format. */
ANYWHERE float weight_at(TensorType type, const void *row, int col) {
    switch (type) {
    case TYPE_F32: return ((const float *)row)[col];
    case TYPE_F16: return from_f16(((const uint16_t *)row)[col]);
    case TYPE_BF16: return from_bf16(((const uint16_t *)row)[col]);
    case TYPE_Q8_0: {
        const BlockQ8 *block = (const BlockQ8 *)row + col / BLOCK;
        return from_f16(block->scale) * block->quants[col % BLOCK];
    }
    case TYPE_Q4_0: {
        const BlockQ4 *block = (const BlockQ4 *)row + col / BLOCK;
        int nibble = block->nibbles[col % 16] >> (col % BLOCK / 16 * 4) & 15;
        return from_f16(block->scale) * (float)(nibble - 8);
    }
    case TYPE_Q5_0: {
        const BlockQ5 *block = (const BlockQ5 *)row + col / BLOCK;
        int nibble = block->nibbles[col % 16] >> (col % BLOCK / 16 * 4) & 15;
        int fifth_bit = block->high[col % BLOCK / 8] >> col % 8 & 1;
        return from_f16(block->scale) * (float)((nibble | fifth_bit << 4) - 16);
    }
    case TYPE_Q4_K: {
        const BlockQ4K *block = (const BlockQ4K *)row + col / SUPERBLOCK;
        return k_weight(&block->scales, block->nibbles, col % SUPERBLOCK, 0);
    }
    case TYPE_Q5_K: {
        const BlockQ5K *block = (const BlockQ5K *)row + col / SUPERBLOCK;
        int i = col % SUPERBLOCK;
        return k_weight(&block->scales, block->nibbles, i, block->high[i % BLOCK] >> i / BLOCK & 1);
    }
    case TYPE_Q6_K: {
        const BlockQ6 *block = (const BlockQ6 *)row + col / SUPERBLOCK;
        int i = col % SUPERBLOCK;
        return from_f16(block->scale) * block->subscales[i / 16] * (float)(q6_bits(block, i) - 32);
    }
    }
    __builtin_unreachable();
}

#endif
