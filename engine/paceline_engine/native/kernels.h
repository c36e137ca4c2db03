/* The kernels, written once. A variant defines LANES, ACCUMULATORS (how many registers a tile may fill),
 * `vec` and a few primitives, and then includes this file. Each part builds on those before it.
 *
 * Two primitives keep integers in a vec's bits. load_pairs widens LANES pairs of int8 to int16.
 * multiply_add_pairs(a, b, c) adds to each int32 of c the dot product of a's one pair with that lane's of b. */
#include "vectors.h"

#include "matmul.h"

#include "attention.h"

#include "blocks.h"

#include "sampling.h"
