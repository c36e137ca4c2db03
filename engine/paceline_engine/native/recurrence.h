/* Recurrent layers over trees: a causal convolution, and then the delta rule or Mamba-2.
 *
 * A token takes the same arithmetic in a prompt, in a tree and when it is replayed, so it always gets the same bits.
 * A matrix's columns do not interact. So it is stored in strips that fit the L1 cache, and a strip goes through all
 * of a span's tokens before the next one starts. A tree is walked depth first, with a copy of the strip at each fork. */

enum { WIDEST_STRIP = 32 };

/* One span's tokens: those that the source kept, and then its rows. The last of them are the tree. */
typedef struct {
    const span *span;
    size_t row;           /* its first row in the batch */
    size_t first, tokens; /* among all the step's tokens */
    size_t trunk;         /* how many of its tokens come before the tree */
    size_t copies;        /* its first row of `recurring.copies` */
    uint32_t needed;      /* a bit for each node that is new, or above a new one */
} lineage;

typedef struct {
    const recurrence *layer;
    const float *inputs; /* [rows][stride] */
    size_t stride;
    float *out;
    lineage *lineages;
    float *copies;    /* [rows][input size]: each source's history and kept inputs, which its target may overwrite */
    float *activated; /* [tokens][channels, then each head's decay, then each head's strength] */
    float *strips;    /* for each thread, a strip for each level of forks */
} recurring;

INLINE size_t activated_size(const recurrence *r) { return r->channels + 2 * r->heads; }
INLINE size_t strip_floats(const recurrence *r) { return r->key_size * WIDEST_STRIP; }

/* The input of a span's token. Negative tokens are the source's history. */
static const float *input_of(const recurring *job, const lineage *l, ptrdiff_t token) {
    ptrdiff_t kept = (ptrdiff_t)l->span->kept_count;
    if (token >= kept) return job->inputs + (l->row + (size_t)(token - kept)) * job->stride;
    return job->copies + (size_t)((ptrdiff_t)(l->copies + job->layer->taps - 1) + token) * recurrent_inputs(job->layer);
}

/* How many of the span's tokens come before a position of its trunk. */
INLINE size_t tokens_before(const lineage *l, int32_t position) {
    return (size_t)position + l->span->kept_count - l->span->start;
}

static void store_history(const recurring *job, const lineage *l, int32_t state, size_t tokens) {
    const recurrence *r = job->layer;
    for (size_t tap = 0; tap + 1 < r->taps; tap++)
        memcpy(r->history + ((size_t)state * (r->taps - 1) + tap) * r->channels,
               input_of(job, l, (ptrdiff_t)(tokens + tap + 1) - (ptrdiff_t)r->taps), r->channels * sizeof(float));
}

/* Reads and writes all of a span's states but the matrices. */
static void carry_inputs(const void *context, size_t index, size_t thread) {
    const recurring *job = context;
    const recurrence *r = job->layer;
    const lineage *l = &job->lineages[index];
    const span *s = l->span;
    size_t size = recurrent_inputs(r), source = (size_t)s->source;
    float *copy = job->copies + l->copies * size;
    (void)thread;
    for (size_t tap = 0; tap + 1 < r->taps; tap++, copy += size)
        if (s->source == NO_STATE)
            memset(copy, 0, r->channels * sizeof(float));
        else
            memcpy(copy, r->history + (source * (r->taps - 1) + tap) * r->channels, r->channels * sizeof(float));
    for (size_t i = 0; i < s->kept_count; i++, copy += size)
        memcpy(copy, r->inputs + (source * STATE_NODES + (size_t)s->kept[i]) * size, size * sizeof(float));

    for (size_t i = 0; i < s->save_count; i++) store_history(job, l, s->saves[2 * i + 1], tokens_before(l, s->saves[2 * i]));
    if (s->target == NO_STATE) return;
    store_history(job, l, s->target, l->trunk);
    for (size_t node = 0; node < s->nodes; node++)
        memcpy(r->inputs + ((size_t)s->target * STATE_NODES + node) * size, input_of(job, l, (ptrdiff_t)(l->trunk + node)),
               size * sizeof(float));
}

/* ln(1 + e^x). The last factor corrects for the rounding of the sum. */
static float softplus(float x) {
    if (x > 20) return x;
    float power = exponential(splat(x))[0], sum = 1 + power;
    return sum == 1 ? power : logarithm(splat(sum))[0] * (power / (sum - 1));
}

