/* Products with packed weights.
 *
 * A chunk of a panel fits in the L1 cache. Register tiles of up to TILE_ROWS rows pass over it, and between
 * them prefetch the next chunk at an even pace, so memory stays busy at any number of rows. An output is its
 * bias plus its groups' sums in order, and a group's sum runs over its inputs in order. */

enum { BLOCK_ROWS = 96, HALF = PANEL / 2, FP4_ZERO = 12 };

/* A multiply-add takes one input, or a pair in integer arithmetic. A line can hold several such steps. */
INLINE size_t step_inputs(format f) { return is_integer(f) ? 2 : 1; }

/* Where a tile's vector `v` starts, if the tile starts at `first`. Pairs are half a panel apart, as in BF16. */
INLINE size_t tile_column(size_t first, size_t v) { return first + v / 2 * LANES + v % 2 * HALF; }

/* The one place that knows the weight formats: widens a tile's vector, for one step of a line. */
INLINE vec decode(format f, const uint8_t *line, size_t step, size_t first, size_t v) {
    static const uint8_t fp4_values[16] = {0, 4, 6, 8, 9, 10, 11, 12, 13, 14, 15, 16, 18, 20, 24, 24};
    const size_t column = tile_column(first, v);
    switch (f) {
    case FP32: return load(line + column * 4);
    case FP16: return load_fp16(line + column * 2);
    case BF16: {
        uvec words = (uvec)in_register(load(line + tile_column(first, v - v % 2) * 4));
        return (vec)(v % 2 ? words & 0xffff0000u : words << 16);
    }
    case FP8: return load_fp8(line + column);
    case INT8: return load_pairs(line + column * 2);
    default: {
        vec codes = (vec)((uvec)load(line + column * 4) >> (4 * (int)step) & 0x000f000fu);
        return as_pairs(f >= FP4 ? look_up(fp4_values, codes) : codes);
    }
    }
}

INLINE vec accumulate(format f, vec input, vec weights, vec sum) {
    return is_integer(f) ? multiply_add_pairs(input, weights, sum) : multiply_add_in_place(input, weights, sum);
}

/* A group's MXFP4 scales as floats. They are halved, because the codes are read as twice their values.
 * If this were inlined, its constants would stay in registers, and the tallest tiles would spill. */
static __attribute__((noinline)) void widen_scales(const uint8_t *bytes, float *scales) {
    UNROLLED for (size_t c = 0; c < PANEL; c += LANES) store(scales + c, load_e8m0(bytes + c) * splat(0.5f));
}

/* A group's sums in real units. `x` is the row's staged chunk, and `scales` those of these columns. */
INLINE vec scaled(format f, bool zeros, vec sum, vec scales, const float *x, size_t group) {
    if (!is_integer(f)) return sum * scales;
    if (zeros) {
        int32_t total;
        memcpy(&total, x + SUMS_AT + group, sizeof total);
        if (f == MXFP4) {
            sum = (vec)((ivec)sum - FP4_ZERO * total);
        } else {
            sum = (vec)((ivec)sum - ((ivec)((uvec)scales << 24) >> 24) * total);
            scales = (vec)((uvec)scales & ~0xffu);
        }
    }
    return to_float((ivec)sum) * (scales * splat(x[SCALE_AT]));
}

/* With few rows a tile grows wider, so that there are enough independent sums to hide the FMA's latency. */
INLINE size_t tile_pairs(size_t rows) {
    size_t fit = ACCUMULATORS / 2 / (rows < 3 ? rows : TILE_ROWS);
    return smaller(HALF / LANES, fit >= 8 ? 8 : fit >= 4 ? 4 : fit >= 2 ? 2 : 1);
}

INLINE size_t tile_passes(size_t rows) { return HALF / LANES / tile_pairs(rows); }

typedef vec tile_sums[TILE_ROWS][PANEL / LANES];

