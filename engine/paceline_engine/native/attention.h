/* Paged tree attention with grouped heads and windows.
 *
 * Keys are stored transposed, so a score is one lane's sum over the head's dimensions, wherever its slot is.
 * Values are summed in slot order, and slots that a token cannot see weigh exactly 0; parents come before
 * their children, so that is position order. The softmax's denominator is striped by position, not by slot.
 * Together these give a tree's node the bits that plain decoding would. */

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
    size_t half = a->head_size / 2;
    for (const band *b = l->bands; b < l->bands + l->band_count; b++)
        for (size_t r = 0; r < b->rows; r++)
            for (size_t i = 0; i < half; i++) {
                double angle = (float)position_of(b, b->slot + r) * a->frequencies[i];
                float *entry = cos_sin + (b->row + r) * a->head_size + i;
                entry[0] = (float)cos(angle) * a->rotary_scale;
                entry[half] = (float)sin(angle) * a->rotary_scale;
            }
}

typedef struct {
    const attention *layer;
    const layout *layout;
    const float *cos_sin;
    float *qkv, *out;
    float *scratch; /* attention_floats() for each thread */
} attending;

/* A thread holds the queries, results and scores of up to BAND_ROWS (row, head) pairs at a time.
 * Rows of scores are padded so that they do not all fall in the same cache sets. */
INLINE size_t score_stride(const layout *l) { return l->longest + STRIPE; }
static size_t attention_floats(const attention *a, const layout *l) {
    return smaller(BAND_ROWS, l->band_rows * (a->heads / a->kv_heads)) * (2 * a->head_size + score_stride(l));
}

INLINE float *head_of(const attending *job, size_t row, size_t head) {
    const attention *a = job->layer;
    return job->qkv + (row * (a->heads + 2 * a->kv_heads) + head) * a->head_size;
}

INLINE size_t page_offset(const attention *a, const band *b, size_t kv_head, size_t slot) {
    return (kv_head * a->pages + (size_t)b->span->pages[slot / PAGE]) * PAGE * a->head_size * value_bytes(a->kv_format);
}

static void normalise_and_rotate(const attending *job, size_t row, norm norm, float *restrict x) {
    size_t size = job->layer->head_size, half = size / 2;
    if (norm.weight) {
        float factor = inverse_rms(x, size, norm.epsilon);
        for (size_t i = 0; i < size; i++) x[i] = x[i] * factor * norm.weight[i];
    }
    if (!job->layer->frequencies) return;
    const float *cos_sin = job->cos_sin + row * size;
    size_t i = 0;
    for (; i + LANES <= half; i += LANES) {
        vec a = load(x + i), b = load(x + half + i), cosine = load(cos_sin + i), sine = load(cos_sin + half + i);
        store(x + i, a * cosine - b * sine);
        store(x + half + i, b * cosine + a * sine);
    }
    for (; i < half; i++) { /* half a head may end in the middle of a vector */
        float a = x[i], b = x[half + i], cosine = cos_sin[i], sine = cos_sin[half + i];
        x[i] = a * cosine - b * sine;
        x[half + i] = b * cosine + a * sine;
    }
}

/* The nearest E4M3, ties to even. `x` is at most 448 in size. */
INLINE uint8_t to_fp8(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    uint32_t size = bits & 0x7fffffffu, normal = ((size + 0x7ffff + (size >> 20 & 1)) >> 20) - (120 << 3);
    return (uint8_t)((bits >> 24 & 0x80) | (fabsf(x) < 0x1p-6f ? (uint32_t)rintf(fabsf(x) * 512) : normal));
}

INLINE vec load_cached(format f, const uint8_t *p) {
    if (f == FP8) return load_fp8(p) * splat(256);
    return f == FP16 ? load_fp16(p) : load(p);
}

/* Stored values are kept finite: a slot with weight 0 must add nothing. */
INLINE void cache_head(const attention *a, const float *x, uint8_t *page, size_t first, const size_t stride) {
    vec limit = splat(a->kv_format == FP8 ? 448 : a->kv_format == FP16 ? 65504 : FLT_MAX);
    for (size_t d = 0; d < a->head_size; d += LANES) {
        vec finite = lesser(greater(load(x + d), -limit), limit);
        if (a->kv_format == FP8) {
            for (size_t i = 0; i < LANES; i++) page[first + (d + i) * stride] = to_fp8(finite[i]);
        } else if (a->kv_format == FP16) {
            uint16_t halves[LANES];
            store_fp16(halves, finite);
            for (size_t i = 0; i < LANES; i++) ((uint16_t *)page)[first + (d + i) * stride] = halves[i];
        } else {
            for (size_t i = 0; i < LANES; i++) ((float *)page)[first + (d + i) * stride] = finite[i];
        }
    }
}

