/* The functions that describe weights, layers and blocks once, check them, and return them in capsules. */

/* What a capsule holds; its name says which. */
typedef struct {
    union {
        matrix matrix;
        attention attention;
        recurrence recurrence;
        activation activation;
        mixture mixture;
        block block;
    };
    borrowed borrowed;
} handle;

static void free_handle(handle *h) {
    give_back(&h->borrowed);
    free(h);
}

static void destroy(PyObject *capsule) { free_handle(PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule))); }

static PyObject *seal(handle *h, const char *kind, bool valid) {
    PyObject *capsule = valid ? PyCapsule_New(h, kind, destroy) : NULL;
    if (!capsule) free_handle(h);
    return capsule;
}

static void *unseal(PyObject *capsule, const char *kind, borrowed *keeper) {
    if (!PyCapsule_IsValid(capsule, kind)) return PyErr_Format(PyExc_TypeError, "expected a native %s", kind);
    if (keeper) keeper->owners[keeper->owner_count++] = Py_NewRef(capsule);
    return PyCapsule_GetPointer(capsule, kind);
}

static bool read_order(borrowed *b, PyObject *object, matrix *m) {
    Py_ssize_t length = ANY;
    if (object == Py_None) return true;
    if (!(m->order = array(b, object, "order", "i", 0, 1, &length))) return false;
    m->stored_inputs = (size_t)length;
    for (size_t i = 0; i < m->stored_inputs; i++)
        if (!require(m->order[i] >= -1 && m->order[i] < (int64_t)m->inputs, "the order names no input")) return false;
    return true;
}

/* `object` is (high bytes, starts, entries). */
static bool read_exceptions(borrowed *b, PyObject *object, matrix *m) {
    PyObject *high_bytes, *starts, *entries;
    Py_ssize_t chunks = (Py_ssize_t)(ceil_div(m->outputs, PANEL) * ceil_div(m->stored_inputs, CHUNK)), count = ANY;
    exceptions *e = &m->exceptions;
    if (!require((object != Py_None) == (m->format == BF12), "bf12, and no other format, has exceptions")) return false;
    if (object == Py_None) return true;
    if (!PyArg_Parse(object, "(OOO)", &high_bytes, &starts, &entries) ||
        !(m->high_bytes = array(b, high_bytes, "high_bytes", "B", 0, 1, (Py_ssize_t[]){16})) ||
        !(e->starts = array(b, starts, "starts", "i", 0, 1, (Py_ssize_t[]){chunks + 1})) ||
        !(e->entries = array(b, entries, "entries", "I", 0, 1, &count)))
        return false;
    for (Py_ssize_t i = 0; i <= chunks; i++)
        if (!require(e->starts[i] >= 0 && e->starts[i] <= count, "a start is not among the entries")) return false;
    return true;
}

static PyObject *py_matrix(PyObject *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"data", "format", "outputs", "inputs", "bias", "group", "zeros", "order", "narrow_inputs",
                            "exceptions", NULL};
    static const char *const formats[] = {
        [FP32] = "float32", [FP16] = "float16", [BF16] = "bfloat16", [BF12] = "bf12", [FP8] = "fp8", [INT8] = "int8",
        [INT4] = "int4", [FP4] = "fp4", [MXFP4] = "mxfp4", [Q8_0] = "Q8_0", [Q4_0] = "Q4_0", [IQ4_NL] = "IQ4_NL",
        [Q4_K] = "Q4_K", [Q5_K] = "Q5_K", [Q6_K] = "Q6_K", [IQ4_XS] = "IQ4_XS", NULL};
    PyObject *data, *bias, *order = Py_None, *exceptions = Py_None;
    const char *name;
    int kind, outputs, inputs, group = CHUNK, zeros = false, narrow = false;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "OsiiO|ipOpO", names, &data, &name, &outputs, &inputs, &bias, &group,
                                     &zeros, &order, &narrow, &exceptions) ||
        !one_of(formats, name, "weight format", &kind))
        return NULL;
    const format f = (format)kind;
    if (!require(outputs > 0 && inputs > 0, "a matrix cannot be empty") ||
        !require(is_gguf(f) ? group == (int)block_inputs(f) : group == CHUNK || (is_scaled(f) && group >= 8 && CHUNK % group == 0),
                 "the group size is wrong") ||
        !require(f == INT8 || zeros == (f == INT4), "the format decides whether there are zeros"))
        return NULL;
    handle *h = calloc(1, sizeof *h);
    if (!h) return PyErr_NoMemory();
    matrix *m = &h->matrix;
    *m = (matrix){.format = f, .outputs = (size_t)outputs, .inputs = (size_t)inputs, .group = (size_t)group,
                  .zeros = zeros, .stored_inputs = (size_t)inputs, .narrow_inputs = narrow};
    if (!read_order(&h->borrowed, order, m)) return seal(h, "matrix", false);
    size_t panels = ceil_div(m->outputs, PANEL);
    Py_ssize_t shape[] = {(Py_ssize_t)panels, (Py_ssize_t)panel_bytes(m, m->stored_inputs)};
    return seal(h, "matrix",
                require(!is_gguf(f) || m->stored_inputs % m->group == 0, "a row must be whole blocks") &&
                    (m->data = array(&h->borrowed, data, "data", "B", 0, 2, shape)) &&
                    optional_floats(&h->borrowed, bias, "bias", panels * PANEL, &m->bias) &&
                    read_exceptions(&h->borrowed, exceptions, m));
}

