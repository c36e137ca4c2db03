/* This machine's limits, as functions that machine.py times on each of its threads. */
#include <stddef.h>
#include <stdint.h>

#if defined(__AVX512BF16__)
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
enum { VECTOR_BYTES = 64 };
#elif defined(__AVX__)
enum { VECTOR_BYTES = 32 };
#else
enum { VECTOR_BYTES = 16 };
#endif
typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t words __attribute__((vector_size(VECTOR_BYTES)));

/* Reads every byte, as `streams` interleaved runs, prefetching `ahead` bytes in front of each if not 0. */
uint64_t read_memory(const char *data, size_t bytes, size_t streams, size_t ahead) {
    words sum = {0};
    size_t run = bytes / streams;
    for (size_t at = 0; at < run; at += 128)
        for (const char *p = data + at; p < data + bytes; p += run) {
            if (ahead) __builtin_prefetch(p + ahead), __builtin_prefetch(p + ahead + 64);
            for (size_t i = 0; i < 128; i += VECTOR_BYTES) sum ^= *(const words *)(p + i);
        }
    uint64_t total = 0;
    for (size_t i = 0; i < VECTOR_BYTES / 8; i++) total ^= sum[i];
    return total;
}

/* Runs independent multiply-adds in registers, and returns the number of operations. */
double multiply_add(size_t rounds, float factor, float *sink) {
    enum { CHAINS = VECTOR_BYTES == 32 ? 12 : 24 };
    floats sums[CHAINS];
    for (int i = 0; i < CHAINS; i++) sums[i] = (floats){0} + (float)i;
    for (size_t round = 0; round < rounds; round++)
#pragma GCC unroll 24
        for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * factor + 1.0f;
    for (int i = 0; i < CHAINS; i++)
        for (int lane = 0; lane < VECTOR_BYTES / 4; lane++) *sink += sums[i][lane];
    return 2.0 * (double)rounds * CHAINS * (VECTOR_BYTES / 4);
}

/* The same with pairs of bf16. It returns 0 on a processor without that instruction. */
double multiply_add_bf16(size_t rounds, float factor, float *sink) {
#if defined(__AVX512BF16__)
    enum { CHAINS = 24 };
    const __m512bh pairs = (__m512bh)_mm512_set1_ps(factor);
    __m512 sums[CHAINS];
    for (int i = 0; i < CHAINS; i++) sums[i] = _mm512_set1_ps((float)i);
    for (size_t round = 0; round < rounds; round++)
#pragma GCC unroll 24
        for (int i = 0; i < CHAINS; i++) sums[i] = _mm512_dpbf16_ps(sums[i], pairs, pairs);
    for (int i = 0; i < CHAINS; i++) *sink += _mm512_reduce_add_ps(sums[i]);
    return 2.0 * (double)rounds * CHAINS * 32;
#else
    return 0;
#endif
}
