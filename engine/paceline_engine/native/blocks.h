/* Fused attention and MLP blocks for Llama-shaped layers. */

/* Buffers for one step, each large enough for any of its blocks. */
enum { STAGED_INPUT, STAGED_INNER, QKV, ATTENDED, COS_SIN, SCORES, BUFFERS };

static void grow(size_t *size, size_t needed) {
    if (needed > *size) *size = needed;
}

static void size_buffers(const block *b, const layout *l, size_t sizes[BUFFERS]) {
    grow(&sizes[STAGED_INPUT], input_floats(&b->up, l->rows));
    grow(&sizes[STAGED_INNER], input_floats(&b->down, l->rows));
    if (!b->attention) return;
    grow(&sizes[QKV], l->rows * b->up.outputs);
    grow(&sizes[ATTENDED], l->rows * b->down.inputs);
    grow(&sizes[COS_SIN], l->rows * b->attention->head_size);
    grow(&sizes[SCORES], thread_count() * attention_floats(b->attention, l));
}

static bool same_rotary(const attention *a, const attention *b) {
    return b && a->rotary_pairs == b->rotary_pairs && a->rotary_scale == b->rotary_scale &&
           !memcmp(a->frequencies, b->frequencies, a->rotary_pairs * sizeof(float));
}

static bool run_blocks(const block *const *blocks, size_t count, const batch *batch, float *hidden) {
    layout l;
    size_t sizes[BUFFERS] = {0}, rows = batch->rows;
    float *buffers[BUFFERS];
    bool ready = lay_out(batch, &l);
    for (size_t i = 0; i < count; i++) size_buffers(blocks[i], &l, sizes);
    for (size_t i = 0; i < BUFFERS; i++) ready &= (buffers[i] = allocate_floats(sizes[i])) != NULL;

    const attention *rotary_of = NULL; /* the layer that COS_SIN was computed for */
    for (size_t i = 0; ready && i < count; i++) {
        const block *b = blocks[i];
        const attention *a = b->attention;
        stage(hidden, rows, b->up.inputs, b->norm, buffers[STAGED_INPUT]);
        if (a) {
            if (a->rotary_pairs && !same_rotary(a, rotary_of)) compute_cos_sin(rotary_of = a, &l, buffers[COS_SIN]);
            multiply(&b->up, buffers[STAGED_INPUT], rows, REPLACE, buffers[QKV]);
            attend_layer(&(attending){a, &l, buffers[COS_SIN], buffers[QKV], buffers[ATTENDED], buffers[SCORES]});
            stage(buffers[ATTENDED], rows, b->down.inputs, (norm){0}, buffers[STAGED_INNER]);
        } else {
            multiply(&b->up, buffers[STAGED_INPUT], rows, SWIGLU, buffers[STAGED_INNER]);
        }
        multiply(&b->down, buffers[STAGED_INNER], rows, b->residual ? ADD : REPLACE, hidden);
    }
    for (size_t i = 0; i < BUFFERS; i++) free(buffers[i]);
    free_layout(&l);
    return ready;
}