static void activate_heads(const recurrence *r, const float *gates, float *activated) {
    for (size_t head = 0; r->delta && head < 2 * r->key_heads; head++) {
        float *x = activated + head * r->key_size, size = (float)r->key_size;
        float factor = inverse_rms(x, r->key_size, 1e-6f / size) / (head < r->key_heads ? size : sqrtf(size));
        for (size_t d = 0; d < r->key_size; d += LANES) store(x + d, load(x + d) * splat(factor));
    }
    for (size_t head = 0; head < r->heads; head++) {
        float step = softplus(gates[head] + r->step_bias[head]);
        step = step < r->least_step ? r->least_step : step > r->most_step ? r->most_step : step;
        activated[r->channels + head] = exponential(splat(r->rate[head] * step))[0];
        activated[r->channels + r->heads + head] =
            r->delta ? times_sigmoid(splat(1), splat(gates[r->heads + head]))[0] : step;
    }
}

static void convolve_token(const void *context, size_t index, size_t thread) {
    const recurring *job = context;
    const recurrence *r = job->layer;
    const lineage *l = job->lineages;
    (void)thread;
    while (index >= l->first + l->tokens) l++;
    size_t own = index - l->first, kept = l->span->kept_count;
    if (own < kept && (!r->heads || (own >= l->trunk && !(l->needed >> (own - l->trunk) & 1)))) return;

    const float *taps[MAX_TAPS];
    ptrdiff_t token = (ptrdiff_t)own, trunk = (ptrdiff_t)l->trunk;
    for (size_t tap = r->taps; tap--;) {
        taps[tap] = input_of(job, l, token);
        token = token < trunk ? token - 1 : trunk + l->span->parents[token - trunk];
    }
    float *out = r->heads ? job->activated + index * activated_size(r) : job->out + (l->row + own - kept) * r->channels;
    for (size_t c = 0; c < r->channels; c += LANES) {
        vec sum = load(r->bias + c);
        for (size_t tap = 0; tap < r->taps; tap++)
            sum = multiply_add(load(taps[tap] + c), load(r->kernel + tap * r->channels + c), sum);
        store(out + c, r->heads ? times_sigmoid(sum, sum) : sum);
    }
    if (r->heads) activate_heads(r, input_of(job, l, (ptrdiff_t)own) + r->channels, out);
}

/* Some columns of one head's matrix, as [key_size][width]. */
typedef struct {
    const recurring *job;
    const lineage *lineage;
    size_t head, column, width;
} strip;

INLINE void advance_columns(const size_t vecs, const strip *s, size_t token, const float *from, float *to) {
    const recurrence *r = s->job->layer;
    const lineage *l = s->lineage;
    const size_t size = r->key_size, keys = r->key_heads * size, column = s->head * r->value_size + s->column;
    const float *activated = s->job->activated + (l->first + token) * activated_size(r);
    const float *query = activated + s->head / (r->heads / r->key_heads) * size, *key = query + keys;
    const float *value = activated + 2 * keys + column;
    const vec decay = splat(activated[r->channels + s->head]), strength = splat(activated[r->channels + r->heads + s->head]);

    vec written[WIDEST_STRIP / LANES], sums[WIDEST_STRIP / LANES];
    UNROLLED for (size_t v = 0; v < vecs; v++) sums[v] = splat(0);
    for (size_t k = 0, count = r->delta ? size : 0; k < count; k++)
        UNROLLED for (size_t v = 0; v < vecs; v++) sums[v] = multiply_add(splat(key[k]), load(from + (k * vecs + v) * LANES), sums[v]);
    UNROLLED for (size_t v = 0; v < vecs; v++) {
        written[v] = (load(value + v * LANES) - decay * sums[v]) * strength;
        sums[v] = load(value + v * LANES) * splat(r->skip[s->head]);
    }
    for (size_t k = 0; k < size; k++) {
        const vec one_key = splat(key[k]), one_query = splat(query[k]);
        UNROLLED for (size_t v = 0; v < vecs; v++) {
            vec next = multiply_add(one_key, written[v], decay * load(from + (k * vecs + v) * LANES));
            store(to + (k * vecs + v) * LANES, next);
            sums[v] = multiply_add(one_query, next, sums[v]);
        }
    }
    if (token < l->span->kept_count) return;
    float *out = s->job->out + (l->row + token - l->span->kept_count) * r->heads * r->value_size + column;
    UNROLLED for (size_t v = 0; v < vecs; v++) store(out + v * LANES, sums[v]);
}

/* Takes a strip through one token. `from` and `to` may be the same. */
static void advance(const strip *s, size_t token, const float *from, float *to) {
    if (s->width == WIDEST_STRIP)
        advance_columns(WIDEST_STRIP / LANES, s, token, from, to);
    else
        advance_columns(STRIPE_VECS, s, token, from, to);
}

