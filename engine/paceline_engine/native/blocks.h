/* Runs a model's residual blocks. A kind of block has a case in size_buffers and one in compute_block. */

enum { ROTARY_TABLES = 2 }; /* sliding and full layers may rotate differently, and they alternate */

/* Buffers for one step, each large enough for any of its blocks. */
enum {
    STAGED_INPUT, STAGED_INNER,
    PROJECTED, MIXED, /* the input and the result of a kernel that mixes tokens */
    RESULT, BRANCH_RESULT,
    SCORES,
    ROUTER_LOGITS, CHOICES, EXPERT_WORK,
    COS_SIN,
    BUFFERS = COS_SIN + ROTARY_TABLES
};

typedef struct {
    const batch *batch;
    layout layout;
    float *buffers[BUFFERS];
    const attention *rotary_of[ROTARY_TABLES]; /* the layers that the COS_SIN tables were computed for */
    size_t tables_computed;
    bool out_of_memory;
} step;

/* Whether the block's last product can write to hidden, with no buffer between. */
static bool writes_directly(const block *b) {
    return b->kind != MOE && b->kind != BRANCHES && !b->post_norm.weight && b->scale == 1;
}

static void size_buffers(const block *b, const layout *l, size_t sizes[BUFFERS]) {
    if (!writes_directly(b)) grow(&sizes[RESULT], l->rows * b->width);
    switch (b->kind) {
    case BRANCHES:
        grow(&sizes[BRANCH_RESULT], l->rows * b->width);
        for (size_t i = 0; i < 2; i++) size_buffers(b->branches[i], l, sizes);
        return;
    case MOE: {
        const mixture *m = b->mixture;
        grow(&sizes[STAGED_INPUT], input_floats(&m->router, l->rows));
        grow(&sizes[STAGED_INPUT], mixture_floats(m, l->rows, UP));
        grow(&sizes[STAGED_INNER], mixture_floats(m, l->rows, DOWN));
        grow(&sizes[ROUTER_LOGITS], l->rows * m->router.outputs);
        grow(&sizes[CHOICES], ceil_div(l->rows * choices_per_row(m) * sizeof(choice), sizeof(float)));
        grow(&sizes[EXPERT_WORK], ceil_div((m->count + m->shared) * sizeof(expert_work), sizeof(float)));
        return;
    }
    case ATTENTION:
        grow(&sizes[MIXED], l->rows * b->down.inputs);
        grow(&sizes[SCORES], thread_count() * attention_floats(b->attention, l));
        for (size_t i = 0; i < ROTARY_TABLES; i++) grow(&sizes[COS_SIN + i], l->rows * 2 * b->attention->rotary_pairs);
        break;
    case RECURRENT:
        grow(&sizes[MIXED], l->rows * b->down.inputs);
        break;
    case MLP: break;
    }
    if (b->kind != MLP) grow(&sizes[PROJECTED], l->rows * projected_row(b));
    for (size_t i = 0; i < 2; i++) grow(&sizes[STAGED_INPUT], input_floats(&b->more[i], l->rows));
    grow(&sizes[STAGED_INPUT], input_floats(&b->up, l->rows));
    grow(&sizes[STAGED_INNER], input_floats(&b->down, l->rows));
}

static bool same_rotary(const attention *a, const attention *b) {
    return b && a->rotary_pairs == b->rotary_pairs && a->rotary_scale == b->rotary_scale &&
           !memcmp(a->frequencies, b->frequencies, a->rotary_pairs * sizeof(float));
}

/* The layer's rotary table. One that is missing replaces the oldest. */
static const float *cos_sin_of(step *s, const attention *a) {
    if (!a->rotary_pairs) return s->buffers[COS_SIN]; /* which is not read */
    for (size_t i = 0; i < ROTARY_TABLES; i++)
        if (same_rotary(a, s->rotary_of[i])) return s->buffers[COS_SIN + i];
    size_t oldest = s->tables_computed++ % ROTARY_TABLES;
    compute_cos_sin(s->rotary_of[oldest] = a, &s->layout, s->buffers[COS_SIN + oldest]);
    return s->buffers[COS_SIN + oldest];
}

typedef struct {
    float *hidden;
    const float *term;
    size_t rows, width;
    norm norm;
    float scale;
} addition;

static void add_rows(const void *job, size_t index, size_t thread) {
    const addition a = *(const addition *)job;
    (void)thread;
    for (size_t row = index * STAGED_ROWS; row < smaller(a.rows, (index + 1) * STAGED_ROWS); row++) {
        float *hidden = a.hidden + row * a.width;
        const float *term = a.term + row * a.width, *weight = a.norm.weight;
        float factor = weight ? inverse_rms(term, a.width, a.norm.epsilon) : 1;
        for (size_t i = 0; i < a.width; i++) hidden[i] = (hidden[i] + (weight ? term[i] * factor * weight[i] : term[i])) * a.scale;
    }
}

