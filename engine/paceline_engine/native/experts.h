/* A mixture of experts.
 *
 * The rows' choices are sorted by expert, so that each chosen expert is read once
 * for all its rows, and the panels of all chosen experts make one job. A row sums its choices best first and the
 * shared expert last, whatever else is in the batch. */

typedef struct {
    size_t expert;
    size_t place; /* among the expert's rows */
    float weight;
} choice;

typedef enum { UP, DOWN } expert_pass;

/* An expert's two products in one step. */
typedef struct {
    size_t rows;
    float *staged[2];
    product products[2];
    size_t first_task[2];
} expert_work;

typedef struct {
    const mixture *mixture;
    const float *hidden;
    size_t rows;
    norm norm;
    float *inputs, *inner; /* staged; the experts' results replace `inputs` */
    float *logits;         /* [rows][router.outputs] */
    choice *choices;    /* [rows][choices_per_row] */
    expert_work *work;     /* for each expert, the shared one too */
    float *out;
    expert_pass pass;
} mixing;

INLINE size_t choices_per_row(const mixture *m) { return m->top_k + m->shared; }

/* The room for `rows` rows' choices in the input of a pass. */
static size_t mixture_floats(const mixture *m, size_t rows, expert_pass pass) {
    size_t routed = 0, shared = 0;
    for (size_t e = 0; e < m->count + m->shared; e++)
        grow(e < m->count ? &routed : &shared, input_floats(pass == UP ? &m->experts[e].up : &m->experts[e].down, rows));
    return m->top_k * routed + shared;
}

/* Marks and returns the greatest key that is not marked yet. The lowest index wins a tie. */
static size_t take_best(const float *keys, bool *taken, size_t count) {
    size_t best = 0;
    while (taken[best]) best++;
    for (size_t i = best + 1; i < count; i++)
        if (keys[i] > keys[best] && !taken[i]) best = i;
    taken[best] = true;
    return best;
}

/* Marks the experts of all but the best groups. A group counts as the sum of its two greatest keys. */
static void exclude_groups(const mixture *m, const float *keys, bool *taken) {
    size_t size = m->count / m->groups;
    float sums[MAX_EXPERTS / 2];
    bool kept[MAX_EXPERTS / 2] = {0};
    for (size_t g = 0, at = 0; g < m->groups; g++, at += size) {
        sums[g] = keys[at + take_best(keys + at, taken + at, size)];
        sums[g] += keys[at + take_best(keys + at, taken + at, size)];
    }
    for (size_t i = 0; i < m->top_groups; i++) take_best(sums, kept, m->groups);
    for (size_t e = 0; e < m->count; e++) taken[e] = !kept[e / size];
}

/* Turns logits into probabilities or sigmoids. `scores` has room for whole stripes. */
static void score_experts(const mixture *m, const float *logits, float *scores) {
    size_t padded = ceil_div(m->count, STRIPE) * STRIPE;
    for (size_t e = 0; e < padded; e++) scores[e] = e < m->count ? logits[e] : -INFINITY;
    if (m->sigmoid) {
        for (size_t e = 0; e < padded; e += LANES) store(scores + e, times_sigmoid(splat(1), load(scores + e)));
        return;
    }
    vec most = splat(greatest(scores, padded)), sums[STRIPE_VECS] = {0};
    for (size_t e = 0; e < padded; e += LANES) {
        store(scores + e, exponential(load(scores + e) - most));
        sums[e / LANES % STRIPE_VECS] += load(scores + e);
    }
    vec total = splat(vecs_total(sums));
    for (size_t e = 0; e < padded; e += LANES) store(scores + e, load(scores + e) / total);
}

static void route_row(const void *context, size_t row, size_t thread) {
    const mixing *job = context;
    const mixture *m = job->mixture;
    const float *logits = job->logits + row * m->router.outputs;
    choice *choices = job->choices + row * choices_per_row(m);
    float scores[MAX_EXPERTS], keys[MAX_EXPERTS], total = 1e-20f;
    bool taken[MAX_EXPERTS] = {0};
    (void)thread;
    score_experts(m, logits, scores);
    for (size_t e = 0; e < m->count; e++) keys[e] = scores[e] + (m->score_bias ? m->score_bias[e] : 0);
    if (m->groups > 1) exclude_groups(m, keys, taken);
    for (size_t i = 0; i < m->top_k; i++) {
        size_t expert = take_best(keys, taken, m->count);
        choices[i] = (choice){.expert = expert, .weight = scores[expert]};
        total += scores[expert];
    }
    for (size_t i = 0; i < m->top_k; i++) {
        if (m->normalize) choices[i].weight /= total;
        if (m->scales) choices[i].weight *= m->scales[choices[i].expert];
    }
    if (!m->shared) return;
    float weight = m->router.outputs > m->count ? times_sigmoid(splat(1), splat(logits[m->count]))[0] : 1;
    choices[m->top_k] = (choice){.expert = m->count, .weight = weight};
}

