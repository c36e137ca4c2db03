/* The kernels for AVX-512 with VNNI. */
#if defined(__x86_64__)
#include "prelude.h"

#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512vnni,avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512vnni,avx2,fma,f16c")
#endif

enum { LANES = 16, ACCUMULATORS = 24 };
typedef __m512 vec;

INLINE vec splat(float x) { return _mm512_set1_ps(x); }
INLINE vec multiply_add(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec load_fp16(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE void store_fp16(void *p, vec x) { _mm256_storeu_si256(p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE vec load_fp8(const void *p) {
    __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(p)), 7);
    return _mm512_cvtph_ps(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), shifted));
}
/* 2^(byte - 127). A byte is the float's exponent field, except that 0 gives a subnormal. */
INLINE vec load_e8m0(const void *p) {
    __m512i shifted = _mm512_slli_epi32(_mm512_cvtepu8_epi32(_mm_loadu_si128(p)), 23);
    return (vec)_mm512_max_epi32(shifted, _mm512_set1_epi32(1 << 22));
}
INLINE vec look_up(const uint8_t table[16], vec bytes) {
    return (vec)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)bytes);
}
INLINE vec as_pairs(vec shorts) { return shorts; }
INLINE vec load_pairs(const void *p) { return (vec)_mm512_cvtepi8_epi16(_mm256_loadu_si256(p)); }
INLINE vec in_register(vec x) { return x; }
INLINE vec multiply_add_in_place(vec a, vec b, vec c) { return multiply_add(a, b, c); }
INLINE vec multiply_add_pairs(vec a, vec b, vec c) {
    /* Given the intrinsic, GCC copies each accumulator out and back, and the tile spills. */
    __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
}
INLINE bool any_above(vec a, vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }

#include "kernels.h"

const kernels avx512_kernels = {"avx512", linear, attend, recur, run_blocks, add_normalised, top_tokens};

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
