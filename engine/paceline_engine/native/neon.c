/* The kernels for 64-bit Arm. */
#if defined(__aarch64__)
#include "prelude.h"

#include <arm_neon.h>

enum { LANES = 4, ACCUMULATORS = 24 };
typedef float32x4_t vec;

INLINE vec splat(float x) { return vdupq_n_f32(x); }
INLINE vec multiply_add(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
INLINE vec load_fp16(const void *p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p))); }
INLINE void store_fp16(void *p, vec x) { vst1_u16(p, vreinterpret_u16_f16(vcvt_f16_f32(x))); }
INLINE vec load_int8(const void *p) {
    int32_t four;
    memcpy(&four, p, sizeof four);
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four))))));
}
INLINE bool any_above(vec a, vec b) { return vmaxvq_u32(vcgtq_f32(a, b)); }

#include "kernels.h"

const kernels neon_kernels = {"neon", linear, attend, run_blocks, top_tokens};

#endif
