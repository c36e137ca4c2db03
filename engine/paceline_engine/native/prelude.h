/* What a variant includes before it turns its instruction set on. */
#include "paceline.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Loops over a register tile must vanish, or the tile ends up in memory. */
#define INLINE static inline __attribute__((always_inline))
#if defined(__clang__)
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif

static inline void grow(size_t *size, size_t needed) {
    if (needed > *size) *size = needed;
}

/* Room for `count` floats on a cache line boundary, or NULL. */
static inline float *allocate_floats(size_t count) {
    void *memory;
    return posix_memalign(&memory, 64, (count ? count : 1) * sizeof(float)) ? NULL : memory;
}
