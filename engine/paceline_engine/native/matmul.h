/* Products with packed weights.
 *
 * A chunk of a panel fits in the L1 cache. Register tiles of up to TILE_ROWS rows pass over it, and between
 * them prefetch the next chunk at an even pace, so memory stays busy at any number of rows. An output is its
 * bias plus its chunks' sums in order, and a chunk's sum runs over its inputs in order. */

enum { TILE_ROWS = 6, BLOCK_ROWS = 96, HALF = PANEL / 2, STAGED_ROWS = 8 };

/* Activations are staged as [chunk][row][CHUNK], which keeps a tile's rows close and at a constant stride. */
INLINE size_t staged_at(size_t rows, size_t row, size_t input) {
    return (input / CHUNK * rows + row) * CHUNK + input % CHUNK;
}

INLINE size_t staged_floats(size_t rows, size_t inputs) { return rows * ceil_div(inputs, CHUNK) * CHUNK; }

typedef struct {
    const float *x;
    size_t rows, width;
    norm norm;
    float *staged;
} staging;

static void stage_rows(const void *job, size_t index, size_t thread) {
    const staging *s = job;
    (void)thread;
    for (size_t row = index * STAGED_ROWS; row < smaller(s->rows, (index + 1) * STAGED_ROWS); row++) {
        const float *x = s->x + row * s->width, *weight = s->norm.weight;
        float factor = weight ? inverse_rms(x, s->width, s->norm.epsilon) : 1;
        for (size_t first = 0; first < s->width; first += CHUNK) {
            float *restrict to = s->staged + staged_at(s->rows, row, first);
            size_t count = smaller(CHUNK, s->width - first);
            if (weight)
                for (size_t i = 0; i < count; i++) to[i] = x[first + i] * factor * weight[first + i];
            else
                memcpy(to, x + first, count * sizeof(float));
        }
    }
}

static void stage(const float *x, size_t rows, size_t width, norm norm, float *staged) {
    parallel_for(stage_rows, &(staging){x, rows, width, norm, staged}, ceil_div(rows, STAGED_ROWS));
}

typedef int16_t shorts __attribute__((vector_size(sizeof(vec) / 2)));

/* For INT8 weights: turns each staged chunk into CHUNK int16 values and then their float scale.
 * With 7 bits of weight and 7 of CHUNK, 15 bits of input cannot overflow an int32 sum. */
static void round_rows(const void *job, size_t index, size_t thread) {
    const staging *s = job;
    (void)thread;
    for (size_t row = index * STAGED_ROWS; row < smaller(s->rows, (index + 1) * STAGED_ROWS); row++)
        for (size_t first = 0; first < s->width; first += CHUNK) {
            float *x = s->staged + staged_at(s->rows, row, first);
            for (size_t i = s->width - first; i < CHUNK; i++) x[i] = 0;
            vec peak = splat(1e-30f);
            for (size_t i = 0; i < CHUNK; i += LANES) /* a NaN becomes an infinite scale */
                peak = greater(lesser((vec)((uvec)load(x + i) & 0x7fffffffu), splat(INFINITY)), peak);
            float scale = greatest_lane(peak) / INT16_MAX;
            for (size_t i = 0; i < CHUNK; i += LANES) {
                vec shifted = multiply_add(load(x + i), splat(1 / scale), splat(ROUNDER));
                shorts rounded = __builtin_convertvector((ivec)shifted, shorts);
                memcpy(x + i / 2, &rounded, sizeof rounded);
            }
            x[CHUNK / 2] = scale;
        }
}

/* A line of a panel is the weights for one input, or for a pair of inputs in INT8. */
INLINE size_t line_inputs(format f) { return f == INT8 ? 2 : 1; }

/* The one place that knows the weight formats: widens LANES columns from `column`, and those HALF further. */
INLINE void decode(format f, const uint8_t *line, size_t column, vec *low, vec *high) {
    switch (f) {
    case FP32:
        *low = load(line + column * 4), *high = load(line + (column + HALF) * 4);
        break;
    case FP16:
        *low = load_fp16(line + column * 2), *high = load_fp16(line + (column + HALF) * 2);
        break;
    case BF16: {
        uvec words = (uvec)load(line + column * 4);
        *low = (vec)(words << 16), *high = (vec)(words & 0xffff0000u);
        break;
    }
    case INT8:
        *low = load_pairs(line + column * 2), *high = load_pairs(line + (column + HALF) * 2);
        break;
    }
}

INLINE vec accumulate(format f, vec input, vec weights, vec sum) {
    if (f == INT8) return multiply_add_pairs(input, weights, sum);
    return multiply_add(input, weights, sum);
}

