/* The one place that knows the integer formats and BF12. It brings a chunk of a panel into a form that tiles read,
 * in the L1 cache, once for all of a task's rows. */

/* A weight is (code - middle_code - zero) * scale + offset. The arrays are by run, and then by column. */
typedef struct {
    const uint8_t *codes[MAX_RUNS]; /* [inputs of a run / 4][PANEL][4], in the matrix itself or in `bytes` */
    _Alignas(64) float scales[MAX_RUNS][PANEL];
    float offsets[MAX_RUNS][PANEL];
    int32_t zeros[MAX_RUNS][PANEL];
    uint8_t bytes[CHUNK * PANEL * 2];
} unpacked;

/* Narrow inputs meet a zero as an offset, which takes one instruction fewer. */
INLINE bool has_zeros(const matrix *w) { return w->zeros && !w->narrow_inputs; }
INLINE bool has_offsets(const matrix *w) { return w->format == Q4_K || w->format == Q5_K || (w->zeros && w->narrow_inputs); }

/* Whether tiles read a copy of the codes, unless `reads_nibbles`. */
INLINE bool is_expanded(format f) { return f == BF12 || (is_integer(f) && f != INT8 && f != Q8_0); }

/* Whether tiles mask Q4_K's stored nibbles themselves, which AMD's cores do on ports that the products leave idle.
 * With many rows, unpacking once is as cheap. */
INLINE bool reads_nibbles(const matrix *w, size_t rows) {
    return LANES == 16 && this_core != INTEL && w->format == Q4_K && w->narrow_inputs && rows <= 24;
}

/* How many cache lines unpacking a chunk prefetches. */
INLINE size_t unpacking_prefetches(const matrix *w, size_t rows) {
    if (reads_nibbles(w, rows)) return 0;
    if (!is_expanded(w->format)) return CHUNK / run_inputs(w) * 2;
    return w->format == BF12 ? 96 : 64;
}

#define EACH_VECTOR(at) UNROLLED for (size_t at = 0; at < WORDS; at += sizeof(vec))

INLINE uvec nibbles(const uint8_t *p, int shift) { return (uvec)load(p) >> shift & 0x0f0f0f0fu; }

typedef uint16_t halves __attribute__((vector_size(sizeof(vec) / 2)));

/* Splits `count` lines of 4-bit codes. Those in the high nibbles are `apart` lines behind the others. */
INLINE void split_nibbles(const uint8_t *from, const size_t count, const size_t apart, const uint8_t *table, uint8_t *to,
                          lookahead *ahead) {
    for (size_t line = 0; line < count; line++, from += WORDS, to += WORDS) {
        prefetch(ahead, 4, ahead->mode);
        EACH_VECTOR(at) {
            vec low = (vec)nibbles(from + at, 0), high = (vec)nibbles(from + at, 4);
            store(to + at, table ? look_up(table, low) : low);
            store(to + apart * WORDS + at, table ? look_up(table, high) : high);
        }
    }
}

static void unpack_scales(const matrix *w, const uint8_t *group, size_t run, unpacked *u) {
    const int32_t middle = w->format == INT4 ? middle_code(INT4) : 0;
    UNROLLED for (size_t c = 0; c < PANEL; c += LANES) {
        vec scales = w->format == MXFP4 ? load_e8m0(group + c) : load(group + c * 4);
        if (w->format == MXFP4) scales *= splat(0.5f); /* the codes are read as twice their values */
        if (w->zeros) {
            ivec zeros = ((ivec)((uvec)scales << 24) >> 24) - middle;
            scales = (vec)((uvec)scales & ~0xffu);
            store(u->zeros[run] + c, (vec)zeros);
            store(u->offsets[run] + c, to_float(-zeros) * scales);
        }
        store(u->scales[run] + c, scales);
    }
}

/* INT8, INT4, FP4 and MXFP4. */
static void unpack_groups(const matrix *w, const uint8_t *from, size_t inputs, unpacked *u, lookahead *shared) {
    static const uint8_t fp4_codes[16] = {0, 4, 6, 8, 9, 10, 11, 12, 13, 14, 15, 16, 18, 20, 24, 24};
    const size_t length = run_inputs(w);
    const uint8_t *group = from;
    lookahead ahead = *shared;
    for (size_t first = 0, run = 0; first < inputs; first += length, run++) {
        const size_t lines = ceil_div(smaller(length, inputs - first), 8);
        if (!(first & (w->group - 1))) group = from, from += scale_bytes(w->format);
        unpack_scales(w, group, run, u);
        uint8_t *to = u->bytes + first * PANEL;
        if (w->format == INT8) {
            prefetch(&ahead, 2, ahead.mode);
            u->codes[run] = from, from += lines * 2 * WORDS;
            continue;
        }
        u->codes[run] = to;
        for (size_t line = 0; line < lines; line++, from += WORDS, to += 2 * WORDS)
            if (w->format == INT4)
                split_nibbles(from, 1, 1, NULL, to, &ahead);
            else
                split_nibbles(from, 1, 1, fp4_codes, to, &ahead);
    }
    *shared = ahead;
}

