/* Turns Python objects into checked C data. On a mismatch these set a Python error and return NULL or false. */
#include <Python.h>

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "../paceline.h"

enum { MAX_ARRAYS = 8, MAX_OWNERS = 5, ANY = -1 };

/* The buffers and objects that must outlive some C data. */
typedef struct {
    Py_buffer views[MAX_ARRAYS];
    PyObject *owners[MAX_OWNERS];
    size_t view_count, owner_count;
    span *spans;
    expert *experts;
} borrowed;

static void give_back(borrowed *b) {
    while (b->view_count) PyBuffer_Release(&b->views[--b->view_count]);
    while (b->owner_count) Py_DecRef(b->owners[--b->owner_count]);
    free(b->spans);
    free(b->experts);
}

static bool require(bool condition, const char *message) {
    if (!condition) PyErr_SetString(PyExc_ValueError, message);
    return condition;
}

/* Finds `given` in `names`, which ends with NULL. */
static bool one_of(const char *const *names, const char *given, const char *what, int *index) {
    for (*index = 0; names[*index]; ++*index)
        if (!strcmp(names[*index], given)) return true;
    return PyErr_Format(PyExc_ValueError, "unknown %s '%s'", what, given), false;
}

static bool valid_softcap(float cap) { return require(cap >= 0 && isfinite(cap), "softcap must be finite and not negative"); }

/* A C-contiguous, aligned array of one of the struct `types`. Fills in each dimension given as ANY. */
static void *array(borrowed *b, PyObject *object, const char *name, const char *types, int flags, int rank,
                   Py_ssize_t *shape) {
    Py_buffer *view = &b->views[b->view_count];
    if (PyObject_GetBuffer(object, view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | flags)) return NULL;
    b->view_count++;
    if (strlen(view->format) != 1 || !strchr(types, view->format[0]))
        return PyErr_Format(PyExc_ValueError, "%s has element type '%s', not one of '%s'", name, view->format, types);
    if (view->len && (uintptr_t)view->buf % (size_t)view->itemsize)
        return PyErr_Format(PyExc_ValueError, "%s is not aligned", name);
    if (view->ndim != rank)
        return PyErr_Format(PyExc_ValueError, "%s has %d dimensions, not %d", name, view->ndim, rank);
    for (int i = 0; i < rank; i++) {
        if (shape[i] != ANY && shape[i] != view->shape[i])
            return PyErr_Format(PyExc_ValueError, "dimension %d of %s is %zd, not %zd", i, name, view->shape[i], shape[i]);
        shape[i] = view->shape[i];
    }
    return view->buf ? view->buf : (void *)view; /* an empty array is never read, but is no error */
}

/* `count` floats, or None for NULL. */
static bool optional_floats(borrowed *b, PyObject *object, const char *name, size_t count, const float **out) {
    *out = NULL;
    return object == Py_None || (*out = array(b, object, name, "f", 0, 1, (Py_ssize_t[]){(Py_ssize_t)count}));
}

/* A batch arrives as one int32 array. Each span is: rows, start, nodes, its pages, its nodes' parents. */
static bool read_batch(borrowed *b, PyObject *object, size_t rows, size_t pool_pages, batch *out) {
    Py_ssize_t length = ANY;
    const int32_t *at = array(b, object, "batch", "i", 0, 1, &length);
    if (!at) return false;
    if (!(b->spans = malloc(((size_t)length / 3 + 1) * sizeof(span)))) return PyErr_NoMemory(), false;
    *out = (batch){.spans = b->spans};
    for (const int32_t *end = at + length; at < end;) {
        if (!require(end - at >= 3 && at[0] > 0 && at[1] >= 0 && at[2] >= 0, "a span's sizes are out of range")) return false;
        span s = {(size_t)at[0], (size_t)at[1], (size_t)at[2], .pages = at + 3};
        size_t pages = ceil_div(s.start + s.rows, PAGE);
        if (!require(s.nodes < s.start + s.rows, "a span's tree has no trunk") ||
            !require(pages + s.nodes <= (size_t)(end - s.pages), "the batch ends inside a span"))
            return false;
        s.parents = s.pages + pages;
        for (size_t i = 0; i < pages; i++)
            if (!require(s.pages[i] >= 0 && (size_t)s.pages[i] < pool_pages, "a page is outside the pool")) return false;
        for (size_t i = 0; i < s.nodes; i++)
            if (!require(s.parents[i] >= -1 && s.parents[i] < (int64_t)i, "a parent must come before its child")) return false;
        at = s.parents + s.nodes;
        out->rows += s.rows;
        b->spans[out->count++] = s;
    }
    return require(out->rows == rows, "the batch and the activations differ in rows");
}

/* The sliding pages of a batch that has been read, span after span. */
static bool read_sliding_pages(borrowed *b, PyObject *object, size_t pool_pages, const batch *batch) {
    Py_ssize_t length = 0;
    for (size_t i = 0; i < batch->count; i++) length += (Py_ssize_t)ceil_div(b->spans[i].start + b->spans[i].rows, PAGE);
    const int32_t *at = array(b, object, "sliding_pages", "i", 0, 1, &length);
    for (Py_ssize_t i = 0; at && i < length; i++)
        if (!require(at[i] >= 0 && (size_t)at[i] < pool_pages, "a page is outside the pool")) return false;
    for (span *s = b->spans; at && s < b->spans + batch->count; s++) {
        s->sliding_pages = at;
        at += ceil_div(s->start + s->rows, PAGE);
    }
    return at;
}