static void cache_band(const void *context, size_t index, size_t thread) {
    const attending *job = context;
    const attention *a = job->layer;
    const band *b = &job->layout->bands[index % job->layout->band_count];
    size_t kv_head = index / job->layout->band_count;
    (void)thread;
    for (size_t r = 0; r < b->rows; r++) {
        size_t row = b->row + r, slot = b->slot + r, page = page_offset(a, b, kv_head, slot);
        float *key = head_of(job, row, a->heads + kv_head);
        normalise_and_rotate(job, row, a->key_norm, key);
        cache_head(a, key, a->keys + page, slot % PAGE, PAGE);
        cache_head(a, key + a->kv_heads * a->head_size, a->values + page, slot % PAGE * a->head_size, 1);
    }
}

/* out[rows][width] += x[rows][steps] * page[steps][width], a step at a time. */
typedef struct {
    const float *x;
    const uint8_t *page, *next; /* `next` is prefetched */
    float *out;
    size_t x_stride, out_stride, steps, width;
} page_product;

INLINE size_t page_tile(const format f, const size_t rows, const size_t vecs, const page_product *p, size_t column) {
    const size_t bytes = value_bytes(f);
    for (; column + vecs * LANES <= p->width; column += vecs * LANES) {
        vec sums[TILE_ROWS][4];
        UNROLLED for (size_t r = 0; r < rows; r++)
            UNROLLED for (size_t v = 0; v < vecs; v++) sums[r][v] = load(p->out + r * p->out_stride + column + v * LANES);
        for (size_t k = 0, at = column * bytes; k < p->steps; k++, at += p->width * bytes) {
            UNROLLED for (size_t i = 0; i < vecs * LANES * bytes; i += 64) __builtin_prefetch(p->next + at + i);
            vec stored[4];
            UNROLLED for (size_t v = 0; v < vecs; v++) stored[v] = load_cached(f, p->page + at + v * LANES * bytes);
            UNROLLED for (size_t r = 0; r < rows; r++) {
                vec x = splat(p->x[r * p->x_stride + k]);
                UNROLLED for (size_t v = 0; v < vecs; v++) sums[r][v] = multiply_add(x, stored[v], sums[r][v]);
            }
        }
        UNROLLED for (size_t r = 0; r < rows; r++)
            UNROLLED for (size_t v = 0; v < vecs; v++) store(p->out + r * p->out_stride + column + v * LANES, sums[r][v]);
    }
    return column;
}

INLINE void page_rows(const format f, const size_t rows, const page_product *p) {
    size_t column = rows * 4 <= ACCUMULATORS ? page_tile(f, rows, 4, p, 0) : 0;
    column = page_tile(f, rows, 2, p, column);
    if (LANES == 16) page_tile(f, rows, 1, p, column);
}

static void multiply_page(format f, size_t rows, page_product p) {
    for (size_t r = 0; r < rows; r += TILE_ROWS) {
        page_product part = p;
        part.x += r * p.x_stride, part.out += r * p.out_stride;
        switch (smaller(TILE_ROWS, rows - r)) {
#define ROWS(n) case n: f == FP16 ? page_rows(FP16, n, &part) : f == FP8 ? page_rows(FP8, n, &part) : page_rows(FP32, n, &part); break;
            ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6)
        }
    }
}

static size_t first_visible(const attention *a, size_t position) {
    return a->window && position >= a->window ? position + 1 - a->window : 0;
}

/* Turns the scores of slots [from, to), whole pages, into unnormalised weights for the token in `slot`.
 * Returns their sum. */
static float weigh(const attention *a, const band *b, size_t slot, size_t from, size_t to, float *scores) {
    size_t oldest = first_visible(a, position_of(b, slot));
    for (size_t s = from; s < smaller(oldest, b->trunk); s++) scores[s] = -INFINITY;
    for (size_t s = slot + 1; s < to; s++) scores[s] = -INFINITY;
    for (size_t s = slot, ancestor = slot; s >= b->trunk && s >= from; s--) {
        if (s != ancestor || position_of(b, s) < oldest) scores[s] = -INFINITY;
        if (s == ancestor) ancestor = b->trunk + (size_t)b->span->parents[s - b->trunk];
    }
    vec most = splat(greatest(scores + from, to - from));
    for (size_t s = from; s < to; s += LANES) store(scores + s, exponential(load(scores + s) - most));

    vec sums[STRIPE_VECS] = {0};
    size_t s = from;
    for (; s + STRIPE <= smaller(b->trunk, to); s += STRIPE)
        UNROLLED for (int v = 0; v < STRIPE_VECS; v++) sums[v] += load(scores + s + v * LANES);
    float partial[STRIPE];
    memcpy(partial, sums, sizeof partial);
    for (; s <= slot; s++) partial[position_of(b, s) % STRIPE] += scores[s];
    return stripe_total(partial);
}

