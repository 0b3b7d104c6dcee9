/* AVX-512 with VNNI, whose one instruction multiplies four unsigned by four signed bytes a lane. */
#include <immintrin.h>

#define LANES 16
#include "vectors.h"

#define KERNELS KERNELS_AVX512
#define KERNELS_NAME "avx512"
enum { TILE = 6, BYTE_ZERO_POINT = 128, NARROW_SUMS = 0, IN_TURNS = 0 };

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats load_f16(const uint16_t *p) { return _mm512_cvtph_ps(_mm256_loadu_si256((void *)p)); }
INLINE float sum_lanes(Floats x) { return _mm512_reduce_add_ps(x); }
INLINE int32_t max_lanes(Ints x) { return _mm512_reduce_max_epi32((__m512i)x); }

INLINE Words load_shorts(const uint16_t *p) {
    return (Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((void *)p));
}

INLINE Ints load_bytes(const int8_t *p) {
    return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((void *)p));
}

INLINE void store_bytes(int8_t *out, Ints x) {
    _mm_storeu_si128((void *)out, _mm512_cvtepi32_epi8((__m512i)x));
}

INLINE Ints dot_nibbles(Ints sums, Ints weights, Ints x) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)x);
}

INLINE Ints finish_nibbles(Ints sums) { return sums; }

INLINE Ints dot_bytes(Ints sums, Ints weights, Ints x) {
    return dot_nibbles(sums, (Ints)((Bytes)weights ^ 0x80), x);
}

#include "kernels_generic.h"
