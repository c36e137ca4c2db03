/* The kernels, written once. A variant defines LANES, ACCUMULATORS (how many registers a tile may fill),
 * `vec` and six primitives, and then includes this file. Each part builds on those before it. */
#include "vectors.h"

#include "matmul.h"

#include "attention.h"

#include "blocks.h"

#include "sampling.h"