/* With few rows a tile grows wider, so that there are enough independent sums to hide the FMA's latency. */
INLINE size_t tile_pairs(size_t rows) {
    size_t fit = ACCUMULATORS / 2 / (rows < 3 ? rows : TILE_ROWS);
    return smaller(HALF / LANES, fit >= 8 ? 8 : fit >= 4 ? 4 : fit >= 2 ? 2 : 1);
}

INLINE bool is_intel(void) {
#if defined(__x86_64__)
    return __builtin_cpu_is("intel");
#else
    return false;
#endif
}

/* The bytes that a tile prefetches while it works. */
typedef struct {
    uintptr_t start;
    size_t length;
    bool interleaved;
} lookahead;

/* Reorders each 16 KiB, in pieces of 128 bytes, into a stream for each of its 4 KiB pages. */
INLINE uintptr_t interleave(uintptr_t at) { return (at & ~(uintptr_t)0x3f80) | (at << 5 & 0x3000) | (at >> 2 & 0xf80); }

/* Adds one chunk's product to sums[rows][PANEL]. */
INLINE void tile(const format f, const size_t rows, const float *x, const uint8_t *chunk, size_t inputs,
                 float *sums, lookahead ahead) {
    const size_t pairs = tile_pairs(rows), passes = HALF / LANES / pairs;
    const size_t line_bytes = PANEL * value_bytes(f) * line_inputs(f), lines = ceil_div(inputs, line_inputs(f));
    const size_t prefetches = ceil_div(line_bytes / 64, passes);
    const size_t pace = ceil_div(ahead.length, CHUNK / line_inputs(f) * passes * prefetches);
    for (size_t column = 0; column < HALF; column += pairs * LANES) {
        vec low[TILE_ROWS][HALF / LANES], high[TILE_ROWS][HALF / LANES];
        UNROLLED for (size_t r = 0; r < rows; r++)
            UNROLLED for (size_t p = 0; p < pairs; p++) low[r][p] = high[r][p] = splat(0);
        const uint8_t *line = chunk + scale_bytes(f);
        for (size_t k = 0; k < lines; k++, line += line_bytes) {
            UNROLLED for (size_t i = 0; i < prefetches; i += 2) {
                const char *front = (const char *)(ahead.interleaved ? interleave(ahead.start) : ahead.start);
                __builtin_prefetch(front);
                if (prefetches > 1) __builtin_prefetch(front + 64);
                ahead.start += smaller(prefetches, 2) * pace;
            }
            vec a[HALF / LANES], b[HALF / LANES];
            UNROLLED for (size_t p = 0; p < pairs; p++) decode(f, line, column + p * LANES, &a[p], &b[p]);
            UNROLLED for (size_t r = 0; r < rows; r++) {
                vec input = splat(x[r * CHUNK + k]);
                UNROLLED for (size_t p = 0; p < pairs; p++) {
                    low[r][p] = accumulate(f, input, a[p], low[r][p]);
                    high[r][p] = accumulate(f, input, b[p], high[r][p]);
                }
            }
        }
        UNROLLED for (size_t r = 0; r < rows; r++)
            UNROLLED for (size_t p = 0; p < 2 * pairs; p++) {
                size_t at = column + p / 2 * LANES + p % 2 * HALF;
                vec sum = p % 2 ? high[r][p / 2] : low[r][p / 2], before = load(sums + r * PANEL + at);
                if (f == INT8) sum = to_float((ivec)sum) * (load(chunk + at * 4) * splat(x[r * CHUNK + CHUNK / 2]));
                store(sums + r * PANEL + at, before + sum);
            }
    }
}

typedef void (*tile_kernel)(const float *, const uint8_t *, size_t, float *, lookahead);
#define TILE(f, rows)                                                                                       \
    static void tile_##f##_##rows(const float *x, const uint8_t *chunk, size_t inputs, float *sums,         \
                                  lookahead ahead) {                                                        \
        tile(f, rows, x, chunk, inputs, sums, ahead);                                                       \
    }
#define TILES(f) TILE(f, 1) TILE(f, 2) TILE(f, 3) TILE(f, 4) TILE(f, 5) TILE(f, 6)
#define TILES_OF(f) [f] = {tile_##f##_1, tile_##f##_2, tile_##f##_3, tile_##f##_4, tile_##f##_5, tile_##f##_6}
TILES(FP32) TILES(FP16) TILES(BF16) TILES(INT8)
static const tile_kernel tiles[][TILE_ROWS] = {TILES_OF(FP32), TILES_OF(FP16), TILES_OF(BF16), TILES_OF(INT8)};