static const uint8_t iq4_codes[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};

/* Q8_0, Q4_0 and IQ4_NL, whose blocks are 32 codes under one scale. */
INLINE void unpack_small_blocks(const format f, const uint8_t *block, size_t inputs, unpacked *u, lookahead *ahead) {
    const size_t runs = f == Q8_0 ? 2 : 1;
    for (size_t at = 0; at < inputs / 32; at++, block += scale_bytes(f) + 4 * line_bytes(f)) {
        const uint8_t *codes = block + scale_bytes(f);
        UNROLLED for (size_t part = 0; part < runs; part++) {
            UNROLLED for (size_t c = 0; c < PANEL; c += LANES) store(u->scales[at * runs + part] + c, load_fp16(block + 2 * c));
            if (f == Q8_0) u->codes[at * runs + part] = codes + part * 4 * WORDS, prefetch(ahead, 2, ahead->mode);
        }
        if (f != Q8_0) split_nibbles(codes, 4, 4, f == IQ4_NL ? iq4_codes : NULL, u->bytes + at * 32 * PANEL, ahead);
    }
}

/* Q4_K and Q5_K: fp16 d and dmin, 12 bytes of 6-bit scales and minimums, Q5_K's fifth bits, and the nibbles. */
INLINE void unpack_with_minimums(const format f, const uint8_t *block, size_t half, bool in_place, unpacked *u, lookahead *ahead) {
    const uint8_t *packed = block + WORDS, *fifth = block + 4 * WORDS;
    const uint8_t *from = fifth + (f == Q5_K ? 8 : 0) * WORDS + half * 16 * WORDS;
    for (size_t c = 0; c < PANEL; c += LANES) {
        const vec d = load_fp16(block + 2 * c), dmin = -load_fp16(block + 2 * (PANEL + c));
        uvec scales = (uvec)load(packed + 4 * c), minimums = (uvec)load(packed + WORDS + 4 * c);
        if (half) {
            scales = (scales >> 2 & 0x30303030u) | nibbles(packed + 2 * WORDS + 4 * c, 0);
            minimums = (minimums >> 2 & 0x30303030u) | nibbles(packed + 2 * WORDS + 4 * c, 4);
        }
        UNROLLED for (int run = 0; run < 4; run++) {
            vec scale = d * to_float((ivec)(scales >> 8 * run & 63u)), offset = dmin * to_float((ivec)(minimums >> 8 * run & 63u));
            store(u->scales[run] + c, scale);
            store(u->offsets[run] + c, f == Q5_K ? multiply_add(scale, splat((float)middle_code(f)), offset) : offset);
        }
    }
    for (size_t pair = 0; pair < 2; pair++, from += 8 * WORDS) {
        uint8_t *to = u->bytes + pair * 16 * WORDS;
        if (in_place)
            u->codes[2 * pair] = u->codes[2 * pair + 1] = from;
        else if (f == Q4_K)
            split_nibbles(from, 8, 8, NULL, to, ahead);
        for (size_t line = 0; f == Q5_K && line < 8 * WORDS; line += WORDS) {
            prefetch(ahead, 4, ahead->mode);
            EACH_VECTOR(at) {
                uvec bits = (uvec)load(fifth + line + at) >> (int)(4 * half + 2 * pair);
                store(to + line + at, (vec)(nibbles(from + line + at, 0) | (bits << 4 & 0x10101010u)));
                store(to + 8 * WORDS + line + at, (vec)(nibbles(from + line + at, 4) | (bits << 3 & 0x10101010u)));
            }
        }
    }
}

/* Q6_K: fp16 d, an int8 scale for each 16 inputs, and for each half 64 bytes of nibbles and 32 of high bits. */
INLINE void unpack_six_bits(const uint8_t *block, size_t half, unpacked *u, lookahead *ahead) {
    const uint8_t *packed = block + 2 * PANEL + half * 2 * WORDS;
    const uint8_t *low = block + scale_bytes(Q6_K) + half * 24 * WORDS, *high = low + 16 * WORDS;
    for (size_t c = 0; c < PANEL; c += LANES) {
        const vec d = load_fp16(block + 2 * c);
        UNROLLED for (size_t run = 0; run < 8; run++) {
            uvec four = (uvec)load(packed + run / 4 * WORDS + 4 * c);
            store(u->scales[run] + c, d * to_float((ivec)(four << (int)(24 - run % 4 * 8)) >> 24));
        }
    }
    for (size_t line = 0; line < 8 * WORDS; line += WORDS) {
        prefetch(ahead, 8, ahead->mode);
        EACH_VECTOR(at) {
            const uvec bits = (uvec)load(high + line + at);
            UNROLLED for (int quarter = 0; quarter < 4; quarter++) {
                uvec top = (quarter < 3 ? bits << (4 - 2 * quarter) : bits >> 2) & 0x30303030u;
                uvec bottom = nibbles(low + quarter % 2 * 8 * WORDS + line + at, quarter / 2 * 4);
                store(u->bytes + quarter * 8 * WORDS + line + at, (vec)(top | bottom));
            }
        }
    }
}