/* Attends for `count` of the band's (row, head) pairs under one KV head, from pair `first`. */
static void attend_pairs(const attending *job, const band *b, size_t kv_head, size_t first, size_t count, float *scratch) {
    const attention *a = job->layer;
    size_t group = a->heads / a->kv_heads, size = a->head_size, stride = score_stride(job->layout);
    float *queries = scratch, *results = queries + count * size, *scores = results + count * size;
    float totals[BAND_ROWS];
    size_t from = first_visible(a, smaller(b->slot + first / group, b->trunk)) / PAGE * PAGE;
    size_t end = b->slot + (first + count - 1) / group + 1, to = ceil_div(end, PAGE) * PAGE;

    for (size_t i = 0; i < count; i++) {
        size_t row = b->row + (first + i) / group;
        float *query = head_of(job, row, kv_head * group + (first + i) % group);
        normalise_and_rotate(job, row, a->query_norm, query);
        for (size_t d = 0; d < size; d += LANES) store(queries + i * size + d, load(query + d) * splat(a->scale));
        memset(scores + i * stride + from, 0, (to - from) * sizeof(float));
    }
    for (size_t s = from; s < end; s += PAGE) {
        const uint8_t *next = s + PAGE < end ? a->keys + page_offset(a, b, kv_head, s + PAGE)
                                             : a->values + page_offset(a, b, kv_head, from);
        multiply_page(a->kv_format, count,
                      (page_product){queries, a->keys + page_offset(a, b, kv_head, s), next, scores + s,
                                     .x_stride = size, .out_stride = stride, .steps = size, .width = PAGE});
    }
    for (size_t i = 0; i < count; i++) totals[i] = weigh(a, b, b->slot + (first + i) / group, from, to, scores + i * stride);
    memset(results, 0, count * size * sizeof(float));
    for (size_t s = from; s < end; s += PAGE) {
        const uint8_t *next = s + PAGE < end ? a->values + page_offset(a, b, kv_head, s + PAGE)
                                             : a->keys + page_offset(a, b, (kv_head + 1) % a->kv_heads, from);
        multiply_page(a->kv_format, count,
                      (page_product){scores + s, a->values + page_offset(a, b, kv_head, s), next, results,
                                     .x_stride = stride, .out_stride = size, .steps = smaller(PAGE, end - s), .width = size});
    }
    for (size_t i = 0; i < count; i++) {
        float *out = job->out + ((b->row + (first + i) / group) * a->heads + kv_head * group + (first + i) % group) * size;
        for (size_t d = 0; d < size; d += LANES) store(out + d, load(results + i * size + d) / splat(totals[i]));
    }
}

static void attend_band(const void *context, size_t index, size_t thread) {
    const attending *job = context;
    const band *b = &job->layout->bands[index % job->layout->band_count];
    size_t pairs = b->rows * (job->layer->heads / job->layer->kv_heads);
    for (size_t first = 0; first < pairs; first += BAND_ROWS)
        attend_pairs(job, b, index / job->layout->band_count, first, smaller(BAND_ROWS, pairs - first),
                     job->scratch + thread * attention_floats(job->layer, job->layout));
}

static void attend_layer(const attending *job) {
    size_t tasks = job->layout->band_count * job->layer->kv_heads;
    parallel_for(cache_band, job, tasks);
    parallel_for(attend_band, job, tasks);
}

static bool attend(const attention *layer, const batch *batch, float *qkv, float *out) {
    layout l;
    bool ready = lay_out(batch, &l);
    float *scratch = allocate_floats(thread_count() * attention_floats(layer, &l));
    float *cos_sin = allocate_floats(batch->rows * layer->head_size);
    ready = ready && scratch && cos_sin;
    if (ready) {
        if (layer->frequencies) compute_cos_sin(layer, &l, cos_sin);
        attend_layer(&(attending){layer, &l, cos_sin, qkv, out, scratch});
    }
    free(cos_sin);
    free(scratch);
    free_layout(&l);
    return ready;
}
