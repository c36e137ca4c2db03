/* What a variant includes before it turns its instruction set on. */
#include "paceline.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Loops over a register tile must vanish, or the tile ends up in memory. */
#define INLINE static inline __attribute__((always_inline))
#if defined(__SANITIZE_ADDRESS__)
#define UNROLLED /* instrumenting the unrolled loops would take minutes */
#elif defined(__clang__)
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif

/* Whether a variant multiplies bytes, and whether a lane's sum is then two int16 or one int32. */
#define NO_QUADS 0
#define INT16_QUADS 1
#define INT32_QUADS 2

/* Makes this thread take subnormal inputs and results as 0. Returns the mode that it had. */
#if defined(__x86_64__)
static inline void restore_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((unsigned)mode); }
static inline uint64_t flush_subnormals(void) {
    uint64_t mode = __builtin_ia32_stmxcsr();
    return restore_float_mode(mode | 0x8040), mode;
}
#elif defined(__aarch64__)
static inline void restore_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
static inline uint64_t flush_subnormals(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return restore_float_mode(mode | 1 << 24), mode;
}
#endif

static inline void grow(size_t *size, size_t needed) {
    if (needed > *size) *size = needed;
}

/* Room for `count` floats on a cache line boundary, or NULL. */
static inline float *allocate_floats(size_t count) {
    void *memory;
    return posix_memalign(&memory, 64, (count ? count : 1) * sizeof(float)) ? NULL : memory;
}