/* Gives each choice its place, and each expert its part of the buffers and of the two passes' tasks. */
static void assign_choices(const mixing *job, size_t tasks[2]) {
    const mixture *m = job->mixture;
    float *inputs = job->inputs, *inner = job->inner, *results = job->inputs;
    for (size_t e = 0; e < m->count + m->shared; e++) job->work[e].rows = 0;
    for (size_t i = 0; i < job->rows * choices_per_row(m); i++) job->choices[i].place = job->work[job->choices[i].expert].rows++;
    tasks[UP] = tasks[DOWN] = 0;
    for (size_t e = 0; e < m->count + m->shared; e++) {
        const expert *x = &m->experts[e];
        expert_work *w = &job->work[e];
        w->first_task[UP] = tasks[UP], w->first_task[DOWN] = tasks[DOWN];
        if (!w->rows) continue;
        w->staged[UP] = inputs, w->staged[DOWN] = inner;
        w->products[UP] = (product){&x->up, prepared(&x->up, inputs, w->rows), w->rows, ACTIVATE, inner, .activation = x->activation};
        w->products[DOWN] = (product){&x->down, prepared(&x->down, inner, w->rows), w->rows, REPLACE, results};
        inputs += input_floats(&x->up, w->rows), inner += input_floats(&x->down, w->rows);
        results += w->rows * x->down.outputs;
        tasks[UP] += product_tasks(&w->products[UP]), tasks[DOWN] += product_tasks(&w->products[DOWN]);
    }
}

static void prepare_choice(const void *context, size_t index, size_t thread) {
    const mixing *job = context;
    const choice *p = &job->choices[index];
    const expert_work *w = &job->work[p->expert];
    const matrix *weight = w->products[job->pass].weight;
    const float *x = job->hidden + index / choices_per_row(job->mixture) * job->mixture->router.inputs;
    (void)thread;
    if (job->pass == UP) stage_row(x, weight->inputs, job->norm, w->staged[UP], w->rows, p->place);
    prepare_row(weight, w->staged[job->pass], w->rows, p->place);
}

/* The task belongs to the last expert whose tasks start at or before it. */
static void multiply_expert_panel(const void *context, size_t index, size_t thread) {
    const mixing *job = context;
    size_t low = 0, high = job->mixture->count + job->mixture->shared;
    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        *(job->work[middle].first_task[job->pass] <= index ? &low : &high) = middle;
    }
    multiply_panel(&job->work[low].products[job->pass], index - job->work[low].first_task[job->pass], thread);
}

static void sum_choices(const void *context, size_t row, size_t thread) {
    const mixing *job = context;
    size_t width = job->mixture->router.inputs, count = choices_per_row(job->mixture);
    float *restrict out = job->out + row * width;
    (void)thread;
    memset(out, 0, width * sizeof(float));
    for (const choice *p = job->choices + row * count, *end = p + count; p < end; p++) {
        const float *result = job->work[p->expert].products[DOWN].out + p->place * width;
        const float weight = p->weight;
        for (size_t i = 0; i < width; i++) out[i] += weight * result[i];
    }
}

static void mix_experts(mixing job) {
    const mixture *m = job.mixture;
    size_t tasks[2];
    stage(job.hidden, job.rows, m->router.inputs, m->router_norm.weight ? m->router_norm : job.norm, job.inputs);
    multiply((product){&m->router, .rows = job.rows, .epilogue = REPLACE, .out = job.logits}, job.inputs);
    parallel_for(route_row, &job, job.rows);
    assign_choices(&job, tasks);
    for (job.pass = UP; job.pass <= DOWN; job.pass++) {
        parallel_for(prepare_choice, &job, job.rows * choices_per_row(m));
        parallel_for(multiply_expert_panel, &job, tasks[job.pass]);
    }
    parallel_for(sum_choices, &job, job.rows);
}