/* Visits the nodes under `parent`, whose strip is `state`. Its last child overwrites that. */
static void visit(const strip *s, int32_t parent, float *state) {
    const lineage *l = s->lineage;
    int32_t last = -1;
    for (int32_t node = parent + 1; node < (int32_t)l->span->nodes; node++) {
        if (l->span->parents[node] != parent || !(l->needed >> node & 1)) continue;
        if (last >= 0) {
            float *fork = state + strip_floats(s->job->layer);
            advance(s, l->trunk + (size_t)last, state, fork);
            visit(s, last, fork);
        }
        last = node;
    }
    if (last < 0) return;
    advance(s, l->trunk + (size_t)last, state, state);
    visit(s, last, state);
}

static float *strip_in(const strip *s, int32_t state) {
    const recurrence *r = s->job->layer;
    return r->matrices + (((size_t)state * r->heads + s->head) * r->value_size + s->column) * r->key_size;
}

static void scan_strip(const strip *s, float *state) {
    const span *span = s->lineage->span;
    size_t bytes = s->job->layer->key_size * s->width * sizeof(float), save = 0;
    if (span->source == NO_STATE)
        memset(state, 0, bytes);
    else
        memcpy(state, strip_in(s, span->source), bytes);
    for (size_t token = 0; token < s->lineage->trunk; token++) {
        advance(s, token, state, state);
        if (save < span->save_count && tokens_before(s->lineage, span->saves[2 * save]) == token + 1)
            memcpy(strip_in(s, span->saves[2 * save++ + 1]), state, bytes);
    }
    if (span->target != NO_STATE && (s->lineage->trunk || span->target != span->source))
        memcpy(strip_in(s, span->target), state, bytes);
    visit(s, -1, state);
}

/* A fork needs two nodes, and the root has a strip too. */
enum { STRIP_LEVELS = STATE_NODES / 2 + 1 };

static void scan_head(const void *context, size_t index, size_t thread) {
    const recurring *job = context;
    const recurrence *r = job->layer;
    strip s = {job, &job->lineages[index / r->heads], index % r->heads, 0, r->value_size % WIDEST_STRIP ? STRIPE : WIDEST_STRIP};
    for (; s.column < r->value_size; s.column += s.width) scan_strip(&s, job->strips + thread * STRIP_LEVELS * strip_floats(r));
    for (size_t row = s.lineage->row; r->norm.weight && row < s.lineage->row + s.lineage->span->rows; row++) {
        float *x = job->out + (row * r->heads + s.head) * r->value_size;
        const float *gate = job->inputs + row * job->stride + recurrent_inputs(r) + s.head * r->value_size;
        vec factor = splat(inverse_rms(x, r->value_size, r->norm.epsilon));
        for (size_t d = 0; d < r->value_size; d += LANES)
            store(x + d, load(x + d) * factor * load(r->norm.weight + d) * times_sigmoid(load(gate + d), load(gate + d)));
    }
}

static uint32_t needed_nodes(const span *s) {
    uint32_t needed = 0;
    for (size_t node = s->nodes; node--;)
        if (node + s->rows >= s->nodes || needed >> node & 1)
            needed |= 1u << node | (s->parents[node] < 0 ? 0 : 1u << s->parents[node]);
    return needed;
}

static bool recur(const recurrence *layer, const batch *batch, const float *inputs, float *out) {
    recurring job = {.layer = layer, .inputs = inputs, .stride = recurrent_row(layer), .out = out,
                     .lineages = malloc((batch->count + 1) * sizeof(lineage))};
    size_t tokens = 0, copies = 0;
    for (size_t i = 0, row = 0; job.lineages && i < batch->count; i++) {
        const span *s = &batch->spans[i];
        size_t own = s->kept_count + s->rows;
        job.lineages[i] = (lineage){s, row, tokens, own, own - s->nodes, copies, needed_nodes(s)};
        row += s->rows, tokens += own, copies += layer->taps - 1 + s->kept_count;
    }
    job.copies = allocate_floats(copies * recurrent_inputs(layer));
    job.activated = allocate_floats(layer->heads ? tokens * activated_size(layer) : 0);
    job.strips = allocate_floats(thread_count() * STRIP_LEVELS * strip_floats(layer));
    bool ready = job.lineages && job.copies && job.activated && job.strips;
    if (ready) {
        parallel_for(carry_inputs, &job, batch->count);
        parallel_for(convolve_token, &job, tokens);
        parallel_for(scan_head, &job, batch->count * layer->heads);
    }
    free(job.strips);
    free(job.activated);
    free(job.copies);
    free(job.lineages);
    return ready;
}
