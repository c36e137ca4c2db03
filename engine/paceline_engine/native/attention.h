/* Paged tree attention with grouped heads, windows, softcaps, sinks and output gates.
 *
 * Keys are stored transposed, so a score is one lane's sum over the head's dimensions, wherever its slot is.
 * Values are summed in slot order, and slots that a token cannot see weigh exactly 0; parents come before
 * their children, so that is position order. The softmax's denominator is striped by position, not by slot.
 * Together these give a tree's node the bits that plain decoding would. */

/* A thread holds the queries, results and scores of up to BAND_ROWS (row, head) pairs at a time.
 * Rows of scores are padded so that they do not all fall in the same cache sets. */
INLINE size_t score_stride(const layout *l) { return l->longest + STRIPE; }
static size_t attention_floats(const attention *a, const layout *l) {
    return smaller(BAND_ROWS, l->band_rows * (a->heads / a->kv_heads)) * (2 * a->head_size + score_stride(l));
}

/* out[rows][columns] += x[rows][steps] * the first `columns` of page[steps][width], a step at a time. */
typedef struct {
    const float *x;
    const uint8_t *page, *next; /* `next` is prefetched */
    float *out;
    size_t x_stride, out_stride, steps, width, columns;
    bool fresh; /* overwrite `out` instead of adding to it */
} page_product;

