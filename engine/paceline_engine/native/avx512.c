/* The kernels for AVX-512 with VNNI. */
#if defined(__x86_64__)
#include "prelude.h"

#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512vnni,avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512vnni,avx2,fma,f16c")
#endif

#ifndef VARIANT
#define VARIANT avx512
#define BF16_PAIRS false
#endif

enum { LANES = 16, ACCUMULATORS = 24, QUADS = INT32_QUADS, SIGNED_QUADS = false };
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
INLINE vec zip_first_bytes(vec a, vec b) { return (vec)_mm512_unpacklo_epi8((__m512i)a, (__m512i)b); }
INLINE vec zip_last_bytes(vec a, vec b) { return (vec)_mm512_unpackhi_epi8((__m512i)a, (__m512i)b); }
/* Given intrinsics, GCC copies a tile's sums out and back, and the tile spills. */
INLINE vec multiply_add_in_place(vec a, vec b, vec c) {
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
}
INLINE vec in_register(vec x) {
    __asm__("" : "+v"(x));
    return x;
}
INLINE vec even_bytes(vec x) { return (vec)_mm512_and_si512((__m512i)x, _mm512_set1_epi16(0xff)); }
INLINE vec multiply_add_pairs(vec a, vec b, vec c) {
    __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
}
INLINE vec multiply_add_quads(vec a, vec b, vec c) {
    __asm__ volatile("vpdpbusd %1, %2, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
}
INLINE vec finish_quads(vec sums) { return sums; }
INLINE vec multiply_add_bf16(vec a, vec b, vec c) {
    __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
}
INLINE bool any_above(vec a, vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }

#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
