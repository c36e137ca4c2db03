/* Register tiles: the product of up to TILE_ROWS rows with one chunk of a panel. */

enum { HALF = PANEL / 2 };

/* What one multiply-add does. The first four widen a weight to fp32, and take one input. The last two are
 * INT8_QUAD on the low or the high nibbles of stored bytes; a LOW_QUAD tile takes the high ones in its odd runs. */
typedef enum { WIDE_FP32, WIDE_FP16, WIDE_BF16, WIDE_FP8, BF16_PAIR, INT16_PAIR, INT8_QUAD, LOW_QUAD, HIGH_QUAD } arithmetic;

INLINE arithmetic arithmetic_of(const matrix *w, size_t rows) {
    if (reads_nibbles(w, rows)) return LOW_QUAD;
    if (is_integer(w->format)) return takes_quads(w) ? INT8_QUAD : INT16_PAIR;
    if (is_bf16(w->format)) return takes_bf16_pairs(w) ? BF16_PAIR : WIDE_BF16;
    return w->format == FP32 ? WIDE_FP32 : w->format == FP16 ? WIDE_FP16 : WIDE_FP8;
}

/* A tile reads a line in one or two steps of multiply-adds. With more in a loop, GCC spills. */
INLINE size_t line_steps(arithmetic a) { return a == WIDE_BF16 || a >= INT16_PAIR ? 2 : 1; }
INLINE size_t step_inputs(arithmetic a) { return a >= INT8_QUAD ? 4 : a >= BF16_PAIR ? 2 : 1; }
INLINE size_t tile_line_inputs(arithmetic a) { return line_steps(a) * step_inputs(a); }
INLINE size_t tile_line_bytes(arithmetic a) { return PANEL * (a >= INT8_QUAD ? 8 : a == WIDE_FP16 ? 2 : a == WIDE_FP8 ? 1 : 4); }

/* LANES columns' weights for one step of a line. */
INLINE vec decode(arithmetic a, const uint8_t *line, size_t step, size_t column) {
    switch (a) {
    case WIDE_FP16: return load_fp16(line + column * 2);
    case WIDE_FP8: return load_fp8(line + column);
    case WIDE_BF16: {
        uvec words = (uvec)load(line + column * 4);
        return (vec)(step ? words << 16 : words & 0xffff0000u);
    }
    case INT16_PAIR: {
        vec bytes = load(line + column * 4);
        return as_pairs(step ? (vec)((ushorts)bytes >> 8) : even_bytes(bytes));
    }
    case INT8_QUAD: return (vec)((uvec)load(line + step * WORDS + column * 4) ^ (SIGNED_QUADS ? 0x80808080u : 0));
    case LOW_QUAD: case HIGH_QUAD: return (vec)nibbles(line + step * WORDS + column * 4, a == HIGH_QUAD ? 4 : 0);
    default: return load(line + column * 4);
    }
}

INLINE vec accumulate(arithmetic a, vec input, vec weights, vec sum) {
    switch (a) {
    case BF16_PAIR: return multiply_add_bf16(input, weights, sum);
    case INT16_PAIR: return multiply_add_pairs(input, weights, sum);
    case INT8_QUAD: case LOW_QUAD: case HIGH_QUAD: return multiply_add_quads(input, weights, sum);
    default: return multiply_add_in_place(input, weights, sum);
    }
}

/* Whether a tile keeps its float totals in registers between runs, instead of storing them. That halves its height. */
INLINE bool holds_totals(arithmetic a) { return a >= INT8_QUAD && LANES == 16; }
INLINE size_t tallest_tile(arithmetic a) { return holds_totals(a) ? TILE_ROWS / 2 : TILE_ROWS; }

/* With few rows a tile grows wider, so that there are enough independent sums to hide the FMA's latency. */
INLINE size_t tile_vectors(size_t rows) {
    size_t fit = ACCUMULATORS / (rows < 3 ? rows : TILE_ROWS);
    return smaller(PANEL / LANES, fit >= 16 ? 16 : fit >= 8 ? 8 : fit >= 4 ? 4 : 2);
}

INLINE size_t tile_passes(size_t rows) { return PANEL / LANES / tile_vectors(rows); }