INLINE size_t page_tile(const format f, const size_t rows, const size_t vecs, const page_product *p, size_t column) {
    const size_t bytes = value_bytes(f);
    for (; column + vecs * LANES <= p->columns; column += vecs * LANES) {
        vec sums[TILE_ROWS][4];
        UNROLLED for (size_t r = 0; r < rows; r++)
            UNROLLED for (size_t v = 0; v < vecs; v++)
                sums[r][v] = p->fresh ? splat(0) : load(p->out + r * p->out_stride + column + v * LANES);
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

/* Turns the scores of slots [from, to), whole pages, into unnormalised weights for a head of the token in `slot`.
 * Returns their sum, with the sink's. */
static float weigh(const attention *a, const band *b, size_t slot, size_t head, size_t from, size_t to, float *scores) {
    if (a->softcap) apply_softcap(scores + from, to - from, a->softcap);
    size_t oldest = first_visible(a, position_of(b, slot));
    for (size_t s = from; s < smaller(oldest, b->trunk); s++) scores[s] = -INFINITY;
    for (size_t s = slot + 1; s < to; s++) scores[s] = -INFINITY;
    for (size_t s = slot, ancestor = slot; s >= b->trunk && s >= from; s--) {
        if (s != ancestor || position_of(b, s) < oldest) scores[s] = -INFINITY;
        if (s == ancestor) ancestor = b->trunk + (size_t)b->span->parents[s - b->trunk];
    }
    vec most = splat(greatest(scores + from, to - from));
    if (a->sinks) most = greater(splat(a->sinks[head]), most);
    for (size_t s = from; s < to; s += LANES) store(scores + s, exponential(load(scores + s) - most));

    vec sums[STRIPE_VECS] = {0};
    size_t s = from;
    for (; s + STRIPE <= smaller(b->trunk, to); s += STRIPE)
        UNROLLED for (int v = 0; v < STRIPE_VECS; v++) sums[v] += load(scores + s + v * LANES);
    float partial[STRIPE];
    memcpy(partial, sums, sizeof partial);
    for (; s <= slot; s++) partial[position_of(b, s) % STRIPE] += scores[s];
    return stripe_total(partial) + (a->sinks ? exponential(splat(a->sinks[head]) - most)[0] : 0);
}

/* Up to BAND_ROWS of a band's (row, head) pairs under one KV head, which attend together in four passes.
 * Any part of a pass can go to another thread without changing a bit: a score is a sum within one slot,
 * and a result within one dimension. */
typedef struct {
    const attending *job;
    const band *band;
    size_t kv_head, first, count;
    size_t from, end, to; /* the slots that they may see are [from, end); `from` and `to` start pages */
    float *queries, *results, *scores;
    float totals[BAND_ROWS];
} pair_set;

INLINE size_t group_size(const attention *a) { return a->heads / a->kv_heads; }
INLINE size_t pair_row(const pair_set *p, size_t i) { return (p->first + i) / group_size(p->job->layer); }
INLINE size_t pair_head(const pair_set *p, size_t i) {
    return p->kv_head * group_size(p->job->layer) + (p->first + i) % group_size(p->job->layer);
}
INLINE float *pair_query(const pair_set *p, size_t i) {
    return input_vector(p->job, p->band->row + pair_row(p, i), pair_head(p, i) * (p->job->layer->gated ? 2 : 1));
}

/* The pairs of a task from pair `first` on, in the scratch of thread `owner`. There may be none left. */
static pair_set pairs_of(const attending *job, size_t index, size_t first, size_t owner) {
    const attention *a = job->layer;
    const band *b = &job->layout->bands[index % job->layout->band_count];
    pair_set p = {.job = job, .band = b, .kv_head = index / job->layout->band_count, .first = first};
    if (first >= b->rows * group_size(a)) return p;
    p.count = smaller(BAND_ROWS, b->rows * group_size(a) - first);
    p.from = first_visible(a, smaller(b->slot + pair_row(&p, 0), b->trunk)) / PAGE * PAGE;
    p.end = b->slot + pair_row(&p, p.count - 1) + 1;
    p.to = ceil_div(p.end, PAGE) * PAGE;
    p.queries = job->scratch + owner * attention_floats(a, job->layout);
    p.results = p.queries + p.count * a->head_size;
    p.scores = p.results + p.count * a->head_size;
    return p;
}

static void prepare_query(const pair_set *p, size_t i) {
    const attention *a = p->job->layer;
    float *query = pair_query(p, i);
    normalise_and_rotate(p->job, p->band->row + pair_row(p, i), a->query_norm, query);
    for (size_t d = 0; d < a->head_size; d += LANES) store(p->queries + i * a->head_size + d, load(query + d) * splat(a->scale));
}

/* Scores the slots [from, to), whole pages. */
static void score_slots(const pair_set *p, size_t from, size_t to) {
    const attention *a = p->job->layer;
    size_t size = a->head_size, stride = score_stride(p->job->layout);
    for (size_t s = from; s < to; s += PAGE) {
        const uint8_t *next = s + PAGE < to ? a->keys + page_offset(a, p->band, p->kv_head, s + PAGE)
                                            : a->values + page_offset(a, p->band, p->kv_head, p->from);
        multiply_page(a->kv_format, p->count,
                      (page_product){p->queries, a->keys + page_offset(a, p->band, p->kv_head, s), next, p->scores + s,
                                     .x_stride = size, .out_stride = stride, .steps = size, .width = PAGE, .columns = PAGE,
                                     .fresh = true});
    }
}

static void weigh_pair(pair_set *p, size_t i) {
    p->totals[i] = weigh(p->job->layer, p->band, p->band->slot + pair_row(p, i), pair_head(p, i), p->from, p->to,
                         p->scores + i * score_stride(p->job->layout));
}

/* Writes the dimensions [from, to) of the results. Both are multiples of 16. */
static void sum_values(const pair_set *p, size_t from, size_t to) {
    const attention *a = p->job->layer;
    size_t size = a->head_size, skipped = from * value_bytes(a->kv_format);
    for (size_t s = p->from; s < p->end; s += PAGE) {
        const uint8_t *page = a->values + page_offset(a, p->band, p->kv_head, s);
        const uint8_t *next = s + PAGE < p->end ? a->values + page_offset(a, p->band, p->kv_head, s + PAGE)
                                                : a->keys + page_offset(a, p->band, (p->kv_head + 1) % a->kv_heads, p->from);
        multiply_page(a->kv_format, p->count,
                      (page_product){p->scores + s, page + skipped, next + skipped, p->results + from,
                                     .x_stride = score_stride(p->job->layout), .out_stride = size,
                                     .steps = smaller(PAGE, p->end - s), .width = size, .columns = to - from,
                                     .fresh = s == p->from});
    }
    for (size_t i = 0; i < p->count; i++) {
        float *out = p->job->out + ((p->band->row + pair_row(p, i)) * a->heads + pair_head(p, i)) * size;
        const float *gate = a->gated ? pair_query(p, i) + size : NULL;
        for (size_t d = from; d < to; d += LANES) {
            vec mean = load(p->results + i * size + d) / splat(p->totals[i]);
            if (gate) mean = times_sigmoid(mean, load(gate + d));
            store(out + d, mean);
        }
    }
}

static void attend_band(const void *job, size_t index, size_t thread) {
    pair_set p;
    for (size_t first = 0; (p = pairs_of(job, index, first, thread)).count; first += BAND_ROWS) {
        for (size_t i = 0; i < p.count; i++) prepare_query(&p, i);
        score_slots(&p, p.from, p.to);
        for (size_t i = 0; i < p.count; i++) weigh_pair(&p, i);
        sum_values(&p, 0, p.job->layer->head_size);
    }
}

/* With fewer tasks than threads, each pass is a job of its own, in which every set is cut into `parts`. */
typedef enum { PREPARE, SCORE, WEIGH, SUM } attention_pass;
typedef struct {
    pair_set *sets;
    size_t parts;
    attention_pass pass;
} split_attending;

static void attend_part(const void *context, size_t index, size_t thread) {
    const split_attending *job = context;
    pair_set *p = &job->sets[index / job->parts];
    size_t units = job->pass == SCORE ? (p->to - p->from) / PAGE : job->pass == SUM ? p->job->layer->head_size / 16 : p->count;
    size_t part = index % job->parts, from = units * part / job->parts, to = units * (part + 1) / job->parts;
    (void)thread;
    if (!p->count || from == to) return;
    switch (job->pass) {
    case PREPARE: for (size_t i = from; i < to; i++) prepare_query(p, i); break;
    case SCORE: score_slots(p, p->from + from * PAGE, p->from + to * PAGE); break;
    case WEIGH: for (size_t i = from; i < to; i++) weigh_pair(p, i); break;
    case SUM: sum_values(p, from * 16, to * 16); break;
    }
}

static void attend_in_parts(const attending *job, size_t tasks) {
    pair_set sets[MAX_THREADS];
    size_t parts = 1;
    while (tasks * parts % thread_count()) parts++; /* so that every thread gets as many */
    for (size_t first = 0; first < job->layout->band_rows * group_size(job->layer); first += BAND_ROWS) {
        for (size_t i = 0; i < tasks; i++) sets[i] = pairs_of(job, i, first, i);
        for (attention_pass pass = PREPARE; pass <= SUM; pass++)
            parallel_for(attend_part, &(split_attending){sets, parts, pass}, tasks * parts);
    }
}

/* Cutting a set up makes the threads meet three more times, which pays only if its scores take some work. */
enum { MIN_SPLIT_MULTIPLY_ADDS = 1 << 17 };

static void attend_layer(const attending *job) {
    const attention *a = job->layer;
    const layout *l = job->layout;
    size_t tasks = l->band_count * a->kv_heads, slots = a->window ? smaller(l->longest, a->window + PAGE) : l->longest;
    size_t work = smaller(BAND_ROWS, l->band_rows * group_size(a)) * slots * a->head_size;
    if (a->kv_source != SHARED_KV) parallel_for(cache_band, job, tasks);
    if (tasks < thread_count() && work >= MIN_SPLIT_MULTIPLY_ADDS)
        attend_in_parts(job, tasks);
    else
        parallel_for(attend_band, job, tasks);
}

static bool attend(const attention *layer, const batch *batch, float *qkv, float *out) {
    layout l;
    bool ready = lay_out(batch, &l);
    float *scratch = allocate_floats(thread_count() * attention_floats(layer, &l));
    float *cos_sin = allocate_floats(batch->rows * layer->head_size);
    ready = ready && scratch && cos_sin;
    if (ready) {
        compute_cos_sin(layer, &l, cos_sin);
        attend_layer(&(attending){layer, &l, cos_sin, qkv, out, scratch});
    }
    free(cos_sin);
    free(scratch);
    free_layout(&l);
    return ready;
}