/* Of a step's inputs and its weights, the fewer stay in registers while the others pass. */
INLINE void add_line(const format f, const size_t rows, const uint8_t *line, size_t column, const float *x,
                     tile_sums sums) {
    const size_t vecs = 2 * tile_pairs(rows), steps = line_inputs(f) / step_inputs(f);
    UNROLLED for (size_t step = 0; step < steps; step++) {
        vec held[TILE_ROWS];
        if (rows < vecs) {
            UNROLLED for (size_t r = 0; r < rows; r++) held[r] = splat(x[r * CHUNK + step]);
            UNROLLED for (size_t v = 0; v < vecs; v++) {
                vec weights = decode(f, line, step, column, v);
                UNROLLED for (size_t r = 0; r < rows; r++) sums[r][v] = accumulate(f, held[r], weights, sums[r][v]);
            }
        } else {
            UNROLLED for (size_t v = 0; v < vecs; v++) held[v] = decode(f, line, step, column, v);
            UNROLLED for (size_t r = 0; r < rows; r++) {
                vec input = splat(x[r * CHUNK + step]);
                UNROLLED for (size_t v = 0; v < vecs; v++) sums[r][v] = accumulate(f, input, held[v], sums[r][v]);
            }
        }
        /* Loading a line again is cheaper than the spills that keeping it in registers causes. */
        if (f >= INT4 && rows > 3) __asm__("" : "+r"(line));
    }
}

/* The inner loop. Each instruction in it counts, most of all on a core that is shared with another thread, so
 * `interleaved` is a constant and a turn takes as many lines as one prefetch is worth: 1, 2 or 4. */
INLINE void add_lines(const format f, const size_t rows, const bool interleaved, const uint8_t *line, size_t lines,
                      size_t column, const float *x, tile_sums sums, lookahead *ahead) {
    const size_t steps = line_inputs(f) / step_inputs(f), turn = ceil_div(64 * tile_passes(rows), line_bytes(f));
    for (const uint8_t *end = line + lines * line_bytes(f); line != end;) {
        prefetch(ahead, turn * line_bytes(f) / tile_passes(rows) / 64, interleaved);
        UNROLLED for (size_t i = 0; i < turn; i++) {
            add_line(f, rows, line + i * line_bytes(f), column, x + i * steps, sums);
        }
        line += turn * line_bytes(f), x += turn * steps;
    }
}

/* Adds one chunk's product to sums[rows][PANEL], a group at a time.
 * Unless there is just one row, `inputs` is a multiple of 8, and so a whole number of turns. */
INLINE void tile(const format f, const size_t rows, const bool interleaved, const matrix *w, const float *x,
                 const uint8_t *weights, size_t inputs, float *sums, lookahead *shared) {
    const size_t vecs = 2 * tile_pairs(rows), size = is_scaled(f) ? w->group : CHUNK;
    const bool zeros = f >= INT4 || (f == INT8 && w->zeros);
    lookahead ahead = *shared;
    for (size_t first = 0, group = 0; first < inputs; first += size, group++) {
        const size_t lines = ceil_div(smaller(size, inputs - first), line_inputs(f));
        const uint8_t *line = weights + scale_bytes(f);
        const float *at = x + first / step_inputs(f);
        _Alignas(64) float widened[PANEL];
        if (f == MXFP4) widen_scales(weights, widened);
        const uint8_t *scales = f == MXFP4 ? (const uint8_t *)widened : weights;
        if (f != MXFP4)
            prefetch(&ahead, scale_bytes(f) / 64, interleaved);
        else if (group % 2 == 0) /* interleaving needs pairs of cache lines, and these scales fill only one */
            prefetch(&ahead, 2, interleaved);
        for (size_t column = 0; column < HALF; column += vecs / 2 * LANES) {
            tile_sums part;
            UNROLLED for (size_t r = 0; r < rows; r++)
                UNROLLED for (size_t v = 0; v < vecs; v++) part[r][v] = splat(0);
            add_lines(f, rows, interleaved, line, lines, column, at, part, &ahead);
            __asm__("" ::: "memory"); /* or GCC keeps `sums` in registers, and spills `part` */
            UNROLLED for (size_t r = 0; r < rows; r++)
                UNROLLED for (size_t v = 0; v < vecs; v++) {
                    size_t c = tile_column(column, v);
                    vec sum = part[r][v];
                    if (is_scaled(f)) sum = scaled(f, zeros, sum, load(scales + c * 4), x + r * CHUNK, group);
                    store(sums + r * PANEL + c, load(sums + r * PANEL + c) + sum);
                }
        }
        weights = line + lines * line_bytes(f);
    }
    *shared = ahead;
}

