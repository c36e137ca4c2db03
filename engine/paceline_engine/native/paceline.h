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

#include "formats.h"

enum {
    PAGE = 32,     /* tokens in a KV page */
    TILE_ROWS = 6, /* the most rows that share one pass over a weight */
    MAX_THREADS = 256,
    STATE_NODES = 32, /* the most nodes of a tree in a recurrent layer */
    MAX_TAPS = 16,
    NO_STATE = -1,
    MAX_EXPERTS = 2048,
};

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
    const int32_t *sliding_pages; /* in place of `pages`, for the layers that have a pool of their own */
    /* Only recurrent layers read the rest, which is a StateUse of cache/pages.py. */
    int32_t source, target;
    size_t kept_count, save_count;
    const int32_t *kept, *saves; /* saves: pairs of a position and a state, by rising position */
} span;

/* What a step's rows bring to particular blocks, beside the hidden state: Gemma 4's per-layer embeddings. */
typedef struct {
    const float *values; /* [rows][count][size] */
    size_t count, size;
} layer_inputs;

typedef struct {
    size_t rows, count;
    const span *spans;
    layer_inputs layer_inputs;
} batch;

/* Where a layer's keys and values come from. */
typedef enum {
    OWN_KV,         /* its input has both */
    KEYS_AS_VALUES, /* its input has only keys, which are also the values before either is normalised */
    SHARED_KV,      /* its input has neither: it reads the pages that an earlier layer has written */
} kv_source;

/* One layer's attention and its KV pages. A row of its input is the queries, the keys and the values. */
typedef struct {
    size_t heads, kv_heads, head_size; /* head_size is a multiple of 16 */
    size_t window;                     /* in positions; 0 for none */
    float scale;
    format kv_format; /* FP32, FP16 or FP8 */
    size_t pages;
    uint8_t *keys;   /* [kv_heads][pages][head_size][PAGE] */
    uint8_t *values; /* [kv_heads][pages][PAGE][head_size] */
    norm query_norm, key_norm, value_norm;
    size_t rotary_pairs;      /* dimension i below this rotates with dimension i + rotary_pairs; the rest stay */
    const float *frequencies; /* [rotary_pairs] */
    float rotary_scale;
    float softcap;      /* a score s becomes softcap * tanh(s / softcap); 0 for none */
    const float *sinks; /* [heads]: a score that joins the softmax and has no value; or NULL */
    bool gated;         /* each query is followed by a gate, whose sigmoid multiplies that head's result */
    kv_source kv_source;
    bool slides; /* whether it has a span's sliding_pages */
} attention;

/* The parts of a row of the input, in vectors of head_size. */
static inline size_t query_vectors(const attention *a) { return a->heads * (a->gated ? 2 : 1); }
static inline size_t input_vectors(const attention *a) {
    return query_vectors(a) + a->kv_heads * (a->kv_source == OWN_KV ? 2 : a->kv_source == KEYS_AS_VALUES ? 1 : 0);
}

/* One recurrent layer and its states. Recurrence in models/mixers.py gives the formulas.
 * The channels and a head's sizes are multiples of 16. Without heads it is only a convolution. */
typedef struct {
    size_t channels, taps, heads, key_heads, key_size, value_size;
    bool delta;
    const float *kernel, *bias;           /* [taps][channels], [channels] */
    const float *rate, *step_bias, *skip; /* [heads] */
    float least_step, most_step;
    norm norm; /* with a weight, each head's result is normalised, and multiplied by the SiLU of gates that follow the input */
    size_t states;
    float *history;  /* [states][taps - 1][channels] */
    float *matrices; /* [states][heads][strips][key_size][columns of a strip] */
    float *inputs;   /* [states][STATE_NODES][recurrent_inputs] */
} recurrence;

static inline size_t recurrent_inputs(const recurrence *r) { return r->channels + r->heads * (1u + r->delta); }
static inline size_t recurrent_outputs(const recurrence *r) { return r->heads ? r->heads * r->value_size : r->channels; }
static inline size_t recurrent_row(const recurrence *r) { return recurrent_inputs(r) + (r->norm.weight ? recurrent_outputs(r) : 0); }

/* GELU is the tanh approximation. CLAMPED_SILU is gpt-oss's: g * sigmoid(alpha * g) with g at most `limit`,
 * and its multiplier is clamped to +-limit and then raised by 1. */
typedef enum { SILU, GELU, RELU_SQUARED, CLAMPED_SILU } nonlinearity;

/* What multiplies the nonlinearity's result. */
typedef enum {
    UP_COLUMNS,    /* each panel of the product holds 32 gate columns and their 32 up columns */
    NO_MULTIPLIER, /* nothing */
    LAYER_INPUT,   /* the row's layer input number `input` */
} multiplier;