static void add_normalised(float *hidden, const float *term, size_t rows, size_t width, norm norm, float scale) {
    parallel_for(add_rows, &(addition){hidden, term, rows, width, norm, scale}, ceil_div(rows, STAGED_ROWS));
}

/* The input of a kernel that mixes tokens. */
static void project(step *s, const block *b, const float *hidden) {
    product part = {.rows = s->batch->rows, .epilogue = REPLACE, .out = s->buffers[PROJECTED]};
    for (size_t i = 0; i < 3; i++, part.out += part.weight->outputs) {
        part.weight = i ? &b->more[i - 1] : &b->up;
        if (!part.weight->outputs) continue;
        part.gap = projected_row(b) - part.weight->outputs;
        stage(hidden, part.rows, b->width, b->norm, s->buffers[STAGED_INPUT]);
        multiply(part, s->buffers[STAGED_INPUT]);
    }
}

/* f(norm(hidden)) goes to `out`. Only a block that writes directly may have ADD, or `hidden` as its `out`. */
static void compute_block(step *s, const block *b, const float *hidden, epilogue epilogue, float *out) {
    float **buffers = s->buffers;
    size_t rows = s->batch->rows;
    switch (b->kind) {
    case BRANCHES:
        memset(out, 0, rows * b->width * sizeof(float));
        for (size_t i = 0; i < 2; i++) {
            compute_block(s, b->branches[i], hidden, REPLACE, buffers[BRANCH_RESULT]);
            add_normalised(out, buffers[BRANCH_RESULT], rows, b->width, b->branches[i]->post_norm, 1);
        }
        return;
    case MOE:
        mix_experts((mixing){b->mixture, hidden, rows, b->norm, buffers[STAGED_INPUT], buffers[STAGED_INNER],
                             buffers[ROUTER_LOGITS], (choice *)buffers[CHOICES], (expert_work *)buffers[EXPERT_WORK], out});
        return;
    case RECURRENT:
        project(s, b, hidden);
        s->out_of_memory |= !recur(b->recurrence, s->batch, buffers[PROJECTED], buffers[MIXED]);
        stage(buffers[MIXED], rows, b->down.inputs, (norm){0}, buffers[STAGED_INNER]);
        break;
    case ATTENTION:
        project(s, b, hidden);
        attend_layer(&(attending){b->attention, &s->layout, cos_sin_of(s, b->attention), buffers[PROJECTED],
                                  buffers[MIXED], buffers[SCORES]});
        stage(buffers[MIXED], rows, b->down.inputs, (norm){0}, buffers[STAGED_INNER]);
        break;
    case MLP:
        stage(hidden, rows, b->width, b->norm, buffers[STAGED_INPUT]);
        multiply((product){&b->up, .rows = rows, .epilogue = ACTIVATE, .out = buffers[STAGED_INNER],
                           .activation = b->activation, .layer_inputs = s->batch->layer_inputs},
                 buffers[STAGED_INPUT]);
        break;
    }
    multiply((product){&b->down, .rows = rows, .epilogue = epilogue, .out = out}, buffers[STAGED_INNER]);
}

static void run_block(step *s, const block *b, float *hidden) {
    if (writes_directly(b)) {
        compute_block(s, b, hidden, b->residual ? ADD : REPLACE, hidden);
        return;
    }
    compute_block(s, b, hidden, REPLACE, s->buffers[RESULT]);
    if (b->residual)
        add_normalised(hidden, s->buffers[RESULT], s->batch->rows, b->width, b->post_norm, b->scale);
    else
        memcpy(hidden, s->buffers[RESULT], s->batch->rows * b->width * sizeof(float));
}

static bool run_blocks(const block *const *blocks, size_t count, const batch *batch, float *hidden) {
    step s = {.batch = batch};
    size_t sizes[BUFFERS] = {0};
    bool ready = lay_out(batch, &s.layout);
    for (size_t i = 0; i < count; i++) size_buffers(blocks[i], &s.layout, sizes);
    for (size_t i = 0; i < BUFFERS; i++) ready &= (s.buffers[i] = allocate_floats(sizes[i])) != NULL;
    for (size_t i = 0; ready && i < count; i++) run_block(&s, blocks[i], hidden);
    for (size_t i = 0; i < BUFFERS; i++) free(s.buffers[i]);
    free_layout(&s.layout);
    return ready && !s.out_of_memory;
}
