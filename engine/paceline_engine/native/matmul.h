/* Products with packed weights.
 *
 * A chunk of a panel fits in the L1 cache. Register tiles pass over it, and between them prefetch the next chunk at an
 * even pace, so memory stays busy at any number of rows. An output is its bias plus the sums of its groups or runs
 * in order, and each of those runs over its inputs in order. */

enum { BLOCK_ROWS = 96 };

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

INLINE size_t result_columns(const product *p) {
    return p->epilogue == ACTIVATE && p->activation.multiplier == UP_COLUMNS ? HALF : PANEL;
}

/* Where a row's result for a panel starts in `out`. */
INLINE size_t result_at(const product *p, size_t row, size_t panel) {
    if (p->epilogue == ACTIVATE) return staged_at(p->rows, row, panel * result_columns(p));
    return row * (p->weight->outputs + p->gap) + panel * PANEL;
}

/* Staged rows are padded to whole chunks, so there is room for a last panel's spare columns. */
static void activate_row(const product *p, size_t row, size_t panel, const float *sums) {
    const activation *a = &p->activation;
    size_t columns = result_columns(p);
    float *out = p->out + result_at(p, row, panel);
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
    float *restrict out = p->out + result_at(p, row, panel);
    size_t columns = smaller(PANEL, p->weight->outputs - panel * PANEL);
    if (p->epilogue == ADD)
        for (size_t c = 0; c < columns; c++) out[c] += sums[c];
    else
        memcpy(out, sums, columns * sizeof(float));
}

/* Starts fetching the place of a row's result, which is far from that of the next row. */
INLINE void prefetch_result(const product *p, size_t row, size_t panel) {
    const size_t columns = result_columns(p), at = result_at(p, row, panel);
    for (size_t c = 0; c < columns; c += 16) __builtin_prefetch((const char *)((uintptr_t)p->out + (at + c) * sizeof(float)), 1, 2);
}

/* Whether each chunk's last tile unpacks the next chunk. */
INLINE bool refills(const matrix *w) { return REFILLING_TILES && w->format == BF12 && w->stored_inputs % CHUNK == 0; }

/* The prefetching for each chunk of a panel, when `count` tiles share `rows` rows. */
INLINE lookahead plan_chunks(const matrix *w, size_t chunk_bytes, size_t rows, size_t count) {
    size_t prefetches = count * chunk_bytes / 64;
    if (is_integer(w->format)) prefetches = count * CHUNK + unpacking_prefetches(w, rows);
    if (w->format == BF12) prefetches = count * CHUNK * 2 + (refills(w) ? 0 : unpacking_prefetches(w, rows));
    const bool one_pass = count == 1 && tile_passes(rows) == 1 && !is_expanded(w->format);
    lookahead plan = plan_prefetch(chunk_bytes, prefetches, rows, one_pass);
    if (refills(w)) plan.at += chunk_bytes; /* the next chunk is already being read */
    return plan;
}

/* What tiles read for the chunk from input `first` on, which is stored at `stored`. */
INLINE const void *read_chunk(const matrix *w, size_t panel, size_t first, const uint8_t *stored, size_t rows, unpacked *u,
                              lookahead *ahead) {
    const size_t inputs = smaller(CHUNK, w->stored_inputs - first);
    if (is_integer(w->format)) {
        unpack_integers(w, w->data + panel * panel_bytes(w, w->stored_inputs), first, inputs, rows, u, ahead);
        return u;
    }
    if (w->format != BF12) return stored;
    if (!refills(w))
        unpack_bf12(w, stored, inputs, u->bytes, ahead);
    else if (!first)
        unpack_bf12(w, stored, inputs, u->bytes, &(lookahead){.at = (uintptr_t)stored}); /* the tiles do the prefetching */
    patch_exceptions(w, panel * ceil_div(w->stored_inputs, CHUNK) + first / CHUNK, u->bytes);
    return u->bytes;
}

/* One task: a panel, for one block of rows. */
static void multiply_panel(const void *job, size_t index, size_t thread) {
    const product *p = job;
    const matrix *w = p->weight;
    size_t panels = ceil_div(w->outputs, PANEL), panel = index % panels;
    size_t block_rows = ceil_div(p->rows, ceil_div(p->rows, BLOCK_ROWS));
    size_t first = index / panels * block_rows, rows = smaller(block_rows, p->rows - first);
    const arithmetic a = arithmetic_of(w, rows);
    size_t count = ceil_div(rows, tallest_tile(a)), height = rows / count, taller = rows % count;
    const size_t chunk_bytes = panel_bytes(w, 2 * CHUNK) / 2;
    const lookahead plan = plan_chunks(w, chunk_bytes, rows, count);
    _Alignas(64) float sums[BLOCK_ROWS * PANEL];
    unpacked unpacked;
    (void)thread;

    for (size_t r = 0; r < rows; r++)
        for (size_t c = 0; c < PANEL; c += LANES)
            store(sums + r * PANEL + c, w->bias ? load(w->bias + panel * PANEL + c) : splat(0));
    /* The instruction for bf16 pairs takes subnormals as 0, so the variants without it must too. */
    const bool flushes = is_bf16(w->format) && w->narrow_inputs;
    const uint64_t float_mode = flushes ? flush_subnormals() : 0;
    const uint8_t *start = w->data + panel * panel_bytes(w, w->stored_inputs);
    for (size_t k = 0; k < w->stored_inputs; k += CHUNK) {
        const uint8_t *stored = start + k / CHUNK * chunk_bytes;
        const size_t inputs = smaller(CHUNK, w->stored_inputs - k);
        const bool last = k + inputs == w->stored_inputs;
        const bool refill = refills(w) && !last;
        lookahead ahead = {((uintptr_t)stored + plan.at) / 128 * 128, plan.pace, plan.mode};
        const void *weights = read_chunk(w, panel, k, stored, rows, &unpacked, &ahead);
        const float *x = p->staged + staged_at(p->rows, first, k);
        for (size_t t = 0, r = 0, tall; r < rows; t++, r += tall, x += tall * CHUNK) {
            tall = inputs % 8 ? 1 : height + (t < taller);
            for (size_t i = 0; last && i < tall; i++) prefetch_result(p, first + r + i, panel);
            if (refill && r + tall == rows)
                refilling_tiles[a][tall - 1][ahead.mode](w, x, unpacked.bytes, stored + chunk_bytes, sums + r * PANEL, &ahead);
            else
                tiles[a][tall - 1][ahead.mode](w, x, weights, inputs, sums + r * PANEL, &ahead);
        }
    }
    if (flushes) restore_float_mode(float_mode);
    for (size_t r = 0; r < rows; r++) finish_row(p, first + r, panel, sums + r * PANEL);
}

INLINE size_t product_tasks(const product *p) { return ceil_div(p->rows, BLOCK_ROWS) * ceil_div(p->weight->outputs, PANEL); }

/* Computes `p` for the input `staged`, which it uses up. */
static void multiply(product p, float *staged) {
    if (needs_preparing(p.weight))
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
