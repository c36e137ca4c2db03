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
    const matrix *weight; /* for the later passes */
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
    parallel_for(stage_rows, &(staging){x, rows, width, norm, staged, NULL}, ceil_div(rows, STAGED_ROWS));
}

/* Stages the staged rows `x` again, in the weight's order. */
static void reorder_rows(const void *job, size_t index, size_t thread) {
    const staging *s = job;
    (void)thread;
    for (size_t row = index * STAGED_ROWS; row < smaller(s->rows, (index + 1) * STAGED_ROWS); row++)
        for (size_t i = 0; i < s->width; i++) {
            int32_t from = s->weight->order[i];
            s->staged[staged_at(s->rows, row, i)] = from < 0 ? 0 : s->x[staged_at(s->rows, row, (size_t)from)];
        }
}

typedef int16_t shorts __attribute__((vector_size(sizeof(vec) / 2)));

/* For integer weights: turns each staged chunk into CHUNK int16 values, their float scale, and if the weight
 * has zeros, each group's int32 sum. With 8 bits of weight and 7 of CHUNK,
 * 15 bits of input cannot overflow an int32 sum. */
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
            int16_t values[CHUNK];
            for (size_t i = 0; i < CHUNK; i += LANES) {
                vec shifted = multiply_add(load(x + i), splat(1 / scale), splat(ROUNDER));
                shorts rounded = __builtin_convertvector((ivec)shifted, shorts);
                memcpy(values + i, &rounded, sizeof rounded);
            }
            memcpy(x, values, sizeof values);
            x[SCALE_AT] = scale;
            for (size_t group = s->weight->group, g = 0; s->weight->zeros && g < CHUNK / group; g++) {
                int32_t sum = 0;
                for (size_t i = 0; i < group; i++) sum += values[g * group + i];
                memcpy(x + SUMS_AT + g, &sum, sizeof sum);
            }
        }
}
