/* Chooses among the instruction sets at run time. */
#include "paceline.h"

core this_core;

#if defined(__x86_64__)
#include <cpuid.h>

extern const kernels avx2_kernels, avx512_kernels, avx512_bf16_kernels;

size_t usable_kernels(const kernels *found[MAX_VARIANTS]) {
    unsigned a, b, c, d;
    size_t count = 0;
    bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
    const unsigned family = (a >> 8 & 15) + (a >> 20 & 255);
    this_core = __builtin_cpu_is("intel") ? INTEL : __builtin_cpu_is("amd") && family >= 26 ? ZEN_5 : OTHER_CORE;
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni")) {
        bool bf16 = __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1 << 5);
        /* Intel's cores take at least as long over a pair of bf16 as over two FMAs. */
        if (bf16 && this_core != INTEL) found[count++] = &avx512_bf16_kernels;
        found[count++] = &avx512_kernels;
        if (bf16 && this_core == INTEL) found[count++] = &avx512_bf16_kernels;
    }
    found[count++] = &avx2_kernels;
    return count;
}

#elif defined(__aarch64__)
#if defined(__linux__)
#include <sys/auxv.h>
#endif

extern const kernels neon_kernels, neon_dot_kernels;

static bool has_dot_product(void) {
#if defined(__linux__)
    return getauxval(AT_HWCAP) & 1 << 20; /* HWCAP_ASIMDDP */
#elif defined(__ARM_FEATURE_DOTPROD) /* as on all of Apple's cores */
    return true;
#else
    return false;
#endif
}

size_t usable_kernels(const kernels *found[MAX_VARIANTS]) {
    size_t count = 0;
    if (has_dot_product()) found[count++] = &neon_dot_kernels;
    found[count++] = &neon_kernels;
    return count;
}

#else

size_t usable_kernels(const kernels *found[MAX_VARIANTS]) {
    (void)found;
    return 0;
}

#endif
