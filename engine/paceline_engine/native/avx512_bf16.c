/* The kernels for AVX-512 with VNNI and BF16. */
#define VARIANT avx512_bf16
#define BF16_PAIRS true
#include "avx512.c"