static bool read_frequencies(borrowed *b, PyObject *object, attention *a) {
    Py_ssize_t count = ANY;
    if (object == Py_None) return true;
    if (!(a->frequencies = array(b, object, "frequencies", "f", 0, 1, &count))) return false;
    a->rotary_pairs = (size_t)count;
    return require(a->rotary_pairs <= a->head_size / 2, "the number of frequencies is more than half a head");
}

static PyObject *py_attention(PyObject *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"keys", "values", "heads", "scale", "window", "frequencies", "rotary_scale", "query_norm",
                            "key_norm", "epsilon", "value_norm", "softcap", "sinks", "kv_source", "gated",
                            "slides", NULL};
    static const char *const sources[] = {[OWN_KV] = "own", [KEYS_AS_VALUES] = "keys", [SHARED_KV] = "shared", NULL};
    PyObject *keys, *values, *frequencies = Py_None, *sinks = Py_None;
    PyObject *query_norm = Py_None, *key_norm = Py_None, *value_norm = Py_None;
    int heads, window, gated = false, slides = false, source;
    float scale, rotary_scale = 1, epsilon = 0, softcap = 0;
    const char *source_name = sources[OWN_KV];
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "OOifi|OfOOfOfOspp", names, &keys, &values, &heads, &scale, &window,
                                     &frequencies, &rotary_scale, &query_norm, &key_norm, &epsilon, &value_norm,
                                     &softcap, &sinks, &source_name, &gated, &slides) ||
        !one_of(sources, source_name, "kv_source", &source) || !valid_softcap(softcap))
        return NULL;
    handle *h = calloc(1, sizeof *h);
    if (!h) return PyErr_NoMemory();
    borrowed *b = &h->borrowed;
    Py_ssize_t shape[] = {ANY, ANY, ANY, PAGE};
    uint8_t *key_pages = array(b, keys, "keys", "feB", PyBUF_WRITABLE, 4, shape);
    if (!key_pages) return seal(h, "attention", false);
    attention *a = &h->attention;
    format kv_format = b->views[0].itemsize == 1 ? FP8 : b->views[0].itemsize == 2 ? FP16 : FP32;
    *a = (attention){.heads = (size_t)heads, .kv_heads = (size_t)shape[0], .pages = (size_t)shape[1],
                     .head_size = (size_t)shape[2], .window = (size_t)window, .scale = scale,
                     .kv_format = kv_format, .keys = key_pages,
                     .query_norm.epsilon = epsilon, .key_norm.epsilon = epsilon, .value_norm.epsilon = epsilon,
                     .rotary_scale = rotary_scale, .softcap = softcap, .gated = gated, .kv_source = (kv_source)source,
                     .slides = slides};
    return seal(h, "attention",
                require(heads > 0 && a->kv_heads && a->heads % a->kv_heads == 0, "KV heads must divide the heads") &&
                    require(a->head_size && a->head_size % 16 == 0, "the head size must be a multiple of 16") &&
                    require(window >= 0, "the window cannot be negative") &&
                    (a->values = array(b, values, "values", b->views[0].format, PyBUF_WRITABLE, 4,
                                       (Py_ssize_t[]){shape[0], shape[1], PAGE, shape[2]})) &&
                    read_frequencies(b, frequencies, a) && optional_floats(b, sinks, "sinks", a->heads, &a->sinks) &&
                    optional_floats(b, value_norm, "value_norm", a->head_size, &a->value_norm.weight) &&
                    optional_floats(b, query_norm, "query_norm", a->head_size, &a->query_norm.weight) &&
                    optional_floats(b, key_norm, "key_norm", a->head_size, &a->key_norm.weight));
}