/* IQ4_XS: fp16 d, the high 2 bits of eight scales, their low 4 bits, and eight runs like IQ4_NL's. */
INLINE void unpack_iq4_xs(const uint8_t *block, size_t half, unpacked *u, lookahead *ahead) {
    for (size_t c = 0; c < PANEL; c += LANES) {
        halves high_bits;
        memcpy(&high_bits, block + 2 * (PANEL + c), sizeof high_bits);
        const uvec high = __builtin_convertvector(high_bits, uvec) >> (int)(8 * half);
        const uvec low = (uvec)load(block + WORDS + 4 * c) >> (int)(16 * half);
        const vec d = load_fp16(block + 2 * c);
        UNROLLED for (int run = 0; run < 4; run++)
            store(u->scales[run] + c, d * to_float((ivec)((low >> 4 * run & 15u) | (high >> 2 * run & 3u) << 4) - 32));
    }
    for (size_t run = 0; run < 4; run++)
        split_nibbles(block + (2 + 16 * half + 4 * run) * WORDS, 4, 4, iq4_codes, u->bytes + run * 8 * WORDS, ahead);
}

/* The `inputs` from `first` on, of the panel that starts at `panel`, for tiles of `rows` rows in all. */
static void unpack_integers(const matrix *w, const uint8_t *panel, size_t first, size_t inputs, size_t rows, unpacked *u,
                            lookahead *shared) {
    const size_t half = w->group > CHUNK ? first / CHUNK % 2 : 0;
    const uint8_t *from = panel + panel_bytes(w, first - half * CHUNK);
    if (!is_gguf(w->format)) {
        unpack_groups(w, from, inputs, u, shared);
        return;
    }
    lookahead ahead = *shared;
    for (size_t run = 0, length = run_inputs(w); run * length < CHUNK; run++) u->codes[run] = u->bytes + run * length * PANEL;
    switch (w->format) {
    case Q8_0: unpack_small_blocks(Q8_0, from, inputs, u, &ahead); break;
    case Q4_0: unpack_small_blocks(Q4_0, from, inputs, u, &ahead); break;
    case IQ4_NL: unpack_small_blocks(IQ4_NL, from, inputs, u, &ahead); break;
    case Q4_K: unpack_with_minimums(Q4_K, from, half, reads_nibbles(w, rows), u, &ahead); break;
    case Q5_K: unpack_with_minimums(Q5_K, from, half, false, u, &ahead); break;
    case Q6_K: unpack_six_bits(from, half, u, &ahead); break;
    default: unpack_iq4_xs(from, half, u, &ahead);
    }
    *shared = ahead;
}

/* From one BF12 line to four BF16 lines, which still lack their exceptions. */
INLINE void unpack_bf12_line(const uint8_t *restrict high_bytes, const uint8_t *from, uint8_t *restrict to) {
    EACH_VECTOR(at)
        UNROLLED for (int pair = 0; pair < 2; pair++) {
            vec high = look_up(high_bytes, (vec)nibbles(from + at, 4 * pair)), low = load(from + (1 + pair) * WORDS + at);
            store(to + 2 * pair * WORDS + at, zip_first_bytes(low, high));
            store(to + (2 * pair + 1) * WORDS + at, zip_last_bytes(low, high));
        }
}

static void unpack_bf12(const matrix *w, const uint8_t *from, size_t inputs, uint8_t *lines, lookahead *shared) {
    lookahead ahead = *shared;
    for (uint8_t *end = lines + inputs * 2 * PANEL; lines < end; from += 3 * WORDS, lines += 4 * WORDS) {
        prefetch(&ahead, 6, ahead.mode);
        unpack_bf12_line(w->high_bytes, from, lines);
    }
    *shared = ahead;
}

/* `index` counts chunks through the whole matrix. */
INLINE void patch_exceptions(const matrix *w, size_t index, uint8_t *lines) {
    for (int32_t i = w->exceptions.starts[index]; i < w->exceptions.starts[index + 1]; i++) {
        const uint32_t entry = w->exceptions.entries[i];
        memcpy(lines + entry % (CHUNK * PANEL) * 2, &(uint16_t){(uint16_t)(entry >> 16)}, 2);
    }
}