/* What happens between an MLP's two products. All zeros mean SwiGLU. */
typedef struct {
    nonlinearity function;
    multiplier multiplier;
    size_t input;
    float alpha, limit;
} activation;

typedef struct {
    matrix up, down;
    activation activation; /* takes no layer input */
} expert;

/* Each row gets the weighted sum of the `top_k` experts with the greatest scores; the lowest index wins a tie.
 * A score is the softmax or the sigmoid of the router's logits, and is also the expert's weight. */
typedef struct {
    size_t count, top_k;
    const expert *experts;
    bool shared;               /* experts[count] serves every row, weighted by 1 or by its gate's sigmoid */
    matrix router;             /* `count` outputs, and one more if the shared expert has a gate */
    norm router_norm;          /* with a weight, the router has this in place of the block's norm */
    bool sigmoid, normalize;   /* normalize: a row's weights are scaled to sum to 1 */
    const float *score_bias;   /* [count], added to the scores only to choose; or NULL */
    size_t groups, top_groups; /* with several groups of consecutive experts, only the best are chosen from */
    const float *scales;       /* [count], which multiply the weights last; or NULL */
} mixture;

typedef enum {
    MLP,       /* f = down(activation(up(x))) */
    ATTENTION, /* f = down(attention(up(x), more[0](x), more[1](x))) */
    RECURRENT, /* f = down(recurrence(up(x), more[0](x), more[1](x))) */
    MOE,       /* f = mixture(x) */
    BRANCHES,  /* f = the sum of post_norm(f(norm(hidden))) of two blocks of other kinds; it has no norm itself */
} block_kind;

/* Part of a decoder layer: hidden = (hidden + post_norm(f(norm(hidden)))) * scale.
 * Without `residual`, f's result replaces hidden, so that an all-reduce can sum the shards of a block.
 * The post-norm and the scale are then left to the caller, who has add_normalised for them. */
typedef struct block {
    block_kind kind;
    size_t width;
    norm norm, post_norm;
    float scale;
    bool residual;
    matrix up, down;
    /* Their outputs follow up's. They are apart since their formats may differ: a recurrent block's gates of the
     * state and of the output, or attention's keys and values. One without outputs is absent. */
    matrix more[2];
    union {
        activation activation;
        const attention *attention;
        const recurrence *recurrence;
        const mixture *mixture;
        const struct block *branches[2];
    };
} block;

static inline size_t projected_row(const block *b) { return b->up.outputs + b->more[0].outputs + b->more[1].outputs; }

typedef struct {
    float temperature; /* 0 for greedy */
    size_t top_k;      /* 0 for no limit */
    float top_p;
    uint64_t key, position;
} sampling;

/* One instruction set's kernels. Those that return bool return false when memory runs out. */
typedef struct {
    const char *name;
    /* out[rows][outputs] = norm(x[rows][inputs]) * weight + bias, under a softcap unless that is 0 */
    bool (*linear)(const matrix *weight, norm norm, const float *x, size_t rows, float softcap, float *out);
    /* Caches the keys and values of qkv[rows][input_vectors][head_size], which it overwrites,
     * and writes out[rows][heads][head_size]. */
    bool (*attend)(const attention *layer, const batch *batch, float *qkv, float *out);
    /* From inputs[rows][recurrent_row] to out[rows][recurrent_outputs]. Updates the spans' states. */
    bool (*recur)(const recurrence *layer, const batch *batch, const float *inputs, float *out);
    /* Applies the blocks in turn to hidden[batch->rows][width]. */
    bool (*run_blocks)(const block *const *blocks, size_t count, const batch *batch, float *hidden);
    /* hidden[rows][width] = (hidden + norm(term)) * scale */
    void (*add_normalised)(float *hidden, const float *term, size_t rows, size_t width, norm norm, float scale);
    /* Finds up to *count tokens with the best noisy scores, best first, and the softmax of those scores.
     * Sets *count to the number found: none if the logits hold NaN or have no finite maximum. */
    bool (*top_tokens)(const float *logits, size_t size, sampling how, size_t *count, int32_t *tokens,
                       float *probabilities);
} kernels;

/* Lists the variants that this processor can run, fastest first, and returns their number. */
enum { MAX_VARIANTS = 3 };
size_t usable_kernels(const kernels *found[MAX_VARIANTS]);
/* The cores for which the kernels are tuned differently. ZEN_5 includes later ones. Set by usable_kernels. */
typedef enum { OTHER_CORE, INTEL, ZEN_5 } core;
extern core this_core;

typedef void (*task)(const void *job, size_t index, size_t thread);
/* Resizes the pool; the caller is thread 0. Returns the number of threads that could be had. */
size_t set_threads(size_t count);
size_t thread_count(void);
/* Runs work(job, i, thread) for each i below count, and returns when all are done. */
void parallel_for(task work, const void *job, size_t count);

#endif
