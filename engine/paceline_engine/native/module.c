/* The Python module paceline_engine._native. _native.pyi documents it. Every shape and index is checked here
 * or in binding/, so that the kernels need not check any. */
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include "binding/arguments.h"
#include "binding/recurrent.h"
#include "binding/handles.h"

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

static PyObject *py_linear(PyObject *self, PyObject *args) {
    PyObject *capsule, *x_object, *out_object, *weight = Py_None;
    norm norm = {0};
    float softcap = 0;
    const matrix *m;
    if (!PyArg_ParseTuple(args, "OOO|Off", &capsule, &x_object, &out_object, &weight, &norm.epsilon, &softcap) ||
        !valid_softcap(softcap) || !(m = unseal(capsule, "matrix", NULL)))
        return NULL;
    borrowed b = {0};
    Py_ssize_t shape[] = {ANY, (Py_ssize_t)m->inputs};
    float *x, *out = NULL;
    bool done = false;
    bool valid = (x = array(&b, x_object, "x", "f", 0, 2, shape)) &&
                 (out = array(&b, out_object, "out", "f", PyBUF_WRITABLE, 2, (Py_ssize_t[]){shape[0], (Py_ssize_t)m->outputs})) &&
                 optional_floats(&b, weight, "norm", m->inputs, &norm.weight);
    if (valid) WITH_POOL(done = active->linear(m, norm, x, (size_t)shape[0], softcap, out));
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
                 read_batch(&b, batch_object, (size_t)shape[0], a->pages, &batch) &&
                 require(!a->slides, "only a block has sliding pages");
    if (valid) WITH_POOL(done = active->attend(a, &batch, qkv, out));
    return conclude(&b, valid, done);
}

static PyObject *py_recur(PyObject *self, PyObject *args) {
    PyObject *capsule, *batch_object, *states_object, *inputs_object, *out_object;
    const recurrence *r;
    if (!PyArg_ParseTuple(args, "OOOOO", &capsule, &batch_object, &states_object, &inputs_object, &out_object) ||
        !(r = unseal(capsule, "recurrence", NULL)))
        return NULL;
    borrowed b = {0};
    Py_ssize_t shape[] = {ANY, (Py_ssize_t)recurrent_row(r)};
    float *inputs, *out = NULL;
    batch batch;
    bool done = false;
    bool valid = (inputs = array(&b, inputs_object, "inputs", "f", 0, 2, shape)) &&
                 (out = array(&b, out_object, "out", "f", PyBUF_WRITABLE, 2, (Py_ssize_t[]){shape[0], (Py_ssize_t)recurrent_outputs(r)})) &&
                 read_batch(&b, batch_object, (size_t)shape[0], SIZE_MAX, &batch) && read_states(&b, states_object, r->states, &batch);
    if (valid) WITH_POOL(done = active->recur(r, &batch, inputs, out));
    return conclude(&b, valid, done);
}

static bool read_layer_inputs(borrowed *b, PyObject *object, Py_ssize_t rows, layer_inputs *out) {
    Py_ssize_t shape[] = {rows, ANY, ANY};
    if (object == Py_None) return true;
    if (!(out->values = array(b, object, "layer_inputs", "f", 0, 3, shape))) return false;
    out->count = (size_t)shape[1], out->size = (size_t)shape[2];
    return true;
}

enum { PAGES, SLIDING_PAGES, STATES, POOLS };

/* Checks that the step has what the block reads. If it uses a pool, lowers that pool's size to the block's. */
static bool can_run(const block *k, const layer_inputs *given, size_t sizes[POOLS]) {
    switch (k->kind) {
    case BRANCHES: return can_run(k->branches[0], given, sizes) && can_run(k->branches[1], given, sizes);
    case ATTENTION: {
        size_t *pages = &sizes[k->attention->slides ? SLIDING_PAGES : PAGES];
        *pages = smaller(*pages, k->attention->pages);
        break;
    }
    case RECURRENT: sizes[STATES] = smaller(sizes[STATES], k->recurrence->states); break;
    case MLP:
        return require(k->activation.multiplier != LAYER_INPUT || (k->activation.input < given->count && given->size == k->up.outputs),
                       "a block's layer input is missing, or has another size");
    case MOE: break;
    }
    return true;
}