/* A function for each tile: with two loops in one, GCC keeps the sums of neither in registers. */
typedef void (*tile_kernel)(const matrix *, const float *, const uint8_t *, size_t, float *, lookahead *);
#define TILE(f, rows, interleaved)                                                                          \
    static void tile_##f##_##rows##_##interleaved(const matrix *w, const float *x, const uint8_t *chunk,    \
                                                  size_t inputs, float *sums, lookahead *ahead) {           \
        tile(f, rows, interleaved, w, x, chunk, inputs, sums, ahead);                                       \
    }
#define ENTRY(f, rows, interleaved) [f][rows - 1][interleaved] = tile_##f##_##rows##_##interleaved,
#define EACH_HEIGHT(DO, f, i) DO(f, 1, i) DO(f, 2, i) DO(f, 3, i) DO(f, 4, i) DO(f, 5, i) DO(f, 6, i)
#define TILES(f) EACH_HEIGHT(TILE, f, 0) EACH_HEIGHT(TILE, f, 1)
#define ENTRIES(f) EACH_HEIGHT(ENTRY, f, 0) EACH_HEIGHT(ENTRY, f, 1)
#define EACH_FORMAT(DO) DO(FP32) DO(FP16) DO(BF16) DO(FP8) DO(INT8) DO(INT4) DO(FP4) DO(MXFP4)
EACH_FORMAT(TILES)
static const tile_kernel tiles[][TILE_ROWS][2] = {EACH_FORMAT(ENTRIES)};

/* What becomes of a product: it replaces out[rows][outputs], is added to it, or is activated and staged for
 * the next product. */
typedef enum { REPLACE, ADD, ACTIVATE } epilogue;

typedef struct {
    const matrix *weight;
    const float *staged;
    size_t rows;
    epilogue epilogue;
    float *out;
    float softcap; /* 0 for none */
    activation activation;
    layer_inputs layer_inputs;
    size_t gap; /* other floats between the rows of `out` */
} product;

INLINE vec activate(const activation *a, vec x) {
    switch (a->function) {
    case GELU: return times_sigmoid(x, x * multiply_add(x * x, splat(0.0713548163f), splat(1.59576912f)));
    case RELU_SQUARED: return pick((ivec)(x < splat(0)), splat(0), x * x);
    case CLAMPED_SILU: x = lesser(splat(a->limit), x); return times_sigmoid(x, x * splat(a->alpha));
    default: return times_sigmoid(x, x);
    }
}

/* Staged rows are padded to whole chunks, so there is room for a last panel's spare columns. */
static void activate_row(const product *p, size_t row, size_t panel, const float *sums) {
    const activation *a = &p->activation;
    size_t columns = a->multiplier == UP_COLUMNS ? HALF : PANEL;
    float *out = p->out + staged_at(p->rows, row, panel * columns);
    for (size_t c = 0; c < columns; c += LANES) {
        vec value = activate(a, load(sums + c));
        if (a->multiplier == UP_COLUMNS) {
            vec up = load(sums + HALF + c);
            if (a->function == CLAMPED_SILU) up = lesser(splat(a->limit), greater(splat(-a->limit), up)) + splat(1);
            value *= up;
        }
        store(out + c, value);
    }
    if (a->multiplier != LAYER_INPUT) return;
    const layer_inputs *given = &p->layer_inputs;
    const float *input = given->values + (row * given->count + a->input) * given->size + panel * PANEL;
    for (size_t c = 0; c < smaller(PANEL, given->size - panel * PANEL); c++) out[c] *= input[c];
}

