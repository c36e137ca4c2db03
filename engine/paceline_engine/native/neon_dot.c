/* The kernels for 64-bit Arm with the dot product extension. */
#define VARIANT neon_dot
#define QUADS INT32_QUADS
#include "neon.c"
