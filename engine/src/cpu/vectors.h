/* Vectors of LANES 32-bit lanes, and what the compiler can do with them on any CPU. */
#include "kernels.h"

typedef float Floats __attribute__((vector_size(LANES * 4)));
typedef int32_t Ints __attribute__((vector_size(LANES * 4)));
typedef uint32_t Words __attribute__((vector_size(LANES * 4)));
typedef uint8_t Bytes __attribute__((vector_size(LANES * 4)));

INLINE Ints load_ints(const void *from) {
    Ints x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE Floats load_floats(const float *from) { return (Floats)load_ints(from); }
INLINE void store_floats(float *to, Floats x) { memcpy(to, &x, sizeof x); }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats splat(float x) { return x - (Floats){0}; }

/* Four bytes, in every lane. */
INLINE Ints splat_group(const int8_t *from) {
    int32_t group;
    memcpy(&group, from, sizeof group);
    return group + (Ints){0};
}

INLINE Floats choose(Ints mask, Floats yes, Floats no) {
    return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

/* Adding this leaves the nearest integer in a float's low bits, with no undefined conversion. */
#define ROUNDER 0x1.8p23f
INLINE Ints rounded_bits(Floats shifted) { return (Ints)((Words)shifted - (Words)splat(ROUNDER)); }