static PyObject *py_recurrence(PyObject *self, PyObject *args) {
    PyObject *arrays[7];
    int key_heads, delta;
    float epsilon, least, most;
    if (!PyArg_ParseTuple(args, "OOOOfipffOOO", &arrays[0], &arrays[1], &arrays[2], &arrays[6], &epsilon, &key_heads, &delta,
                          &least, &most, &arrays[3], &arrays[4], &arrays[5]) ||
        !require(key_heads >= 0, "the key heads cannot be negative"))
        return NULL;
    handle *h = calloc(1, sizeof *h);
    if (!h) return PyErr_NoMemory();
    h->recurrence = (recurrence){.key_heads = (size_t)key_heads, .delta = delta, .least_step = least, .most_step = most,
                                 .norm.epsilon = epsilon};
    return seal(h, "recurrence", read_recurrence(&h->borrowed, arrays, &h->recurrence));
}

static PyObject *py_activation(PyObject *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"function", "multiplier", "input", "alpha", "limit", NULL};
    static const char *const functions[] = {[SILU] = "silu", [GELU] = "gelu_tanh", [RELU_SQUARED] = "relu_squared",
                                            [CLAMPED_SILU] = "clamped_silu", NULL};
    static const char *const multipliers[] = {[UP_COLUMNS] = "up", [NO_MULTIPLIER] = "none", [LAYER_INPUT] = "layer_input", NULL};
    const char *function_name, *multiplier_name = multipliers[UP_COLUMNS];
    int function, by, input = 0;
    float alpha = 1, limit = INFINITY;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "s|siff", names, &function_name, &multiplier_name, &input, &alpha, &limit) ||
        !one_of(functions, function_name, "function", &function) || !one_of(multipliers, multiplier_name, "multiplier", &by) ||
        !require(input >= 0, "the layer input cannot be negative") || !require(limit > 0, "the limit must be positive"))
        return NULL;
    handle *h = calloc(1, sizeof *h);
    if (!h) return PyErr_NoMemory();
    h->activation = (activation){(nonlinearity)function, (multiplier)by, (size_t)input, alpha, limit};
    return seal(h, "activation", true);
}

static bool read_experts(borrowed *b, PyObject *blocks, mixture *m) {
    size_t count = (size_t)PyTuple_Size(blocks);
    if (!require(count > m->shared && count - m->shared <= MAX_EXPERTS, "there must be from 1 to 2048 routed experts")) return false;
    if (!(m->experts = b->experts = malloc(count * sizeof(expert)))) return PyErr_NoMemory(), false;
    b->owners[b->owner_count++] = Py_NewRef(blocks);
    m->count = count - m->shared;
    for (size_t i = 0; i < count; i++) {
        const block *k = unseal(PyTuple_GetItem(blocks, (Py_ssize_t)i), "block", NULL);
        if (!k || !require(k->width == m->router.inputs, "the router and an expert differ in width") ||
            !require(k->kind == MLP && k->activation.multiplier != LAYER_INPUT && !k->norm.weight && !k->residual,
                     "an expert must be an MLP block with no norm, residual or layer input"))
            return false;
        b->experts[i] = (expert){k->up, k->down, k->activation};
    }
    return require(m->router.outputs == m->count || m->router.outputs == count, "the router needs an output for each expert");
}

