/* Reading a panel. A thread takes a quad of four rows, and every load of weights is 128 bits.
 *
 * Quantized panels are the CPU's. A float panel is [piece][row % 4][quad] of 16-byte pieces of its
 * rows, which zeros pad to a whole step. */
#ifndef GPUREADY_WEIGHTS_CUH
#define GPUREADY_WEIGHTS_CUH

#include "device.cuh"

constexpr int QUAD = 4, QUADS = PANEL / QUAD, PIECE_BYTES = sizeof(uint4);

#define EACH_ROW UNROLLED for (int r = 0; r < QUAD; r++)

/* One step of a quad, unpacked. Its odd number of pieces spreads quads over the shared banks. */
struct alignas(16) Weights {
    unsigned words[WORDS][QUAD]; /* a float each, or four signed bytes */
    float scales[2][QUAD];       /* of each half; the second counts only for HALVES */
    float mins[QUAD];            /* weight = scale * byte - min */
};

enum Form { FLOATS, BYTES, HALVES };

__host__ __device__ constexpr Form form_of(TensorType type) {
    switch (type) {
    case TYPE_F32:
    case TYPE_F16:
    case TYPE_BF16: return FLOATS;
    case TYPE_Q8_0:
    case TYPE_Q4_0:
    case TYPE_Q5_0:
    case TYPE_Q4_K:
    case TYPE_Q5_K: return BYTES;
    case TYPE_Q6_K: break;
    }
    return HALVES;
}

ANYWHERE int step_count(Form form, int cols) {
    return form == FLOATS ? CEIL_DIV(cols, WORDS) : cols / BLOCK;
}

ANYWHERE size_t piece_offset(size_t piece, int row) {
    return (piece * PANEL + row % QUAD * QUADS + row / QUAD) * PIECE_BYTES;
}

/* Four values in one load, through the read-only cache. For uint4 that is 128 bits. */
template <typename Vector, typename T> __device__ void load4(T *to, const void *from) {
    spread(to, __ldg((const Vector *)from));
}

template <TensorType type>
__device__ void load_floats(Weights &w, const char *panel, int step, int row) {
    EACH_ROW {
        unsigned raw[WORDS];
        if constexpr (type == TYPE_F32) {
            load4<uint4>(raw, panel + piece_offset(2 * step, row + r));
            load4<uint4>(raw + 4, panel + piece_offset(2 * step + 1, row + r));
            UNROLLED for (int c = 0; c < WORDS; c++) w.words[c][r] = raw[c];
        } else {
            load4<uint4>(raw, panel + piece_offset(step, row + r));
            UNROLLED for (int c = 0; c < WORDS; c++) {
                uint16_t bits = (uint16_t)(raw[c / 2] >> c % 2 * 16);
                w.words[c][r] =
                    type == TYPE_F16 ? __float_as_int(half_to_float(bits)) : (unsigned)bits << 16;
            }
        }
    }
}

static __device__ void load_scales(float *to, const uint16_t *from) {
    uint16_t bits[QUAD];
    load4<ushort4>(bits, from);
    EACH_ROW to[r] = half_to_float(bits[r]);
}

static __device__ void load_scales(float *to, const uint16_t *from, const int8_t *subscales) {
    int8_t factors[QUAD];
    load4<char4>(factors, subscales);
    load_scales(to, from);
    EACH_ROW to[r] *= factors[r];
}

static __device__ void load_nibbles(Weights &w, const Nibbles &nibbles, int row) {
    UNROLLED for (int g = 0; g < 4; g++) {
        unsigned raw[QUAD];
        load4<uint4>(raw, nibbles[g][row]);
        EACH_ROW w.words[g][r] = raw[r] & 0x0f0f0f0f;
        EACH_ROW w.words[g + 4][r] = raw[r] >> 4 & 0x0f0f0f0f;
    }
}

static __device__ void add_fifth_bits(Weights &w, const FifthBits &high, int row) {
    unsigned raw[QUAD];
    load4<uint4>(raw, high[row]);
    UNROLLED for (int g = 0; g < WORDS; g++) {
        EACH_ROW w.words[g][r] |= (raw[r] >> g & 0x01010101) << 4;
    }
}

