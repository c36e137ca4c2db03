/* The kernels for 64-bit Arm. */
#if defined(__aarch64__)
#include "prelude.h"

#include <arm_neon.h>

#ifndef VARIANT
#define VARIANT neon
#define QUADS NO_QUADS
#elif defined(__clang__)
#pragma clang attribute push(__attribute__((target("dotprod"))), apply_to = function)
#elif !defined(__ARM_FEATURE_DOTPROD)
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif

enum { LANES = 4, ACCUMULATORS = 24, SIGNED_QUADS = true, BF16_PAIRS = false };
typedef float32x4_t vec;

INLINE vec splat(float x) { return vdupq_n_f32(x); }
INLINE vec multiply_add(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
INLINE vec load_fp16(const void *p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p))); }
INLINE void store_fp16(void *p, vec x) { vst1_u16(p, vreinterpret_u16_f16(vcvt_f16_f32(x))); }
INLINE vec load_fp8(const void *p) {
    uint32_t four;
    memcpy(&four, p, sizeof four);
    uint16x4_t shifted = vshl_n_u16(vreinterpret_u16_s16(vget_low_s16(vmovl_s8(vcreate_s8(four)))), 7);
    return vcvt_f32_f16(vreinterpret_f16_u16(vbic_u16(shifted, vdup_n_u16(0x4000))));
}
/* 2^(byte - 127). A byte is the float's exponent field, except that 0 gives a subnormal. */
INLINE vec load_e8m0(const void *p) {
    uint32_t four;
    memcpy(&four, p, sizeof four);
    uint32x4_t shifted = vshlq_n_u32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four)))), 23);
    return vreinterpretq_f32_u32(vmaxq_u32(shifted, vdupq_n_u32(1 << 22)));
}
INLINE vec look_up(const uint8_t table[16], vec bytes) {
    return vreinterpretq_f32_u8(vqtbl1q_u8(vld1q_u8(table), vreinterpretq_u8_f32(bytes)));
}
/* A vector of pairs holds their first members in its low half and their second members in its high half. */
INLINE vec as_pairs(vec shorts) {
    uint8x16_t places = vcombine_u8(vcreate_u8(0x0d0c090805040100), vcreate_u8(0x0f0e0b0a07060302));
    return vreinterpretq_f32_u8(vqtbl1q_u8(vreinterpretq_u8_f32(shorts), places));
}
INLINE vec zip_first_bytes(vec a, vec b) { return (vec)vzip1q_u8((uint8x16_t)a, (uint8x16_t)b); }
INLINE vec zip_last_bytes(vec a, vec b) { return (vec)vzip2q_u8((uint8x16_t)a, (uint8x16_t)b); }
INLINE vec multiply_add_in_place(vec a, vec b, vec c) { return multiply_add(a, b, c); }
INLINE vec in_register(vec x) {
    __asm__("" : "+w"(x));
    return x;
}
INLINE vec even_bytes(vec x) { return (vec)vandq_u16((uint16x8_t)x, vdupq_n_u16(0xff)); }
INLINE vec multiply_add_pairs(vec a, vec b, vec c) {
    int16x8_t x = vreinterpretq_s16_f32(a), w = vreinterpretq_s16_f32(b);
    int32x4_t sum = vmlal_laneq_s16(vreinterpretq_s32_f32(c), vget_low_s16(w), x, 0);
    return vreinterpretq_f32_s32(vmlal_high_laneq_s16(sum, w, x, 1));
}
INLINE vec multiply_add_quads(vec a, vec b, vec c) {
#if QUADS /* older compilers have the intrinsic only for Armv8.2 */
    __asm__("sdot %0.4s, %2.16b, %1.4b[0]" : "+w"(c) : "w"(a), "w"(b));
#endif
    return c;
}
INLINE vec finish_quads(vec sums) { return sums; }
INLINE vec multiply_add_bf16(vec a, vec b, vec c) { __builtin_trap(); }
INLINE bool any_above(vec a, vec b) { return vmaxvq_u32(vcgtq_f32(a, b)); }

#include "kernels.h"

#if QUADS && defined(__clang__)
#pragma clang attribute pop
#endif
#endif
