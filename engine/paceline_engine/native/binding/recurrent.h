/* Reads a recurrent layer, and what a batch does with its states. */

static float *states_array(borrowed *b, PyObject *object, const char *name, size_t states, size_t rows, size_t size) {
    return array(b, object, name, "f", PyBUF_WRITABLE, 3, (Py_ssize_t[]){(Py_ssize_t)states, (Py_ssize_t)rows, (Py_ssize_t)size});
}

static bool heads_fit(const recurrence *r) {
    return !r->heads || require(r->key_heads && r->heads % r->key_heads == 0 && r->key_size && r->key_size % 16 == 0 &&
                                    r->value_size && r->value_size % 16 == 0 &&
                                    r->channels == 2 * r->key_heads * r->key_size + r->heads * r->value_size,
                                "the heads do not fit the channels, or their sizes are not multiples of 16");
}

static bool read_recurrence(borrowed *b, PyObject *const arrays[7], recurrence *r) {
    Py_ssize_t kernel[] = {ANY, ANY}, matrices[] = {ANY, ANY, ANY, ANY};
    if (!(r->kernel = array(b, arrays[0], "kernel", "f", 0, 2, kernel)) ||
        !(r->matrices = array(b, arrays[4], "matrices", "f", PyBUF_WRITABLE, 4, matrices)))
        return false;
    r->taps = (size_t)kernel[0], r->channels = (size_t)kernel[1], r->states = (size_t)matrices[0];
    r->heads = (size_t)matrices[1], r->key_size = (size_t)matrices[2], r->value_size = (size_t)matrices[3];
    if (!require(r->taps && r->taps <= MAX_TAPS, "a convolution must have from 1 to 16 taps") ||
        !require(r->channels && r->channels % 16 == 0, "the channels must be a multiple of 16") || !heads_fit(r) ||
        !(r->bias = array(b, arrays[1], "bias", "f", 0, 1, kernel + 1)) ||
        !(r->rate = array(b, arrays[2], "by_head", "f", 0, 2, (Py_ssize_t[]){3, matrices[1]})))
        return false;
    r->step_bias = r->rate + r->heads, r->skip = r->step_bias + r->heads;
    return (r->history = states_array(b, arrays[3], "history", r->states, r->taps - 1, r->channels)) &&
           (r->inputs = states_array(b, arrays[5], "inputs", r->states, STATE_NODES, recurrent_inputs(r))) &&
           optional_floats(b, arrays[6], "norm", r->value_size, &r->norm.weight) &&
           require(r->heads || !r->norm.weight, "a norm needs heads");
}

static bool is_state(int32_t index, size_t states) { return index >= 0 && (size_t)index < states; }

static bool check_states(const span *s, size_t states) {
    size_t cached = s->nodes > s->rows ? s->nodes - s->rows : 0;
    int64_t trunk = (int64_t)(s->start + s->rows - s->nodes), reached = (int64_t)s->start - (int64_t)s->kept_count;
    bool valid = (s->source == NO_STATE || is_state(s->source, states)) && (s->target == NO_STATE || is_state(s->target, states));
    for (size_t i = 0; i < s->kept_count; i++) valid &= s->source != NO_STATE && is_state(s->kept[i], STATE_NODES);
    for (size_t i = 0; i < s->save_count; reached = s->saves[2 * i++])
        valid &= s->saves[2 * i] > reached && s->saves[2 * i] <= trunk && s->saves[2 * i] > 0 && is_state(s->saves[2 * i + 1], states);
    return require(s->nodes <= STATE_NODES, "a tree has too many nodes for a recurrent layer") &&
           require(s->kept_count >= cached, "a cached node has no kept input") &&
           require(valid, "a state, a kept input or a position to save at is out of range");
}

/* For each span of a batch that has been read: source, target, the numbers of kept inputs and of saves, and those. */
static bool read_states(borrowed *b, PyObject *object, size_t states, const batch *batch) {
    Py_ssize_t length = ANY;
    const int32_t *at = array(b, object, "states", "i", 0, 1, &length);
    if (!at) return false;
    const int32_t *end = at + length;
    for (span *s = b->spans; s < b->spans + batch->count; s++) {
        if (!require(end - at >= 4 && at[2] >= 0 && at[3] >= 0 && at[2] + 2 * (int64_t)at[3] <= end - at - 4, "the states end inside a span"))
            return false;
        s->source = at[0], s->target = at[1], s->kept_count = (size_t)at[2], s->save_count = (size_t)at[3];
        s->kept = at + 4, s->saves = s->kept + s->kept_count;
        at = s->saves + 2 * s->save_count;
        if (!check_states(s, states)) return false;
    }
    return require(at == end, "the states and the batch differ in spans");
}