static PyObject *py_run_blocks(PyObject *self, PyObject *args) {
    PyObject *capsules, *hidden_object, *batch_object = Py_None, *inputs_object = Py_None;
    PyObject *sliding_object = Py_None, *states_object = Py_None;
    if (!PyArg_ParseTuple(args, "O!O|OOOO", &PyTuple_Type, &capsules, &hidden_object, &batch_object, &inputs_object,
                          &sliding_object, &states_object))
        return NULL;
    size_t count = (size_t)PyTuple_Size(capsules), sizes[POOLS] = {SIZE_MAX, SIZE_MAX, SIZE_MAX};
    const block **blocks = malloc((count + 1) * sizeof *blocks);
    if (!blocks) return PyErr_NoMemory();
    borrowed b = {0};
    Py_ssize_t shape[] = {ANY, ANY};
    float *hidden = array(&b, hidden_object, "hidden", "f", PyBUF_WRITABLE, 2, shape);
    layer_inputs given = {0};
    bool valid = hidden && read_layer_inputs(&b, inputs_object, shape[0], &given), done = false;
    for (size_t i = 0; valid && i < count; i++)
        valid = (blocks[i] = unseal(PyTuple_GetItem(capsules, (Py_ssize_t)i), "block", NULL)) &&
                require(blocks[i]->width == (size_t)shape[1], "hidden and a block differ in width") &&
                can_run(blocks[i], &given, sizes);
    batch batch = {.rows = (size_t)shape[0]};
    if (valid && smaller(sizes[PAGES], smaller(sizes[SLIDING_PAGES], sizes[STATES])) != SIZE_MAX)
        valid = read_batch(&b, batch_object, batch.rows, sizes[PAGES], &batch) &&
                (sizes[SLIDING_PAGES] == SIZE_MAX || read_sliding_pages(&b, sliding_object, sizes[SLIDING_PAGES], &batch)) &&
                (sizes[STATES] == SIZE_MAX || read_states(&b, states_object, sizes[STATES], &batch));
    batch.layer_inputs = given;
    if (valid) WITH_POOL(done = active->run_blocks(blocks, count, &batch, hidden));
    free(blocks);
    return conclude(&b, valid, done);
}

static PyObject *py_add_normalised(PyObject *self, PyObject *args) {
    PyObject *hidden_object, *term_object, *weight;
    norm norm;
    float scale, *hidden, *term = NULL;
    if (!PyArg_ParseTuple(args, "OOOff", &hidden_object, &term_object, &weight, &norm.epsilon, &scale)) return NULL;
    borrowed b = {0};
    Py_ssize_t shape[] = {ANY, ANY};
    bool valid = (hidden = array(&b, hidden_object, "hidden", "f", PyBUF_WRITABLE, 2, shape)) &&
                 (term = array(&b, term_object, "term", "f", 0, 2, shape)) &&
                 optional_floats(&b, weight, "norm", (size_t)shape[1], &norm.weight);
    if (valid) WITH_POOL(active->add_normalised(hidden, term, (size_t)shape[0], (size_t)shape[1], norm, scale));
    return conclude(&b, valid, true);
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
    {"matrix", (PyCFunction)(void (*)(void))py_matrix, METH_VARARGS | METH_KEYWORDS, NULL},
    {"attention", (PyCFunction)(void (*)(void))py_attention, METH_VARARGS | METH_KEYWORDS, NULL},
    {"activation", (PyCFunction)(void (*)(void))py_activation, METH_VARARGS | METH_KEYWORDS, NULL},
    {"mixture", (PyCFunction)(void (*)(void))py_mixture, METH_VARARGS | METH_KEYWORDS, NULL},
    {"recurrence", py_recurrence, METH_VARARGS, NULL},
    {"block", py_block, METH_VARARGS, NULL},
    {"recurrent_block", py_recurrent_block, METH_VARARGS, NULL},
    {"moe_block", py_moe_block, METH_VARARGS, NULL},
    {"branch_block", py_branch_block, METH_VARARGS, NULL},
    {"linear", py_linear, METH_VARARGS, NULL},
    {"attend", py_attend, METH_VARARGS, NULL},
    {"recur", py_recur, METH_VARARGS, NULL},
    {"run_blocks", py_run_blocks, METH_VARARGS, NULL},
    {"add_normalised", py_add_normalised, METH_VARARGS, NULL},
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
