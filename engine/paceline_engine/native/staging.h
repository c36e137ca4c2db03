/* Lays activations out for a product. */

enum { STAGED_ROWS = 8 };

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
    const matrix *weight; /* for prepare_rows */
} staging;

/* Stages x[width] as one of `rows` rows. */
static void stage_row(const float *x, size_t width, norm norm, float *staged, size_t rows, size_t row) {
    float factor = norm.weight ? inverse_rms(x, width, norm.epsilon) : 1;
    for (size_t first = 0; first < width; first += CHUNK) {
        float *restrict to = staged + staged_at(rows, row, first);
        size_t count = smaller(CHUNK, width - first);
        if (norm.weight)
            for (size_t i = 0; i < count; i++) to[i] = x[first + i] * factor * norm.weight[first + i];
        else
            memcpy(to, x + first, count * sizeof(float));
    }
}

static void stage_rows(const void *job, size_t index, size_t thread) {
    const staging *s = job;
    (void)thread;
    for (size_t row = index * STAGED_ROWS; row < smaller(s->rows, (index + 1) * STAGED_ROWS); row++)
        stage_row(s->x + row * s->width, s->width, s->norm, s->staged, s->rows, row);
}

static void stage(const float *x, size_t rows, size_t width, norm norm, float *staged) {
    parallel_for(stage_rows, &(staging){x, rows, width, norm, staged, NULL}, ceil_div(rows, STAGED_ROWS));
}

/* The room that a product's staged input needs. A reordered copy lies behind the original. */
static size_t input_floats(const matrix *weight, size_t rows) {
    return staged_floats(rows, weight->inputs) + (weight->order ? staged_floats(rows, weight->stored_inputs) : 0);
}

/* Where a product reads its input, once the staged rows are prepared. */
INLINE float *prepared(const matrix *weight, float *staged, size_t rows) {
    return staged + (weight->order ? staged_floats(rows, weight->inputs) : 0);
}

INLINE bool needs_preparing(const matrix *w) {
    return w->order || is_integer(w->format) || (is_bf16(w->format) && (w->narrow_inputs || w->stored_inputs % 2));
}

/* Puts a staged row in the weight's order, pads it with zeros, and rounds it. */
static void prepare_row(const matrix *weight, float *staged, size_t rows, size_t row) {
    float *to = prepared(weight, staged, rows);
    for (size_t i = 0; weight->order && i < weight->stored_inputs; i++) {
        int32_t from = weight->order[i];
        to[staged_at(rows, row, i)] = from < 0 ? 0 : staged[staged_at(rows, row, (size_t)from)];
    }
    for (size_t first = 0; first < weight->stored_inputs; first += CHUNK) {
        float *x = to + staged_at(rows, row, first);
        for (size_t i = weight->stored_inputs - first; i < CHUNK; i++) x[i] = 0;
        if (is_integer(weight->format))
            round_to_integers(weight, x);
        else if (is_bf16(weight->format) && weight->narrow_inputs)
            round_to_bf16(x);
    }
}

static void prepare_rows(const void *job, size_t index, size_t thread) {
    const staging *s = job;
    (void)thread;
    for (size_t row = index * STAGED_ROWS; row < smaller(s->rows, (index + 1) * STAGED_ROWS); row++)
        prepare_row(s->weight, s->staged, s->rows, row);
}
