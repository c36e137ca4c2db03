/* The kernels, written once. A variant defines its name, LANES, ACCUMULATORS (how many registers a tile may fill),
 * `vec` and a few primitives, and then includes this file. Each part builds on those before it.
 *
 * load_fp8 widens LANES E4M3 values to 1/256 of each. The other unusual primitives keep integers in a vec's bits.
 * look_up maps each byte through a table. zip_first_bytes and zip_last_bytes interleave the first or last 8 of each
 * 16 bytes of two vectors. even_bytes clears the odd ones.
 * as_pairs arranges adjacent int16 for multiply_add_pairs(a, b, c), which adds to each
 * int32 of c the dot product of a's one pair with that lane's of b.
 * multiply_add_quads does so for a's four int8 and b's four bytes, in the way that QUADS and SIGNED_QUADS say, and
 * finish_quads makes its sums int32. With BF16_PAIRS, multiply_add_bf16 is two FMAs, the words' high halves first.
 * in_register and multiply_add_in_place let a variant steer the compiler's use of registers in a tile. */
#include "vectors.h"

#include "rounding.h"
#include "staging.h"
#include "prefetch.h"
#include "unpacking.h"
#include "tiles.h"
#include "matmul.h"

#include "layout.h"
#include "kv_pages.h"
#include "attention.h"
#include "recurrence.h"
#include "experts.h"

#include "blocks.h"

#include "sampling.h"

#define EXPORT(name) const kernels name##_kernels = {#name, linear, attend, recur, run_blocks, add_normalised, top_tokens}
#define EXPORT_EXPANDED(name) EXPORT(name)
EXPORT_EXPANDED(VARIANT);