static bool can_choose(const mixture *m) {
    return require(m->groups == 1 || (m->count % m->groups == 0 && m->count / m->groups >= 2),
                   "groups must be equal, with at least 2 experts each") &&
           require(m->top_k <= m->count / m->groups * m->top_groups, "top_k is more than the experts to choose from");
}

static PyObject *py_mixture(PyObject *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"router", "experts", "top_k", "groups", "top_groups", "score_bias", "scales",
                            "router_norm", "epsilon", "shared", "sigmoid", "normalize", NULL};
    PyObject *router_object, *blocks, *score_bias = Py_None, *scales = Py_None, *router_norm = Py_None;
    int top_k, groups = 1, top_groups = 1, shared = false, sigmoid = false, normalize = false;
    float epsilon = 0;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "OO!i|iiOOOfppp", names, &router_object, &PyTuple_Type, &blocks,
                                     &top_k, &groups, &top_groups, &score_bias, &scales, &router_norm, &epsilon,
                                     &shared, &sigmoid, &normalize) ||
        !require(top_k > 0, "top_k must be at least 1") ||
        !require(top_groups > 0 && top_groups <= groups, "top_groups must be from 1 to groups"))
        return NULL;
    handle *h = calloc(1, sizeof *h);
    if (!h) return PyErr_NoMemory();
    borrowed *b = &h->borrowed;
    const matrix *router = unseal(router_object, "matrix", b);
    if (!router) return seal(h, "mixture", false);
    mixture *m = &h->mixture;
    *m = (mixture){.top_k = (size_t)top_k, .shared = shared, .router = *router, .router_norm.epsilon = epsilon,
                   .sigmoid = sigmoid, .normalize = normalize, .groups = (size_t)groups, .top_groups = (size_t)top_groups};
    return seal(h, "mixture",
                read_experts(b, blocks, m) && can_choose(m) &&
                    optional_floats(b, score_bias, "score_bias", m->count, &m->score_bias) &&
                    optional_floats(b, scales, "scales", m->count, &m->scales) &&
                    optional_floats(b, router_norm, "router_norm", router->inputs, &m->router_norm.weight));
}

/* Completes a block whose kind and width are set, if it is `valid` so far. */
static PyObject *seal_block(handle *h, bool valid, PyObject *norm, PyObject *post_norm, float epsilon, bool residual,
                            float scale) {
    block *k = &h->block;
    k->norm.epsilon = k->post_norm.epsilon = epsilon, k->residual = residual, k->scale = scale;
    return seal(h, "block",
                valid && require(residual || (post_norm == Py_None && scale == 1), "a post-norm or a scale needs the residual") &&
                    optional_floats(&h->borrowed, norm, "norm", k->width, &k->norm.weight) &&
                    optional_floats(&h->borrowed, post_norm, "post_norm", k->width, &k->post_norm.weight));
}

/* Sets the block's kind by what lies between its two products, and checks that their sizes suit it. */
static bool read_inner(borrowed *b, PyObject *inner, block *k) {
    bool fits;
    if (PyCapsule_IsValid(inner, "attention")) {
        const attention *a = k->attention = unseal(inner, "attention", b);
        k->kind = ATTENTION;
        fits = projected_row(k) == input_vectors(a) * a->head_size && k->down.inputs == a->heads * a->head_size;
    } else {
        const activation swiglu = {SILU, UP_COLUMNS}, *a = inner == Py_None ? &swiglu : unseal(inner, "activation", NULL);
        if (!a) return false;
        k->kind = MLP, k->activation = *a;
        fits = !k->more[0].outputs &&
               k->up.outputs == (a->multiplier == UP_COLUMNS ? ceil_div(k->down.inputs, PANEL / 2) * PANEL : k->down.inputs);
    }
    return require(fits && k->up.inputs == k->down.outputs, "the block's matrices do not fit together");
}

/* From a matrix, or a tuple of up to three. Sets the block's width. */
static bool read_ups(borrowed *b, PyObject *object, block *k) {
    const bool several = PyTuple_Check(object);
    const Py_ssize_t count = several ? PyTuple_Size(object) : 1;
    if (!require(count >= 1 && count <= 3, "up must be from one to three matrices")) return false;
    for (Py_ssize_t i = 0; i < count; i++) {
        const matrix *m = unseal(several ? PyTuple_GetItem(object, i) : object, "matrix", b);
        if (!m || !require(!i || m->inputs == k->width, "the block's matrices do not fit together")) return false;
        *(i ? &k->more[i - 1] : &k->up) = *m, k->width = m->inputs;
    }
    return true;
}

