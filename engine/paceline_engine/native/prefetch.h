/* Keeps memory busy while a tile works. */

/* SPARSE leaves out three prefetches in four. Where many tiles share a chunk, those would only repeat the others. */
typedef enum { SEQUENTIAL, INTERLEAVED, SPARSE, PREFETCH_MODES } prefetch_mode;
enum { SPARSE_STRIDE = 4 };

/* Each prefetch moves `at` on by `pace` bytes, so that several tiles can share a chunk's. */
typedef struct {
    uintptr_t at;
    size_t pace;
    prefetch_mode mode;
} lookahead;

/* Reorders each 16 KiB, in pieces of 128 bytes, into a stream for each of its 4 KiB pages. */
INLINE uintptr_t interleave(uintptr_t at) { return (at & ~(uintptr_t)0x3f80) | (at << 5 & 0x3000) | (at >> 2 & 0xf80); }

INLINE void prefetch(lookahead *ahead, const size_t count, prefetch_mode mode) {
    if (mode == SPARSE) {
        UNROLLED for (size_t i = 0; i < count; i += SPARSE_STRIDE) {
            __builtin_prefetch((const char *)ahead->at);
            ahead->at += smaller(count - i, SPARSE_STRIDE) * ahead->pace;
        }
        return;
    }
    UNROLLED for (size_t i = 0; i < count; i += 2) {
        const char *front = (const char *)(mode == INTERLEAVED ? interleave(ahead->at) : ahead->at);
        __builtin_prefetch(front);
        if (count > 1) __builtin_prefetch(front + 64);
        ahead->at += smaller(count, 2) * ahead->pace;
    }
}

/* For a chunk of `bytes`, which tiles of `rows` rows in all go over while they make so many `prefetches`. The result's
 * `at` is the lead. The first of several passes needs all of a chunk at once, so then the lead is at least a chunk.
 * Zen 4 does best if a single pass that waits on memory leaves most to the hardware, and Zen 5 with a long lead.
 * Ice Lake reads four pages side by side a fifth faster than one after the other, and so does Zen 3 in short passes
 * over 16-bit weights. */
INLINE lookahead plan_prefetch(size_t bytes, size_t prefetches, size_t rows, bool one_pass) {
    bool wide = bytes >= CHUNK * PANEL * 2;
    bool interleaved = this_core == INTEL ? rows <= 2 * TILE_ROWS : this_core != ZEN_5 && LANES == 8 && wide && !one_pass && rows <= 3;
    size_t lead = bytes;
    if (interleaved)
        lead = one_pass ? 12288 : bytes + (this_core == INTEL ? 8192 : 0);
    else if (this_core == ZEN_5)
        lead = bytes > 12288 ? bytes : 12288;
    else if (one_pass && LANES == 16)
        lead = rows <= 3 ? 256 : 3072;
    else if (one_pass)
        lead = wide ? 1024 : 3072;
    const size_t pace = ceil_div(bytes, prefetches);
    const bool sparse = pace * SPARSE_STRIDE <= 64;
    return (lookahead){lead, pace, interleaved ? INTERLEAVED : sparse ? SPARSE : SEQUENTIAL};
}