/* What becomes of a product: it replaces out[rows][outputs], is added to it, or has each panel's halves
 * combined as silu(gate) * up and staged for the next product. */
typedef enum { REPLACE, ADD, SWIGLU } epilogue;

typedef struct {
    const matrix *weight;
    const float *staged;
    size_t rows;
    epilogue epilogue;
    float *out;
} product;

static void finish_row(const product *p, size_t row, size_t panel, const float *sums) {
    if (p->epilogue == SWIGLU) {
        float *out = p->out + staged_at(p->rows, row, panel * HALF);
        for (size_t c = 0; c < HALF; c += LANES) store(out + c, silu(load(sums + c)) * load(sums + HALF + c));
        return;
    }
    float *restrict out = p->out + row * p->weight->outputs + panel * PANEL;
    size_t columns = smaller(PANEL, p->weight->outputs - panel * PANEL);
    if (p->epilogue == ADD)
        for (size_t c = 0; c < columns; c++) out[c] += sums[c];
    else
        memcpy(out, sums, columns * sizeof(float));
}

/* The first tile's share of the prefetching; each further tile goes on where the last one ended.
 * The first of several passes over a chunk needs all of it at once, so then the lead is at least a chunk.
 * Zen 4 does best if a single pass that waits on memory leaves most to the hardware. Ice Lake reads four pages
 * side by side a fifth faster than one after the other. */
INLINE lookahead plan_prefetch(format f, const uint8_t *chunk, size_t rows) {
    size_t bytes = panel_bytes(f, CHUNK), lead = bytes;
    bool one_pass = rows <= TILE_ROWS && tile_pairs(rows) * LANES == HALF;
    bool interleaved = is_intel() && rows <= 2 * TILE_ROWS;
    if (interleaved)
        lead = one_pass ? 12288 : bytes + 8192;
    else if (one_pass)
        lead = rows <= 3 ? 256 : 3072;
    return (lookahead){((uintptr_t)chunk + lead) / 128 * 128, ceil_div(bytes, ceil_div(rows, TILE_ROWS)), interleaved};
}

/* One task: a panel, for one block of rows. */
static void multiply_panel(const void *job, size_t index, size_t thread) {
    const product *p = job;
    const matrix *w = p->weight;
    size_t panels = ceil_div(w->outputs, PANEL), panel = index % panels;
    size_t block_rows = ceil_div(p->rows, ceil_div(p->rows, BLOCK_ROWS));
    size_t first = index / panels * block_rows, rows = smaller(block_rows, p->rows - first);
    size_t count = ceil_div(rows, TILE_ROWS), height = rows / count, taller = rows % count;
    _Alignas(64) float sums[BLOCK_ROWS * PANEL];
    (void)thread;

    for (size_t r = 0; r < rows; r++)
        for (size_t c = 0; c < PANEL; c += LANES)
            store(sums + r * PANEL + c, w->bias ? load(w->bias + panel * PANEL + c) : splat(0));
    const uint8_t *chunk = w->data + panel * panel_bytes(w->format, w->inputs);
    for (size_t k = 0; k < w->inputs; k += CHUNK) {
        size_t inputs = smaller(CHUNK, w->inputs - k);
        lookahead ahead = plan_prefetch(w->format, chunk, rows);
        for (size_t t = 0, r = 0; t < count; t++, ahead.start += ahead.length * inputs / CHUNK) {
            size_t tall = height + (t < taller);
            tiles[w->format][tall - 1](p->staged + staged_at(p->rows, first + r, k), chunk, inputs,
                                       sums + r * PANEL, ahead);
            r += tall;
        }
        chunk += panel_bytes(w->format, inputs);
    }
    for (size_t r = 0; r < rows; r++) finish_row(p, first + r, panel, sums + r * PANEL);
}

/* Uses `staged` up. */
static void multiply(const matrix *weight, float *staged, size_t rows, epilogue epilogue, float *out) {
    if (weight->format == INT8)
        parallel_for(round_rows, &(staging){.rows = rows, .width = weight->inputs, .staged = staged},
                     ceil_div(rows, STAGED_ROWS));
    parallel_for(multiply_panel, &(product){weight, staged, rows, epilogue, out},
                 ceil_div(rows, BLOCK_ROWS) * ceil_div(weight->outputs, PANEL));
}

static bool linear(const matrix *weight, norm norm, const float *x, size_t rows, float *out) {
    float *staged = allocate_floats(staged_floats(rows, weight->inputs));
    if (!staged) return false;
    stage(x, rows, weight->inputs, norm, staged);
    multiply(weight, staged, rows, REPLACE, out);
    free(staged);
    return true;
}