static PyObject *py_block(PyObject *self, PyObject *args) {
    PyObject *norm, *up_object, *down_object, *inner, *post_norm = Py_None;
    float epsilon, scale = 1;
    int residual;
    if (!PyArg_ParseTuple(args, "OfOOOp|Of", &norm, &epsilon, &up_object, &inner, &down_object, &residual, &post_norm, &scale))
        return NULL;
    handle *h = calloc(1, sizeof *h);
    if (!h) return PyErr_NoMemory();
    borrowed *b = &h->borrowed;
    const matrix *down;
    if (!read_ups(b, up_object, &h->block) || !(down = unseal(down_object, "matrix", b))) return seal(h, "block", false);
    h->block.down = *down;
    return seal_block(h, read_inner(b, inner, &h->block), norm, post_norm, epsilon, residual, scale);
}

static PyObject *py_recurrent_block(PyObject *self, PyObject *args) {
    PyObject *norm, *capsules[4], *inner, *post_norm = Py_None;
    float epsilon, scale = 1;
    int residual;
    if (!PyArg_ParseTuple(args, "OfOOOOOp|Of", &norm, &epsilon, &capsules[0], &capsules[1], &capsules[2], &inner, &capsules[3],
                          &residual, &post_norm, &scale))
        return NULL;
    handle *h = calloc(1, sizeof *h);
    if (!h) return PyErr_NoMemory();
    const matrix *m[4];
    const recurrence *r = unseal(inner, "recurrence", &h->borrowed);
    for (size_t i = 0; i < 4; i++)
        if (!r || !(m[i] = unseal(capsules[i], "matrix", &h->borrowed))) return seal(h, "block", false);
    size_t width = m[3]->outputs;
    h->block = (block){.kind = RECURRENT, .width = width, .up = *m[0], .more = {*m[1], *m[2]}, .down = *m[3], .recurrence = r};
    bool fits = m[0]->inputs == width && m[1]->inputs == width && m[2]->inputs == width && m[3]->inputs == recurrent_outputs(r) &&
                m[0]->outputs + m[1]->outputs + m[2]->outputs == recurrent_row(r);
    return seal_block(h, require(fits, "the block's matrices do not fit together"), norm, post_norm, epsilon, residual, scale);
}

static PyObject *py_moe_block(PyObject *self, PyObject *args) {
    PyObject *norm, *capsule, *post_norm = Py_None;
    float epsilon, scale = 1;
    int residual;
    if (!PyArg_ParseTuple(args, "OfOp|Of", &norm, &epsilon, &capsule, &residual, &post_norm, &scale)) return NULL;
    handle *h = calloc(1, sizeof *h);
    if (!h) return PyErr_NoMemory();
    const mixture *m = unseal(capsule, "mixture", &h->borrowed);
    if (m) h->block = (block){.kind = MOE, .width = m->router.inputs, .mixture = m};
    return seal_block(h, m, norm, post_norm, epsilon, residual, scale);
}

static PyObject *py_branch_block(PyObject *self, PyObject *args) {
    PyObject *capsules[2], *post_norm = Py_None;
    float epsilon, scale = 1;
    if (!PyArg_ParseTuple(args, "OOf|Of", &capsules[0], &capsules[1], &epsilon, &post_norm, &scale)) return NULL;
    handle *h = calloc(1, sizeof *h);
    if (!h) return PyErr_NoMemory();
    block *k = &h->block;
    bool valid = true;
    k->kind = BRANCHES;
    for (size_t i = 0; valid && i < 2; i++) {
        const block *branch = k->branches[i] = unseal(capsules[i], "block", &h->borrowed);
        valid = branch && require(branch->kind != BRANCHES && branch->scale == 1, "a branch cannot have branches or a scale") &&
                require((k->width = branch->width) == k->branches[0]->width, "the branches differ in width");
    }
    return seal_block(h, valid, Py_None, post_norm, epsilon, true, scale);
}