typedef vec tile_sums[TILE_ROWS][PANEL / LANES];

#define EACH_SUM(r, v) UNROLLED for (size_t r = 0; r < rows; r++) UNROLLED for (size_t v = 0; v < tile_vectors(rows); v++)

/* Of a step's inputs and its weights, the fewer stay in registers while the others pass. */
INLINE void add_line(const arithmetic a, const size_t rows, const uint8_t *line, const float *x, tile_sums sums) {
    const size_t vecs = tile_vectors(rows);
    UNROLLED for (size_t step = 0; step < line_steps(a); step++) {
        vec held[TILE_ROWS];
        if (rows < vecs) {
            UNROLLED for (size_t r = 0; r < rows; r++) held[r] = splat(x[r * CHUNK + step]);
            UNROLLED for (size_t v = 0; v < vecs; v++) {
                vec weights = decode(a, line, step, v * LANES);
                UNROLLED for (size_t r = 0; r < rows; r++) sums[r][v] = accumulate(a, held[r], weights, sums[r][v]);
            }
        } else {
            UNROLLED for (size_t v = 0; v < vecs; v++) held[v] = decode(a, line, step, v * LANES);
            UNROLLED for (size_t r = 0; r < rows; r++) {
                vec input = splat(x[r * CHUNK + step]);
                UNROLLED for (size_t v = 0; v < vecs; v++) sums[r][v] = accumulate(a, input, held[v], sums[r][v]);
            }
        }
        /* Loading a line again is cheaper than the spills that keeping it in registers causes. */
        __asm__("" : "+r"(line));
    }
}

/* The inner loop. Each instruction in it counts, most of all on a core that is shared with another thread, so
 * `mode` is a constant and a turn takes as many lines as one prefetch is worth: 1, 2 or 4. */
INLINE void add_lines(const arithmetic a, const size_t rows, const prefetch_mode mode, const uint8_t *line, size_t lines,
                      size_t column, const float *x, tile_sums sums, lookahead *ahead) {
    const size_t bytes = tile_line_bytes(a), turn = ceil_div(64 * tile_passes(rows), bytes);
    line += column * smaller(4, bytes / PANEL);
    const uint8_t *end = line + lines * bytes;
    do {
        prefetch(ahead, turn * bytes / tile_passes(rows) / 64, mode);
        UNROLLED for (size_t i = 0; i < turn; i++) add_line(a, rows, line + i * bytes, x + i * line_steps(a), sums);
        line += turn * bytes, x += turn * line_steps(a);
    } while (line != end);
    __asm__("" ::: "memory"); /* or GCC keeps the task's sums in registers, and spills the tile's */
}

/* Adds to sums[rows][PANEL], a group at a time.
 * Unless there is just one row, `inputs` is a multiple of 8, and so a whole number of turns. */
INLINE void float_tile(const arithmetic a, const size_t rows, const prefetch_mode mode, const matrix *w, const float *x,
                       const uint8_t *weights, size_t inputs, float *sums, lookahead *ahead) {
    const bool scaled = a == WIDE_FP8;
    const size_t size = scaled ? w->group : CHUNK, scales = scaled ? scale_bytes(FP8) : 0;
    for (size_t first = 0; first < inputs; first += size) {
        const size_t lines = ceil_div(smaller(size, inputs - first), tile_line_inputs(a));
        prefetch(ahead, scales / 64, mode);
        for (size_t column = 0; column < PANEL; column += tile_vectors(rows) * LANES) {
            tile_sums part;
            EACH_SUM(r, v) part[r][v] = splat(0);
            add_lines(a, rows, mode, weights + scales, lines, column, x + first, part, ahead);
            EACH_SUM(r, v) {
                size_t c = column + v * LANES;
                if (scaled) part[r][v] *= load(weights + c * 4);
                store(sums + r * PANEL + c, load(sums + r * PANEL + c) + part[r][v]);
            }
        }
        weights += scales + lines * tile_line_bytes(a);
    }
}

/* A float_tile over the whole of an unpacked BF12 chunk, in one pass. It overwrites the lines that it has used with
 * those of the `next` chunk, so that unpacking overlaps with the multiply-adds. */
