/* The kernels for AVX2 with FMA and F16C. */
#if defined(__x86_64__)
#include "prelude.h"

#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define VARIANT avx2

enum { LANES = 8, ACCUMULATORS = 12, QUADS = INT16_QUADS, SIGNED_QUADS = false, BF16_PAIRS = false };
typedef __m256 vec;

INLINE vec splat(float x) { return _mm256_set1_ps(x); }
INLINE vec multiply_add(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec load_fp16(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE void store_fp16(void *p, vec x) { _mm_storeu_si128(p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE vec load_fp8(const void *p) {
    __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(p)), 7);
    return _mm256_cvtph_ps(_mm_andnot_si128(_mm_set1_epi16(0x4000), shifted));
}
/* 2^(byte - 127). A byte is the float's exponent field, except that 0 gives a subnormal. */
INLINE vec load_e8m0(const void *p) {
    __m256i shifted = _mm256_slli_epi32(_mm256_cvtepu8_epi32(_mm_loadl_epi64(p)), 23);
    return (vec)_mm256_max_epi32(shifted, _mm256_set1_epi32(1 << 22));
}
INLINE vec look_up(const uint8_t table[16], vec bytes) {
    return (vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)bytes);
}
INLINE vec as_pairs(vec shorts) { return shorts; }
INLINE vec zip_first_bytes(vec a, vec b) { return (vec)_mm256_unpacklo_epi8((__m256i)a, (__m256i)b); }
INLINE vec zip_last_bytes(vec a, vec b) { return (vec)_mm256_unpackhi_epi8((__m256i)a, (__m256i)b); }
/* A tile fills all 16 registers. Given intrinsics, GCC reorders its work and copies its sums, and it spills. */
INLINE vec multiply_add_in_place(vec a, vec b, vec c) {
#if defined(__clang__) /* which would take "xm" to mean memory */
    return multiply_add(a, b, c);
#else
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "xm"(b));
    return c;
#endif
}
INLINE vec in_register(vec x) {
    __asm__("" : "+x"(x));
    return x;
}
INLINE vec even_bytes(vec x) {
    static const __m256i mask = {0x00ff00ff00ff00ff, 0x00ff00ff00ff00ff, 0x00ff00ff00ff00ff, 0x00ff00ff00ff00ff};
    __asm__ volatile("vpand %1, %0, %0" : "+x"(x) : "m"(mask));
    return x;
}
INLINE vec multiply_add_pairs(vec a, vec b, vec c) {
    vec products;
    __asm__ volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(c), "=&x"(products) : "x"(a), "x"(b));
    return c;
}
INLINE vec multiply_add_quads(vec a, vec b, vec c) {
    vec products;
    __asm__ volatile("vpmaddubsw %2, %3, %1; vpaddw %1, %0, %0" : "+x"(c), "=&x"(products) : "x"(a), "x"(b));
    return c;
}
INLINE vec finish_quads(vec sums) { return (vec)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }
INLINE vec multiply_add_bf16(vec a, vec b, vec c) { __builtin_trap(); }
INLINE bool any_above(vec a, vec b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ)); }

#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
