/* A batch's rows, cut into the bands that attention works on, and their positions. */

enum { BAND_ROWS = 24 };

/* Up to BAND_ROWS consecutive rows of one span. A task is a band and a KV head. */
typedef struct {
    const span *span;
    size_t row, rows, slot; /* its first row in the batch, and that row's slot */
    size_t trunk;
    const int32_t *depths; /* of the span's nodes; 0 for a child of the trunk */
} band;

/* What the layers of one step share. */
typedef struct {
    size_t rows, band_count, band_rows, longest; /* longest: slots, in whole pages */
    band *bands;
    int32_t *depths;
} layout;

static size_t position_of(const band *b, size_t slot) {
    return slot < b->trunk ? slot : b->trunk + (size_t)b->depths[slot - b->trunk];
}

static void free_layout(layout *l) {
    free(l->bands);
    free(l->depths);
}

static bool lay_out(const batch *batch, layout *l) {
    size_t nodes = 0;
    for (size_t s = 0; s < batch->count; s++) nodes += batch->spans[s].nodes;
    *l = (layout){.rows = batch->rows,
                  .bands = malloc((batch->count + batch->rows / BAND_ROWS + 1) * sizeof(band)),
                  .depths = malloc((nodes + 1) * sizeof(int32_t))};
    if (!l->bands || !l->depths) return false;
    int32_t *depths = l->depths;
    for (size_t s = 0, row = 0; s < batch->count; s++) {
        const span *span = &batch->spans[s];
        size_t end = span->start + span->rows;
        for (size_t n = 0; n < span->nodes; n++) depths[n] = span->parents[n] < 0 ? 0 : depths[span->parents[n]] + 1;
        for (size_t r = 0; r < span->rows; r += BAND_ROWS) {
            size_t rows = smaller(BAND_ROWS, span->rows - r);
            l->bands[l->band_count++] = (band){span, row + r, rows, span->start + r, end - span->nodes, depths};
            if (rows > l->band_rows) l->band_rows = rows;
        }
        if (end > l->longest) l->longest = ceil_div(end, PAGE) * PAGE;
        depths += span->nodes;
        row += span->rows;
    }
    return true;
}

/* cos_sin[row] = the cosines and then the sines of the row's rotary angles. */
static void compute_cos_sin(const attention *a, const layout *l, float *cos_sin) {
    size_t half = a->rotary_pairs;
    for (const band *b = l->bands; b < l->bands + l->band_count; b++)
        for (size_t r = 0; r < b->rows; r++)
            for (size_t i = 0; i < half; i++) {
                double angle = (float)position_of(b, b->slot + r) * a->frequencies[i];
                float *entry = cos_sin + (b->row + r) * 2 * half + i;
                entry[0] = (float)cos(angle) * a->rotary_scale;
                entry[half] = (float)sin(angle) * a->rotary_scale;
            }
}
