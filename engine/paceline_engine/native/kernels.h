/* The kernels, written once. A variant defines LANES, ACCUMULATORS (how many registers a tile may fill),
 * `vec` and a few primitives, and then includes this file. Each part builds on those before it.
 *
 * load_fp8 widens LANES E4M3 values to 1/256 of each. The other unusual primitives keep integers in a vec's bits.
 * look_up maps each byte through a table. load_pairs widens LANES pairs of int8 to int16, and as_pairs puts
 * adjacent int16 in that same arrangement.
 * multiply_add_pairs(a, b, c) adds to each int32 of c the dot product of a's one pair with that lane's of b.
 * in_register and multiply_add_in_place let a variant steer the compiler's use of registers in a tile. */
#include "vectors.h"

#include "staging.h"
#include "prefetch.h"
#include "matmul.h"

#include "attention.h"
#include "recurrence.h"
#include "experts.h"

#include "blocks.h"

#include "sampling.h"