INLINE void refilling_tile(const arithmetic a, const size_t rows, const prefetch_mode mode, const matrix *w, const float *x,
                           uint8_t *lines, const uint8_t *next, float *sums, lookahead *ahead) {
    tile_sums part;
    EACH_SUM(r, v) part[r][v] = splat(0);
    for (const uint8_t *end = lines + CHUNK * 2 * PANEL; lines != end; lines += 4 * WORDS, next += 3 * WORDS) {
        UNROLLED for (size_t i = 0; i < 4; i++, x += line_steps(a)) {
            prefetch(ahead, 4, mode);
            add_line(a, rows, lines + i * WORDS, x, part);
        }
        unpack_bf12_line(w->high_bytes, next, lines);
    }
    EACH_SUM(r, v) store(sums + r * PANEL + v * LANES, load(sums + r * PANEL + v * LANES) + part[r][v]);
}

/* Adds a run's integer sum to `total`, in real units. */
INLINE vec add_run(const bool narrow, const bool zeros, const bool offsets, const unpacked *u, size_t run, size_t column,
                   const run_terms *terms, ivec sum, vec total) {
    if (zeros) sum -= (ivec)load(u->zeros[run] + column) * terms->total;
    const vec scale = load(u->scales[run] + column) * splat(terms->scale);
    if (narrow)
        total = multiply_add(to_float(sum), scale, total);
    else
        total += to_float(sum) * scale;
    return offsets ? multiply_add(load(u->offsets[run] + column), splat(terms->scaled_total), total) : total;
}

INLINE void add_runs(const arithmetic a, const size_t rows, const prefetch_mode mode, const bool narrow, const bool offsets,
                     const matrix *w, const float *x, const unpacked *u, size_t inputs, float *restrict sums, lookahead *ahead) {
    const size_t length = run_inputs(w);
    const bool zeros = !narrow && has_zeros(w);
    for (size_t column = 0; column < PANEL; column += tile_vectors(rows) * LANES, sums += tile_vectors(rows) * LANES) {
        tile_sums part, totals;
        if (holds_totals(a)) EACH_SUM(r, v) totals[r][v] = load(sums + r * PANEL + v * LANES);
        for (size_t first = 0, run = 0; first < inputs; first += length, run++) {
            const size_t lines = ceil_div(smaller(length, inputs - first), tile_line_inputs(a));
            EACH_SUM(r, v) part[r][v] = (vec)((ivec){0} + terms_of(x + r * CHUNK)[run].start);
            if (a == LOW_QUAD && run % 2)
                add_lines(HIGH_QUAD, rows, mode, u->codes[run], lines, column, x + first / step_inputs(a), part, ahead);
            else
                add_lines(a, rows, mode, u->codes[run], lines, column, x + first / step_inputs(a), part, ahead);
            /* Without in_register, GCC carries each sum through the loop twice: as floats and as integers. */
            EACH_SUM(r, v) part[r][v] = in_register(a >= INT8_QUAD ? finish_quads(part[r][v]) : part[r][v]);
            EACH_SUM(r, v) {
                float *stored = sums + r * PANEL + v * LANES;
                totals[r][v] = add_run(narrow, zeros, offsets, u, run, column + v * LANES, terms_of(x + r * CHUNK) + run,
                                       (ivec)part[r][v], holds_totals(a) ? totals[r][v] : load(stored));
                if (!holds_totals(a)) store(stored, totals[r][v]);
            }
        }
        if (holds_totals(a)) EACH_SUM(r, v) store(sums + r * PANEL + v * LANES, totals[r][v]);
    }
}

INLINE void integer_tile(const arithmetic a, const size_t rows, const prefetch_mode mode, const matrix *w, const float *x,
                         const unpacked *u, size_t inputs, float *sums, lookahead *ahead) {
    if (a == INT16_PAIR && !w->narrow_inputs)
        add_runs(a, rows, mode, false, has_offsets(w), w, x, u, inputs, sums, ahead);
    else if (a == LOW_QUAD || has_offsets(w))
        add_runs(a, rows, mode, true, true, w, x, u, inputs, sums, ahead);
    else
        add_runs(a, rows, mode, true, false, w, x, u, inputs, sums, ahead);
}

