/* The Python module paceline_engine._native. _native.pyi documents it. Every shape and index is checked here,
 * so that the kernels need not check any. */
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include "arguments.h"

#include <pthread.h>

enum { MAX_TOP_TOKENS = 64 };

static const kernels *active;
static pthread_mutex_t pool_lock = PTHREAD_MUTEX_INITIALIZER;

/* Runs a statement without the GIL, as the thread pool's only user. */
#define WITH_POOL(statement)              \
    do {                                  \
        Py_BEGIN_ALLOW_THREADS;           \
        pthread_mutex_lock(&pool_lock);   \
        statement;                        \
        pthread_mutex_unlock(&pool_lock); \
        Py_END_ALLOW_THREADS;             \
    } while (0)

/* What a capsule holds; its name says which. */
typedef struct {
    union {
        matrix matrix;
        attention attention;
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

/* Ends a call whose arguments were `valid`, and whose kernel then had the memory to be `done`. */
static PyObject *conclude(borrowed *b, bool valid, bool done) {
    give_back(b);
    return !valid ? NULL : done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *py_variants(PyObject *self, PyObject *args) {
    const kernels *found[MAX_VARIANTS];
    size_t count = usable_kernels(found);
    PyObject *names = PyTuple_New((Py_ssize_t)count);
    for (size_t i = 0; names && i < count; i++) PyTuple_SetItem(names, (Py_ssize_t)i, PyUnicode_FromString(found[i]->name));
    return names;
}

static PyObject *py_use_variant(PyObject *self, PyObject *args) {
    const char *name;
    const kernels *found[MAX_VARIANTS];
    if (!PyArg_ParseTuple(args, "s", &name)) return NULL;
    for (size_t i = 0, count = usable_kernels(found); i < count; i++)
        if (!strcmp(name, found[i]->name)) {
            WITH_POOL(active = found[i]);
            Py_RETURN_NONE;
        }
    return PyErr_Format(PyExc_ValueError, "this processor cannot run the %s kernels", name);
}

static PyObject *py_set_threads(PyObject *self, PyObject *args) {
    Py_ssize_t count;
    size_t started;
    if (!PyArg_ParseTuple(args, "n", &count) || !require(count > 0, "threads must be at least 1")) return NULL;
    WITH_POOL(started = set_threads((size_t)count));
    return PyLong_FromSize_t(started);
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

static PyObject *py_matrix(PyObject *self, PyObject *args) {
    PyObject *data, *bias, *order = Py_None;
    int kind, outputs, inputs, group = CHUNK, zeros = false;
    if (!PyArg_ParseTuple(args, "OiiiO|ipO", &data, &kind, &outputs, &inputs, &bias, &group, &zeros, &order) ||
        !require(kind >= FP32 && kind <= FP4, "unknown weight format") ||
        !require(outputs > 0 && inputs > 0, "a matrix cannot be empty") ||
        !require(group == CHUNK || (is_scaled((format)kind) && group >= 8 && CHUNK % group == 0), "the group size is wrong") ||
        !require(kind == INT8 || zeros == (kind >= INT4), "the format decides whether there are zeros"))
        return NULL;
    handle *h = calloc(1, sizeof *h);
    if (!h) return PyErr_NoMemory();
    matrix *m = &h->matrix;
    *m = (matrix){.format = (format)kind, .outputs = (size_t)outputs, .inputs = (size_t)inputs,
                  .group = (size_t)group, .zeros = zeros, .stored_inputs = (size_t)inputs};
    if (!read_order(&h->borrowed, order, m)) return seal(h, "matrix", false);
    size_t panels = ceil_div(m->outputs, PANEL);
    Py_ssize_t shape[] = {(Py_ssize_t)panels, (Py_ssize_t)panel_bytes(m, m->stored_inputs)};
    return seal(h, "matrix",
                (m->data = array(&h->borrowed, data, "data", "B", 0, 2, shape)) &&
                    optional_floats(&h->borrowed, bias, "bias", panels * PANEL, &m->bias));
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
                            "key_norm", "epsilon", "value_norm", "softcap", "sinks", "kv_source", "gated", NULL};
    static const char *const sources[] = {[OWN_KV] = "own", [KEYS_AS_VALUES] = "keys", [SHARED_KV] = "shared", NULL};
    PyObject *keys, *values, *frequencies = Py_None, *sinks = Py_None;
    PyObject *query_norm = Py_None, *key_norm = Py_None, *value_norm = Py_None;
    int heads, window, gated = false, source;
    float scale, rotary_scale = 1, epsilon = 0, softcap = 0;
    const char *source_name = sources[OWN_KV];
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "OOifi|OfOOfOfOsp", names, &keys, &values, &heads, &scale, &window,
                                     &frequencies, &rotary_scale, &query_norm, &key_norm, &epsilon, &value_norm,
                                     &softcap, &sinks, &source_name, &gated) ||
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
                     .rotary_scale = rotary_scale, .softcap = softcap, .gated = gated, .kv_source = (kv_source)source};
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

static bool fits_together(const block *k) {
    const attention *a = k->attention;
    bool inner = a ? k->up.outputs == input_vectors(a) * a->head_size && k->down.inputs == a->heads * a->head_size
                   : k->up.outputs == ceil_div(k->down.inputs, PANEL / 2) * PANEL;
    return require(inner && k->up.inputs == k->down.outputs, "the block's matrices do not fit together");
}

static PyObject *py_block(PyObject *self, PyObject *args) {
    PyObject *weight, *up_object, *down_object, *attention_object;
    float epsilon;
    int residual;
    if (!PyArg_ParseTuple(args, "OfOOOp", &weight, &epsilon, &up_object, &attention_object, &down_object, &residual))
        return NULL;
    handle *h = calloc(1, sizeof *h);
    if (!h) return PyErr_NoMemory();
    borrowed *b = &h->borrowed;
    const matrix *up, *down;
    if (!(up = unseal(up_object, "matrix", b)) || !(down = unseal(down_object, "matrix", b))) return seal(h, "block", false);
    block *k = &h->block;
    *k = (block){.norm.epsilon = epsilon, .up = *up, .down = *down, .residual = residual};
    return seal(h, "block",
                (attention_object == Py_None || (k->attention = unseal(attention_object, "attention", b))) &&
                    fits_together(k) && optional_floats(b, weight, "norm", up->inputs, &k->norm.weight));
}

static PyObject *py_linear(PyObject *self, PyObject *args) {
    PyObject *capsule, *x_object, *out_object, *weight = Py_None;
    norm norm = {0};
    const matrix *m;
    if (!PyArg_ParseTuple(args, "OOO|Of", &capsule, &x_object, &out_object, &weight, &norm.epsilon) ||
        !(m = unseal(capsule, "matrix", NULL)))
        return NULL;
    borrowed b = {0};
    Py_ssize_t shape[] = {ANY, (Py_ssize_t)m->inputs};
    float *x, *out = NULL;
    bool done = false;
    bool valid = (x = array(&b, x_object, "x", "f", 0, 2, shape)) &&
                 (out = array(&b, out_object, "out", "f", PyBUF_WRITABLE, 2, (Py_ssize_t[]){shape[0], (Py_ssize_t)m->outputs})) &&
                 optional_floats(&b, weight, "norm", m->inputs, &norm.weight);
    if (valid) WITH_POOL(done = active->linear(m, norm, x, (size_t)shape[0], out));
    return conclude(&b, valid, done);
}

static PyObject *py_attend(PyObject *self, PyObject *args) {
    PyObject *capsule, *batch_object, *qkv_object, *out_object;
    const attention *a;
    if (!PyArg_ParseTuple(args, "OOOO", &capsule, &batch_object, &qkv_object, &out_object) ||
        !(a = unseal(capsule, "attention", NULL)))
        return NULL;
    borrowed b = {0};
    Py_ssize_t shape[] = {ANY, (Py_ssize_t)input_vectors(a), (Py_ssize_t)a->head_size};
    float *qkv, *out = NULL;
    batch batch;
    bool done = false;
    bool valid = (qkv = array(&b, qkv_object, "qkv", "f", PyBUF_WRITABLE, 3, shape)) &&
                 (out = array(&b, out_object, "out", "f", PyBUF_WRITABLE, 3, (Py_ssize_t[]){shape[0], (Py_ssize_t)a->heads, shape[2]})) &&
                 read_batch(&b, batch_object, (size_t)shape[0], a->pages, &batch);
    if (valid) WITH_POOL(done = active->attend(a, &batch, qkv, out));
    return conclude(&b, valid, done);
}

static PyObject *py_run_blocks(PyObject *self, PyObject *args) {
    PyObject *capsules, *hidden_object, *batch_object = Py_None;
    if (!PyArg_ParseTuple(args, "O!O|O", &PyTuple_Type, &capsules, &hidden_object, &batch_object)) return NULL;
    size_t count = (size_t)PyTuple_Size(capsules), pages = SIZE_MAX;
    const block **blocks = malloc((count + 1) * sizeof *blocks);
    if (!blocks) return PyErr_NoMemory();
    borrowed b = {0};
    Py_ssize_t shape[] = {ANY, ANY};
    float *hidden = array(&b, hidden_object, "hidden", "f", PyBUF_WRITABLE, 2, shape);
    bool valid = hidden, done = false;
    for (size_t i = 0; valid && i < count; i++) {
        valid = (blocks[i] = unseal(PyTuple_GetItem(capsules, (Py_ssize_t)i), "block", NULL)) &&
                require(blocks[i]->up.inputs == (size_t)shape[1], "hidden and a block differ in width");
        if (valid && blocks[i]->attention) pages = smaller(pages, blocks[i]->attention->pages);
    }
    batch batch = {.rows = (size_t)shape[0]};
    if (valid && pages != SIZE_MAX) valid = read_batch(&b, batch_object, batch.rows, pages, &batch);
    if (valid) WITH_POOL(done = active->run_blocks(blocks, count, &batch, hidden));
    free(blocks);
    return conclude(&b, valid, done);
}

static PyObject *py_top_tokens(PyObject *self, PyObject *args) {
    PyObject *object;
    Py_ssize_t top_k, wanted, size = ANY;
    unsigned long long key, position;
    float temperature, top_p;
    if (!PyArg_ParseTuple(args, "OfnfKKn", &object, &temperature, &top_k, &top_p, &key, &position, &wanted) ||
        !require(temperature == 0 || (temperature >= 1e-30f && temperature <= 1e30f), "temperature is out of range") ||
        !require(top_k >= 0 && top_p >= 0 && top_p <= 1, "top_k or top_p is out of range") ||
        !require(wanted > 0 && wanted <= MAX_TOP_TOKENS, "count must be from 1 to 64"))
        return NULL;
    borrowed b = {0};
    const float *logits = array(&b, object, "logits", "f", 0, 1, &size);
    if (!logits || !require(size < 1 << 24, "the vocabulary is too large")) return conclude(&b, false, false);
    sampling how = {temperature, (size_t)top_k, top_p, key, position};
    size_t count = (size_t)wanted;
    int32_t tokens[MAX_TOP_TOKENS];
    float probabilities[MAX_TOP_TOKENS];
    bool done = active->top_tokens(logits, (size_t)size, how, &count, tokens, probabilities);
    give_back(&b);
    PyObject *found = done ? PyList_New((Py_ssize_t)count) : PyErr_NoMemory();
    for (size_t i = 0; found && i < count; i++) {
        PyObject *pair = Py_BuildValue("if", tokens[i], probabilities[i]);
        if (!pair || PyList_SetItem(found, (Py_ssize_t)i, pair)) Py_CLEAR(found);
    }
    return found;
}

static PyMethodDef functions[] = {
    {"variants", py_variants, METH_NOARGS, NULL},
    {"use_variant", py_use_variant, METH_VARARGS, NULL},
    {"set_threads", py_set_threads, METH_VARARGS, NULL},
    {"matrix", py_matrix, METH_VARARGS, NULL},
    {"attention", (PyCFunction)(void (*)(void))py_attention, METH_VARARGS | METH_KEYWORDS, NULL},
    {"block", py_block, METH_VARARGS, NULL},
    {"linear", py_linear, METH_VARARGS, NULL},
    {"attend", py_attend, METH_VARARGS, NULL},
    {"run_blocks", py_run_blocks, METH_VARARGS, NULL},
    {"top_tokens", py_top_tokens, METH_VARARGS, NULL},
    {0},
};

PyMODINIT_FUNC PyInit__native(void) {
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = functions};
    const kernels *found[MAX_VARIANTS];
    if (!usable_kernels(found)) return PyErr_Format(PyExc_ImportError, "this processor has neither AVX2 nor NEON");
    active = found[0];
    PyObject *created = PyModule_Create(&module);
    if (created && PyModule_AddIntConstant(created, "TILE_ROWS", TILE_ROWS)) Py_CLEAR(created);
    return created;
}