static void finish_row(const product *p, size_t row, size_t panel, float *sums) {
    if (p->epilogue == ACTIVATE) {
        activate_row(p, row, panel, sums);
        return;
    }
    if (p->softcap) apply_softcap(sums, PANEL, p->softcap);
    float *restrict out = p->out + row * (p->weight->outputs + p->gap) + panel * PANEL;
    size_t columns = smaller(PANEL, p->weight->outputs - panel * PANEL);
    if (p->epilogue == ADD)
        for (size_t c = 0; c < columns; c++) out[c] += sums[c];
    else
        memcpy(out, sums, columns * sizeof(float));
}

/* One task: a panel, for one block of rows. */
static void multiply_panel(const void *job, size_t index, size_t thread) {
    const product *p = job;
    const matrix *w = p->weight;
    size_t panels = ceil_div(w->outputs, PANEL), panel = index % panels;
    size_t block_rows = ceil_div(p->rows, ceil_div(p->rows, BLOCK_ROWS));
    size_t first = index / panels * block_rows, rows = smaller(block_rows, p->rows - first);
    size_t count = ceil_div(rows, TILE_ROWS), height = rows / count, taller = rows % count;
    size_t chunk_bytes = panel_bytes(w, CHUNK);
    bool one_pass = count == 1 && tile_passes(rows) == 1;
    _Alignas(64) float sums[BLOCK_ROWS * PANEL];
    (void)thread;

    for (size_t r = 0; r < rows; r++)
        for (size_t c = 0; c < PANEL; c += LANES)
            store(sums + r * PANEL + c, w->bias ? load(w->bias + panel * PANEL + c) : splat(0));
    const uint8_t *start = w->data + panel * panel_bytes(w, w->stored_inputs);
    for (size_t k = 0; k < w->stored_inputs; k += CHUNK) {
        const uint8_t *chunk = start + k / CHUNK * chunk_bytes;
        lookahead ahead = plan_prefetch(chunk, chunk_bytes, rows, count, one_pass);
        size_t inputs = smaller(CHUNK, w->stored_inputs - k);
        for (size_t t = 0, r = 0; r < rows; t++) {
            size_t tall = inputs % 8 ? 1 : height + (t < taller);
            tiles[w->format][tall - 1][ahead.interleaved](w, p->staged + staged_at(p->rows, first + r, k), chunk,
                                                          inputs, sums + r * PANEL, &ahead);
            r += tall;
        }
    }
    for (size_t r = 0; r < rows; r++) finish_row(p, first + r, panel, sums + r * PANEL);
}

INLINE size_t product_tasks(const product *p) { return ceil_div(p->rows, BLOCK_ROWS) * ceil_div(p->weight->outputs, PANEL); }

/* Computes `p` for the input `staged`, which it uses up. */
static void multiply(product p, float *staged) {
    if (p.weight->order || is_integer(p.weight->format))
        parallel_for(prepare_rows, &(staging){.rows = p.rows, .staged = staged, .weight = p.weight}, ceil_div(p.rows, STAGED_ROWS));
    p.staged = prepared(p.weight, staged, p.rows);
    parallel_for(multiply_panel, &p, product_tasks(&p));
}

static bool linear(const matrix *weight, norm norm, const float *x, size_t rows, float softcap, float *out) {
    float *staged = allocate_floats(input_floats(weight, rows));
    if (!staged) return false;
    stage(x, rows, weight->inputs, norm, staged);
    multiply((product){weight, .rows = rows, .epilogue = REPLACE, .out = out, .softcap = softcap}, staged);
    free(staged);
    return true;
}