/* With many rows the inputs outgrow the L1 cache, so each tile fetches those of the next. */
INLINE void prefetch_inputs(const arithmetic a, const size_t rows, const float *x) {
    const size_t bytes = CHUNK / step_inputs(a) * sizeof *x;
    UNROLLED for (size_t r = 0; r < rows; r++) {
        const uintptr_t row = (uintptr_t)x + (rows + r) * CHUNK * sizeof *x;
        UNROLLED for (size_t at = 0; at < bytes; at += 64) __builtin_prefetch((const char *)(row + at));
        if (a >= INT16_PAIR) __builtin_prefetch(terms_of((const float *)row));
    }
}

/* A function for each tile: with two loops in one, GCC keeps the sums of neither in registers. */
typedef void (*tile_kernel)(const matrix *, const float *, const void *, size_t, float *, lookahead *);
#define TILE(a, rows, mode)                                                                                   \
    static void tile_##a##_##rows##_##mode(const matrix *w, const float *x, const void *weights,              \
                                           size_t inputs, float *sums, lookahead *shared) {                   \
        lookahead ahead = *shared;                                                                            \
        if ((a == BF16_PAIR && !BF16_PAIRS) || (a == INT8_QUAD && QUADS == NO_QUADS)) return; /* never run */ \
        if (rows > tallest_tile(a) || (a == LOW_QUAD && LANES != 16)) return; /* never run */                 \
        if (mode == SPARSE) prefetch_inputs(a, rows, x);                                                      \
        if (a >= INT16_PAIR)                                                                                  \
            integer_tile(a, rows, mode, w, x, weights, inputs, sums, &ahead);                                 \
        else                                                                                                  \
            float_tile(a, rows, mode, w, x, weights, inputs, sums, &ahead);                                   \
        *shared = ahead;                                                                                      \
    }
#define ENTRY(a, rows, mode) [a][rows - 1][mode] = tile_##a##_##rows##_##mode,
#define EACH_HEIGHT(DO, a, i) DO(a, 1, i) DO(a, 2, i) DO(a, 3, i) DO(a, 4, i) DO(a, 5, i) DO(a, 6, i)
#define EACH_SHAPE(DO, a) EACH_HEIGHT(DO, a, SEQUENTIAL) EACH_HEIGHT(DO, a, INTERLEAVED) EACH_HEIGHT(DO, a, SPARSE)
#define TILES(a) EACH_SHAPE(TILE, a)
#define ENTRIES(a) EACH_SHAPE(ENTRY, a)
#define EACH_ARITHMETIC(DO) \
    DO(WIDE_FP32) DO(WIDE_FP16) DO(WIDE_BF16) DO(WIDE_FP8) DO(BF16_PAIR) DO(INT16_PAIR) DO(INT8_QUAD) DO(LOW_QUAD)
EACH_ARITHMETIC(TILES)
static const tile_kernel tiles[][TILE_ROWS][PREFETCH_MODES] = {EACH_ARITHMETIC(ENTRIES)};

enum { REFILLING_TILES = ACCUMULATORS >= TILE_ROWS * PANEL / LANES }; /* whether every tile takes one pass */
typedef void (*refilling_kernel)(const matrix *, const float *, uint8_t *, const uint8_t *, float *, lookahead *);
#define REFILLING(a, rows, mode)                                                                       \
    static void refilling_##a##_##rows##_##mode(const matrix *w, const float *x, uint8_t *lines,       \
                                                const uint8_t *next, float *sums, lookahead *shared) { \
        lookahead ahead = *shared;                                                                     \
        if (!REFILLING_TILES || (a == BF16_PAIR && !BF16_PAIRS)) return; /* never run */               \
        refilling_tile(a, rows, mode, w, x, lines, next, sums, &ahead);                                \
        *shared = ahead;                                                                               \
    }
#define REFILLING_ENTRY(a, rows, mode) [a][rows - 1][mode] = refilling_##a##_##rows##_##mode,
#define EACH_BF16_TILE(DO) EACH_SHAPE(DO, WIDE_BF16) EACH_SHAPE(DO, BF16_PAIR)
EACH_BF16_TILE(REFILLING)
static const refilling_kernel refilling_tiles[][TILE_ROWS][PREFETCH_MODES] = {EACH_BF16_TILE(REFILLING_ENTRY)};
