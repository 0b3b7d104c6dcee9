/* AVX2 with FMA and F16C. Byte products come in pairs, as 16-bit sums. */
#include <immintrin.h>

#define LANES 8
#include "vectors.h"

#define KERNELS KERNELS_AVX2
#define KERNELS_NAME "avx2"
enum { TILE = 3, BYTE_ZERO_POINT = 0, NARROW_SUMS = 1, IN_TURNS = 1 };

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats load_f16(const uint16_t *p) { return _mm256_cvtph_ps(_mm_loadu_si128((void *)p)); }

INLINE float sum_lanes(Floats x) {
    __m128 sums = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    sums += _mm_movehl_ps(sums, sums);
    return sums[0] + sums[1];
}

INLINE __m128i low_half(Ints x) { return _mm256_castsi256_si128((__m256i)x); }
INLINE __m128i high_half(Ints x) { return _mm256_extracti128_si256((__m256i)x, 1); }

INLINE int32_t max_lanes(Ints x) {
    __m128i top = _mm_max_epi32(low_half(x), high_half(x));
    top = _mm_max_epi32(top, _mm_unpackhi_epi64(top, top));
    return MAX(_mm_cvtsi128_si32(top), _mm_extract_epi32(top, 1));
}

INLINE Words load_shorts(const uint16_t *p) {
    return (Words)_mm256_cvtepu16_epi32(_mm_loadu_si128((void *)p));
}

INLINE Ints load_bytes(const int8_t *p) {
    return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((void *)p));
}

INLINE void store_bytes(int8_t *out, Ints x) {
    __m128i shorts = _mm_packs_epi32(low_half(x), high_half(x));
    _mm_storel_epi64((void *)out, _mm_packs_epi16(shorts, shorts));
}

/* Makes a sum happen here. GCC would put off a block's additions to its end, and spill every
 * product until then, which halves the speed. */
INLINE Ints settled(Ints sums) {
    __asm__ volatile("" : "+x"(sums));
    return sums;
}

/* A whole block fits in 16 bits: 16 * 15 * 127 < 32768. */
INLINE Ints dot_nibbles(Ints sums, Ints weights, Ints x) {
    __m256i pairs = _mm256_maddubs_epi16((__m256i)weights, (__m256i)x);
    return settled((Ints)_mm256_add_epi16((__m256i)sums, pairs));
}

INLINE Ints finish_nibbles(Ints sums) {
    return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}

/* Unsigned weights would saturate a pair, so their signs move to the activations instead. */
INLINE Ints dot_bytes(Ints sums, Ints weights, Ints x) {
    __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)weights),
                                         _mm256_sign_epi8((__m256i)x, (__m256i)weights));
    return settled(sums + finish_nibbles((Ints)pairs));
}

#define WINOGRAD
#include "winograd.h"

#include "kernels_generic.h"
