/* For any CPU: the compiler's own 128-bit vectors, which become SSE2, NEON or plain code. */
#define LANES 4
#include "vectors.h"

#define KERNELS KERNELS_PORTABLE
#define KERNELS_NAME "portable"
enum { TILE = 3, BYTE_ZERO_POINT = 0, NARROW_SUMS = 1, IN_TURNS = 0 };

typedef int16_t Shorts __attribute__((vector_size(LANES * 4)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(LANES * 4)));

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

INLINE Floats load_f16(const uint16_t *p) {
    return (Floats){from_f16(p[0]), from_f16(p[1]), from_f16(p[2]), from_f16(p[3])};
}

INLINE float sum_lanes(Floats x) { return (x[0] + x[2]) + (x[1] + x[3]); }
INLINE int32_t max_lanes(Ints x) { return MAX(MAX(x[0], x[1]), MAX(x[2], x[3])); }
INLINE Words load_shorts(const uint16_t *p) { return (Words){p[0], p[1], p[2], p[3]}; }
INLINE Ints load_bytes(const int8_t *p) { return (Ints){p[0], p[1], p[2], p[3]}; }

INLINE void store_bytes(int8_t *out, Ints x) {
    for (int i = 0; i < LANES; i++) out[i] = (int8_t)x[i];
}

INLINE Shorts even_bytes(Ints x) { return (Shorts)((UnsignedShorts)x << 8) >> 8; }
INLINE Shorts odd_bytes(Ints x) { return (Shorts)x >> 8; }

/* Sums stay in 16 bits, which hold a whole block of nibbles or one pair of bytes. */
INLINE Ints dot_nibbles(Ints sums, Ints weights, Ints x) {
    return (Ints)((Shorts)sums + even_bytes(weights) * even_bytes(x) +
                  odd_bytes(weights) * odd_bytes(x));
}

INLINE Ints finish_nibbles(Ints sums) { return ((Ints)((Words)sums << 16) >> 16) + (sums >> 16); }

INLINE Ints dot_bytes(Ints sums, Ints weights, Ints x) {
    return sums + finish_nibbles(dot_nibbles((Ints){0}, weights, x));
}

#include "kernels_generic.h"
