/* Chooses among the instruction sets at run time. */
#include "paceline.h"

#if defined(__x86_64__)
#include <cpuid.h>

extern const kernels avx2_kernels, avx512_kernels;

size_t usable_kernels(const kernels *found[MAX_VARIANTS]) {
    unsigned a, b, c, d;
    size_t count = 0;
    bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni")) found[count++] = &avx512_kernels;
    found[count++] = &avx2_kernels;
    return count;
}

#elif defined(__aarch64__)

extern const kernels neon_kernels;

size_t usable_kernels(const kernels *found[MAX_VARIANTS]) {
    found[0] = &neon_kernels;
    return 1;
}

#else

size_t usable_kernels(const kernels *found[MAX_VARIANTS]) {
    (void)found;
    return 0;
}

#endif
