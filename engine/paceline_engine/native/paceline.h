/* Paceline's CPU kernels: the data layouts and the entry points. Nothing here knows Python or torch.
 *
 * Every output value has one summation order, fixed by the model's shape alone. So its bits do not depend on
 * the other rows, the tree, the thread count or the instruction set. Build with -ffp-contract=off.
 *
 * Callers check shapes, and make one call at a time (top_tokens excepted). */
#ifndef PACELINE_H
#define PACELINE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    PANEL = 64,  /* output columns that are stored together */
    CHUNK = 128, /* inputs that are summed together, and that share an int8 scale */
    PAGE = 32,   /* tokens in a KV page */
    MAX_THREADS = 256,
};

typedef enum { FP32, FP16, BF16, INT8 } format;

static inline size_t ceil_div(size_t a, size_t b) { return (a + b - 1) / b; }
static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t value_bytes(format f) { return f == FP32 ? 4 : f == INT8 ? 1 : 2; }
static inline size_t scale_bytes(format f) { return f == INT8 ? PANEL * sizeof(float) : 0; }

/* A weight, stored [panel][input][PANEL] so that a product reads it as one stream.
 * BF16 pairs column c with column c + 32 in a 32-bit word: a shift and a mask widen both.
 * INT8 is [panel][pair of inputs][PANEL][2], padded to whole pairs, with PANEL float scales before each CHUNK
 * of inputs. It meets activations rounded to 16 bits, in integer arithmetic. */
typedef struct {
    format format;
    size_t outputs, inputs;
    const uint8_t *data;
    const float *bias; /* padded to whole panels, or NULL */
} matrix;

static inline size_t panel_bytes(format f, size_t inputs) {
    size_t padded = f == INT8 ? inputs + inputs % 2 : inputs;
    return padded * PANEL * value_bytes(f) + ceil_div(inputs, CHUNK) * scale_bytes(f);
}

/* RMS normalisation; a NULL weight means none. */
typedef struct {
    const float *weight;
    float epsilon;
} norm;

/* One sequence's part of a step. Its `rows` new tokens go to the slots from `start` on. The last `nodes`
 * slots, new or cached, form a tree under the slot before them; the other slots are the trunk. */
typedef struct {
    size_t rows, start, nodes;
    const int32_t *pages;   /* the page of each PAGE slots */
    const int32_t *parents; /* [nodes]: an earlier node, or -1 for the trunk's last slot */
} span;

typedef struct {
    size_t rows, count;
    const span *spans;
} batch;

/* One layer's attention and its KV pages. */
typedef struct {
    size_t heads, kv_heads, head_size; /* head_size is a multiple of 16 */
    size_t window;                     /* in positions; 0 for none */
    float scale;
    format kv_format; /* FP32 or FP16 */
    size_t pages;
    uint8_t *keys;   /* [kv_heads][pages][head_size][PAGE] */
    uint8_t *values; /* [kv_heads][pages][PAGE][head_size] */
    norm query_norm, key_norm;
    const float *frequencies; /* rotary, [head_size / 2], or NULL */
    float rotary_scale;
} attention;

/* Half a decoder layer: hidden += down(f(up(norm(hidden)))).
 * With `attention`, `up` gives queries, keys and values, and f attends. Without, each panel of `up` holds
 * 32 gate columns and their 32 up columns, and f is SwiGLU.
 * Without `residual` the result replaces hidden, so that an all-reduce can sum the shards of a block. */
typedef struct {
    norm norm;
    matrix up, down;
    const attention *attention;
    bool residual;
} block;

typedef struct {
    float temperature; /* 0 for greedy */
    size_t top_k;      /* 0 for no limit */
    float top_p;
    uint64_t key, position;
} sampling;

/* One instruction set's kernels. Those that return bool return false when memory runs out. */
typedef struct {
    const char *name;
    /* out[rows][outputs] = norm(x[rows][inputs]) * weight + bias */
    bool (*linear)(const matrix *weight, norm norm, const float *x, size_t rows, float *out);
    /* Caches the keys and values of qkv[rows][heads + 2 * kv_heads][head_size], which it overwrites,
     * and writes out[rows][heads][head_size]. */
    bool (*attend)(const attention *layer, const batch *batch, float *qkv, float *out);
    /* Applies the blocks in turn to hidden[batch->rows][width]. */
    bool (*run_blocks)(const block *const *blocks, size_t count, const batch *batch, float *hidden);
    /* Finds up to *count tokens with the best noisy scores, best first, and the softmax of those scores.
     * Sets *count to the number found: none if the logits hold NaN or have no finite maximum. */
    bool (*top_tokens)(const float *logits, size_t size, sampling how, size_t *count, int32_t *tokens,
                       float *probabilities);
} kernels;

/* Lists the variants that this processor can run, fastest first, and returns their number. */
enum { MAX_VARIANTS = 2 };
size_t usable_kernels(const kernels *found[MAX_VARIANTS]);

typedef void (*task)(const void *job, size_t index, size_t thread);
/* Resizes the pool; the caller is thread 0. Returns the number of threads that could be had. */
size_t set_threads(size_t count);
size_t thread_count(void);
/* Runs work(job, i, thread) for each i below count, and returns when all are done. */
void parallel_for(task work, const void *job, size_t count);

#endif