static __device__ void load_q4(Weights &w, const PanelQ4 &block, int row, float zero_point) {
    load_nibbles(w, block.nibbles, row);
    load_scales(w.scales[0], block.scales + row);
    EACH_ROW w.mins[r] = zero_point * w.scales[0][r];
}

static __device__ void load_k(Weights &w, const PanelQ4K &superblock, int j, int row) {
    load_nibbles(w, superblock.blocks[j].nibbles, row);
    load_scales(w.scales[0], superblock.scales + row, superblock.blocks[j].subscales + row);
    load_scales(w.mins, superblock.mins + row, superblock.blocks[j].submins + row);
}

static __device__ void load_q6(Weights &w, const PanelQ6 &block, int row) {
    load_nibbles(w, block.low, row);
    UNROLLED for (int half = 0; half < 2; half++) {
        unsigned raw[QUAD];
        load4<uint4>(raw, block.high[half][row]);
        load_scales(w.scales[half], block.scales + row, block.subscales[half] + row);
        UNROLLED for (int g = 0; g < 4; g++) EACH_ROW {
            unsigned bits = w.words[half * 4 + g][r] | (raw[r] >> 2 * g & 0x03030303) << 4;
            w.words[half * 4 + g][r] = (bits + 0x60606060) ^ 0x80808080; /* each byte - 32 */
        }
    }
}

/* `row` is the first of a quad. */
template <TensorType type> __device__ Weights load_weights(const char *panel, int step, int row) {
    Weights w = {};
    if constexpr (form_of(type) == FLOATS) {
        load_floats<type>(w, panel, step, row);
    } else if constexpr (type == TYPE_Q8_0) {
        const PanelQ8 &block = ((const PanelQ8 *)panel)[step];
        UNROLLED for (int g = 0; g < WORDS; g++) load4<uint4>(w.words[g], block.quants[g][row]);
        load_scales(w.scales[0], block.scales + row);
    } else if constexpr (type == TYPE_Q4_0) {
        load_q4(w, ((const PanelQ4 *)panel)[step], row, 8);
    } else if constexpr (type == TYPE_Q5_0) {
        const PanelQ5 &block = ((const PanelQ5 *)panel)[step];
        load_q4(w, block.low, row, 16);
        add_fifth_bits(w, block.high, row);
    } else if constexpr (type == TYPE_Q4_K) {
        load_k(w, ((const PanelQ4K *)panel)[step / SUBBLOCKS], step % SUBBLOCKS, row);
    } else if constexpr (type == TYPE_Q5_K) {
        const PanelQ5K &superblock = ((const PanelQ5K *)panel)[step / SUBBLOCKS];
        load_k(w, superblock.low, step % SUBBLOCKS, row);
        add_fifth_bits(w, superblock.high[step % SUBBLOCKS], row);
    } else {
        static_assert(type == TYPE_Q6_K, "a tensor type has no case here");
        load_q6(w, ((const PanelQ6 *)panel)[step], row);
    }
    return w;
}

static __device__ void unpack(Weights *to, TensorType type, const char *panel, int step, int row) {
#define UNPACK(name, id)                                                                          \
    case TYPE_##name: *to = load_weights<TYPE_##name>(panel, step, row); break;
    switch (type) { TENSOR_TYPES(UNPACK) }
}

/* Adds one step to the sums of a quad. */
template <Form form> __device__ void accumulate(float *sums, const Weights &w, const Inputs &x) {
    EACH_ROW {
        if constexpr (form == FLOATS) {
            UNROLLED for (int c = 0; c < WORDS; c++) sums[r] =
                fmaf(__int_as_float(w.words[c][r]), __int_as_float(x.words[c]), sums[r]);
        } else {
            constexpr int SPAN = form == HALVES ? WORDS / 2 : WORDS;
            UNROLLED for (int first = 0; first < WORDS; first += SPAN) {
                int dot = 0;
                UNROLLED for (int g = first; g < first + SPAN; g++) dot =
                    dot_bytes(w.words[g][r], x.words[g], dot);
                sums[r] = fmaf((float)dot * x.scale, w.scales[first / SPAN][r], sums[r]);
            }
            if constexpr (form == BYTES) sums[r] = fmaf(-x.sum, w.mins[r], sums[r]);
        }
    }
}

#endif
