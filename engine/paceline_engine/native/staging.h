/* Lays activations out for a product. */

enum { STAGED_ROWS = 8, SCALE_AT = CHUNK / 2, SUMS_AT = SCALE_AT + 1 };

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

typedef int16_t shorts __attribute__((vector_size(sizeof(vec) / 2)));

/* For integer weights: turns each staged chunk into CHUNK int16 values, their float scale, and if the weight
 * has zeros, each group's int32 sum. With 8 bits of weight and 7 of CHUNK,
 * 15 bits of input cannot overflow an int32 sum. */
static void round_row(const matrix *weight, float *staged, size_t rows, size_t row) {
    for (size_t first = 0; first < weight->stored_inputs; first += CHUNK) {
        float *x = staged + staged_at(rows, row, first);
        for (size_t i = weight->stored_inputs - first; i < CHUNK; i++) x[i] = 0;
        vec peak = splat(1e-30f);
        for (size_t i = 0; i < CHUNK; i += LANES) /* a NaN becomes an infinite scale */
            peak = greater(lesser((vec)((uvec)load(x + i) & 0x7fffffffu), splat(INFINITY)), peak);
        float scale = greatest_lane(peak) / INT16_MAX;
        int16_t values[CHUNK];
        for (size_t i = 0; i < CHUNK; i += LANES) {
            vec shifted = multiply_add(load(x + i), splat(1 / scale), splat(ROUNDER));
            shorts rounded = __builtin_convertvector((ivec)shifted, shorts);
            memcpy(values + i, &rounded, sizeof rounded);
        }
        memcpy(x, values, sizeof values);
        x[SCALE_AT] = scale;
        for (size_t group = weight->group, g = 0; weight->zeros && g < CHUNK / group; g++) {
            int32_t sum = 0;
            for (size_t i = 0; i < group; i++) sum += values[g * group + i];
            memcpy(x + SUMS_AT + g, &sum, sizeof sum);
        }
    }
}

/* The room that a product's staged input needs. A reordered copy lies behind the original. */
static size_t input_floats(const matrix *weight, size_t rows) {
    return staged_floats(rows, weight->inputs) + (weight->order ? staged_floats(rows, weight->stored_inputs) : 0);
}

/* Where a product reads its input, once the staged rows are prepared. */
INLINE float *prepared(const matrix *weight, float *staged, size_t rows) {
    return staged + (weight->order ? staged_floats(rows, weight->inputs) : 0);
}

/* Puts a staged row in the weight's order, and rounds it if the weight is of integers. */
static void prepare_row(const matrix *weight, float *staged, size_t rows, size_t row) {
    float *to = prepared(weight, staged, rows);
    for (size_t i = 0; weight->order && i < weight->stored_inputs; i++) {
        int32_t from = weight->order[i];
        to[staged_at(rows, row, i)] = from < 0 ? 0 : staged[staged_at(rows, row, (size_t)from)];
    }
    if (is_integer(weight->format)) round_row(weight, to, rows, row);
}

static void prepare_rows(const void *job, size_t index, size_t thread) {
    const staging *s = job;
    (void)thread;
    for (size_t row = index * STAGED_ROWS; row < smaller(s->rows, (index + 1) * STAGED_ROWS); row++)
        prepare_row(s->weight, s->staged, s->rows, row);
}
