/* Checks one variant of the kernels against naive double-precision loops, without Python.
 *
 * Usage: check [VARIANT]. Prints the variant and a digest of every output, or "none" if the processor can run
 * no variant. The inputs come from integers alone, so the digest must be the same on every machine.
 * Buffers have their exact sizes, so that a sanitizer sees any overrun. */
#include "paceline.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

static const kernels *tested;
static uint64_t digest = 0xcbf29ce484222325u, state = 1;
static void *owned[2048];
static size_t owned_count;

static void *take(size_t count, size_t size) {
    if (owned_count == COUNT(owned) || !(owned[owned_count] = calloc(count, size))) abort();
    return owned[owned_count++];
}

static void free_all(void) {
    while (owned_count) free(owned[--owned_count]);
}

static void expect(bool condition, const char *what) {
    if (condition) return;
    fprintf(stderr, "%s is wrong\n", what);
    exit(1);
}

static void record(const void *data, size_t size) {
    for (size_t i = 0; i < size; i++) digest = (digest ^ ((const uint8_t *)data)[i]) * 0x100000001b3u;
}

static void compare(const char *what, const float *actual, const double *expected, size_t count, double tolerance) {
    double largest = 0;
    for (size_t i = 0; i < count; i++) largest = fmax(largest, fabs(expected[i]));
    for (size_t i = 0; i < count; i++) expect(fabs(actual[i] - expected[i]) <= tolerance * largest, what);
    record(actual, count * sizeof(float));
}

static uint32_t below(uint32_t limit) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(state >> 33) % limit;
}

static float *random_floats(size_t count, float largest) {
    float *x = take(count, sizeof *x);
    for (size_t i = 0; i < count; i++) x[i] = ((float)below(1 << 24) / (1 << 23) - 1) * largest;
    return x;
}

static double *widened(const float *x, size_t count) {
    double *wide = take(count, sizeof *wide);
    for (size_t i = 0; i < count; i++) wide[i] = x[i];
    return wide;
}

#include "weights.h"

static void normalise(norm n, double *x, size_t size) {
    if (!n.weight) return;
    double squares = 0;
    for (size_t i = 0; i < size; i++) squares += x[i] * x[i];
    for (size_t i = 0; i < size; i++) x[i] *= n.weight[i] / sqrt(squares / (double)size + n.epsilon);
}

/* What integer weights do to their input. */
static void round_to_16_bits(double *x, size_t size) {
    for (size_t first = 0; first < size; first += CHUNK) {
        double step = 1e-35;
        for (size_t i = first; i < smaller(size, first + CHUNK); i++) step = fmax(step, fabs(x[i]) / INT16_MAX);
        for (size_t i = first; i < smaller(size, first + CHUNK); i++) x[i] = rint(x[i] / step) * step;
    }
}

/* Exactly as the kernels do, since a neighbouring step would be far off. The inputs are floats. */
static void round_narrowly(const matrix *m, double *x) {
    const size_t size = m->stored_inputs, run = is_integer(m->format) ? run_inputs(m) : 1;
    for (size_t first = 0; first < size; first += run) {
        float peak = 1e-30f;
        for (size_t i = first; i < smaller(size, first + run); i++) peak = fmaxf(peak, fabsf((float)x[i]));
        const float step = is_integer(m->format) ? peak / INT8_MAX : ldexpf(1, ilogbf(peak) - 7);
        for (size_t i = first; i < smaller(size, first + run); i++) x[i] = rint(x[i] * (1 / step)) * step;
    }
}

/* Floats and doubles can round an input to neighbouring 16-bit steps, which shows more beside 4-bit weights. */
static double tolerance(format f, double usual) { return f >= INT4 ? 5 * usual : usual; }

static double *naive_linear(const weight *w, norm n, const double *x, size_t rows) {
    size_t outputs = w->packed.outputs, inputs = w->packed.inputs, stored = w->packed.stored_inputs;
    double *out = take(rows * outputs, sizeof *out), *row = take(inputs, sizeof *row), *met = take(stored, sizeof *met);
    for (size_t r = 0; r < rows; r++) {
        normalise(n, memcpy(row, x + r * inputs, inputs * sizeof *row), inputs);
        const int32_t *order = w->packed.order;
        for (size_t i = 0; i < stored; i++) met[i] = !order ? row[i] : order[i] < 0 ? 0 : row[order[i]];
        if (w->packed.narrow_inputs)
            round_narrowly(&w->packed, met);
        else if (is_integer(w->packed.format))
            round_to_16_bits(met, stored);
        for (size_t o = 0; o < outputs; o++) {
            double sum = w->packed.bias[o];
            for (size_t i = 0; i < stored; i++) sum += met[i] * w->values[o * stored + i];
            out[r * outputs + o] = sum;
        }
    }
    return out;
}

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }
static double capped(double x, double cap) { return cap ? cap * tanh(x / cap) : x; }

static void check_linear(format f, bool narrow, bool normalised, const size_t shape[3]) {
    const size_t rows = shape[0], outputs = shape[1], inputs = shape[2];
    weight w = random_weight(f, outputs, inputs);
    w.packed.narrow_inputs = narrow;
    norm n = {normalised ? random_floats(inputs, 2) : NULL, 1e-5f};
    float *x = random_floats(rows * inputs, 1), *out = take(rows * outputs, sizeof *out);
    double *expected = naive_linear(&w, n, widened(x, rows * inputs), rows);
    for (float softcap = 0; softcap <= 5; softcap += 5) {
        for (size_t i = 0; i < rows * outputs; i++) expected[i] = capped(expected[i], softcap);
        expect(tested->linear(&w.packed, n, x, rows, softcap, out), "linear's status");
        compare("linear", out, expected, rows * outputs, tolerance(f, 1e-5));
    }
    const core real = this_core;
    float *again = take(rows * outputs, sizeof *again);
    for (this_core = OTHER_CORE; this_core <= ZEN_5; this_core++) {
        expect(tested->linear(&w.packed, n, x, rows, 5, again), "linear's status");
        expect(!memcmp(again, out, rows * outputs * sizeof *out), "the bits with another core's tuning");
    }
    this_core = real;
    free_all();
}

/* Output o has the scale byte o and one weight, 0.5, which meets a 1. The other input makes the rounding step 1. */
static void check_e8m0(void) {
    enum { OUTPUTS = 255 };
    matrix m = {MXFP4, OUTPUTS, 8, .group = 32, .stored_inputs = 8};
    uint8_t *data = take(ceil_div(OUTPUTS, PANEL), panel_bytes(&m, 8));
    for (size_t o = 0; o < OUTPUTS; o++) {
        uint8_t *panel = data + o / PANEL * panel_bytes(&m, 8);
        panel[o % PANEL] = (uint8_t)o;
        memcpy(panel + PANEL + o % PANEL * 4, (uint8_t[]){0x78, 0x77, 0x77, 0x77}, 4);
    }
    m.data = data;
    float x[8] = {1, INT16_MAX}, *out = take(OUTPUTS, sizeof *out);
    expect(tested->linear(&m, (norm){0}, x, 1, 0, out), "linear's status");
    for (int o = 0; o < OUTPUTS; o++) expect(out[o] == ldexpf(0.5f, o - 127), "an E8M0 scale");
    free_all();
}

/* With narrow inputs, a subnormal weight, input or product counts as 0. The caller's arithmetic is left as it was. */
static void check_subnormals(void) {
    const uint16_t weights[] = {0x0040, 0x7e00, 0x2000};
    const float inputs[] = {0x1p100f, 0x1p-127f, 0x1p-70f}, exact[] = {0x1p-27f, 0x1p-2f, 0x1p-133f};
    for (size_t i = 0; i < 2 * COUNT(weights); i++) {
        uint8_t *data = memcpy((uint8_t *)take(WORDS, 1) + 2, weights + i / 2, 2);
        matrix m = {BF16, 1, 1, data - 2, .group = CHUNK, .stored_inputs = 1, .narrow_inputs = i % 2};
        float out;
        expect(tested->linear(&m, (norm){0}, inputs + i / 2, 1, 0, &out), "linear's status");
        expect(out == (i % 2 ? 0 : exact[i / 2]), "a subnormal");
    }
    free_all();
}

/* Three sequences from their first token: a lone token, a trunk of three pages with a tree, and a chain. */
static const int32_t PARENTS[] = {-1, -1, 0, 1, 1, 3, 5, 6, 7, 2, 8}, PAGES[] = {2, 5, 0, 3, 1, 4};
static const span SPANS[] = {{1, 0, 0, PAGES, NULL}, {70, 0, COUNT(PARENTS), PAGES + 1, PARENTS}, {33, 0, 0, PAGES + 4, NULL}};
static const batch BATCH = {104, COUNT(SPANS), SPANS};

static attention random_attention(format f, size_t heads, size_t kv_heads, size_t size, size_t window) {
    size_t values = kv_heads * COUNT(PAGES) * PAGE * size;
    attention a = {heads, kv_heads, size, window, 0.25f, f, COUNT(PAGES), .rotary_scale = 1.125f};
    a.keys = take(values, value_bytes(f));
    a.values = take(values, value_bytes(f));
    a.frequencies = random_floats(a.rotary_pairs = size / 2, 1);
    if (window) a.query_norm = (norm){random_floats(size, 1), 1e-5f};
    if (window) a.key_norm = (norm){random_floats(size, 1), 1e-5f};
    return a;
}

/* The slots that `slot` descends from, itself first. Returns their number, which is its position plus one. */
static size_t ancestry(const span *s, size_t slot, size_t *slots) {
    size_t count = 0, trunk = s->rows - s->nodes;
    for (; slot; slot = slot >= trunk ? trunk + (size_t)s->parents[slot - trunk] : slot - 1) slots[count++] = slot;
    slots[count++] = 0;
    return count;
}

static void rotate(const attention *a, size_t position, double *x) {
    for (size_t i = 0, half = a->rotary_pairs; i < half; i++) {
        double angle = (double)position * a->frequencies[i], low = x[i], high = x[half + i];
        x[i] = (low * cos(angle) - high * sin(angle)) * a->rotary_scale;
        x[half + i] = (high * cos(angle) + low * sin(angle)) * a->rotary_scale;
    }
}

/* Normalises and rotates each row's keys, and normalises its values. Returns [rows][2][kv_heads][head_size]. */
static double *naive_cache(const attention *a, const double *qkv) {
    size_t size = a->head_size, part = a->kv_heads * size, slots[128];
    double *all = take(BATCH.rows * 2 * part, sizeof *all), *kv = all;
    for (const span *s = SPANS; s < SPANS + COUNT(SPANS); s++)
        for (size_t r = 0; r < s->rows; r++, qkv += input_vectors(a) * size, kv += 2 * part) {
            const double *keys = qkv + query_vectors(a) * size;
            memcpy(kv, keys, part * sizeof *kv);
            memcpy(kv + part, a->kv_source == OWN_KV ? keys + part : keys, part * sizeof *kv);
            for (size_t at = 0; at < part; at += size) {
                normalise(a->key_norm, kv + at, size);
                rotate(a, ancestry(s, r, slots) - 1, kv + at);
                normalise(a->value_norm, kv + part + at, size);
            }
        }
    return all;
}

static double *naive_attend(const attention *a, double *qkv, const double *kv) {
    size_t size = a->head_size, part = a->kv_heads * size, slots[128];
    double *all = take(BATCH.rows * a->heads * size, sizeof *all), *out = all;
    for (const span *s = SPANS; s < SPANS + COUNT(SPANS); kv += s->rows * 2 * part, s++)
        for (size_t r = 0; r < s->rows; r++, qkv += input_vectors(a) * size) {
            size_t count = ancestry(s, r, slots), seen = a->window ? smaller(count, a->window) : count;
            for (size_t h = 0; h < a->heads; h++, out += size) {
                double *query = qkv + h * size * (a->gated ? 2 : 1), total = a->sinks ? exp(a->sinks[h]) : 0;
                normalise(a->query_norm, query, size);
                rotate(a, count - 1, query);
                for (size_t i = 0; i < seen; i++) {
                    const double *key = kv + slots[i] * 2 * part + h / (a->heads / a->kv_heads) * size;
                    double score = 0;
                    for (size_t d = 0; d < size; d++) score += query[d] * key[d];
                    total += score = exp(capped(score * a->scale, a->softcap));
                    for (size_t d = 0; d < size; d++) out[d] += score * key[part + d];
                }
                for (size_t d = 0; d < size; d++) out[d] *= (a->gated ? sigmoid(query[size + d]) : 1) / total;
            }
        }
    return all;
}

/* Checks the layer, and then another that reads its cache. */
static void check_attend(attention a) {
    const double *kv = NULL;
    for (int turn = 0; turn < 2; turn++, a.kv_source = SHARED_KV) {
        size_t inputs = BATCH.rows * input_vectors(&a) * a.head_size, outputs = BATCH.rows * a.heads * a.head_size;
        float *qkv = random_floats(inputs, 1), *out = take(outputs, sizeof *out);
        if (!kv) kv = naive_cache(&a, widened(qkv, inputs));
        double *expected = naive_attend(&a, widened(qkv, inputs), kv);
        expect(tested->attend(&a, &BATCH, qkv, out), "attend's status");
        compare("attend", out, expected, outputs, a.kv_format == FP8 ? 0.2 : a.kv_format == FP16 ? 2e-3 : 2e-5);
    }
    free_all();
}

/* With every option. On more than 6 threads, the batch's 6 bands are cut into parts. */
static attention unusual_attention(format f, size_t size, size_t window, kv_source source) {
    attention a = random_attention(f, 3, 1, size, window);
    a.rotary_pairs = size / 8 + 1, a.softcap = 1.5f, a.gated = true, a.kv_source = source;
    a.sinks = random_floats(a.heads, 3);
    a.value_norm = (norm){random_floats(size, 1), 1e-5f};
    return a;
}

enum { WIDTH = 70 };

typedef struct {
    weight up, down;
    activation activation;
} mlp;

static mlp random_mlp(format f, size_t inner, activation a) {
    weight up = random_weight(f, a.multiplier == UP_COLUMNS ? ceil_div(inner, 32) * PANEL : inner, WIDTH);
    return (mlp){up, random_weight(f, WIDTH, inner), a};
}

static block mlp_block(const mlp *m, norm n, bool residual) {
    return (block){MLP, WIDTH, n, {0}, 1, residual, m->up.packed, m->down.packed, .activation = m->activation};
}

static double naive_function(activation a, double x) {
    switch (a.function) {
    case GELU: return x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
    case RELU_SQUARED: return x > 0 ? x * x : 0;
    case CLAMPED_SILU: return fmin(x, a.limit) * sigmoid(a.alpha * fmin(x, a.limit));
    default: return x * sigmoid(x);
    }
}

static double *naive_mlp(const mlp *m, norm n, const double *x, size_t rows, const layer_inputs *given) {
    const activation a = m->activation;
    size_t size = m->down.packed.inputs;
    double *up = naive_linear(&m->up, n, x, rows), *inner = take(rows * size, sizeof *inner);
    for (size_t r = 0; r < rows; r++)
        for (size_t i = 0; i < size; i++) {
            const double *gate = up + r * m->up.packed.outputs + (a.multiplier == UP_COLUMNS ? i / 32 * PANEL + i % 32 : i);
            double by = a.multiplier == LAYER_INPUT ? given->values[(r * given->count + a.input) * size + i] : 1;
            if (a.multiplier == UP_COLUMNS) by = a.function == CLAMPED_SILU ? fmax(-a.limit, fmin(gate[32], a.limit)) + 1 : gate[32];
            inner[r * size + i] = naive_function(a, *gate) * by;
        }
    return naive_linear(&m->down, (norm){0}, inner, rows);
}

static void check_blocks(format f, bool residual) {
    size_t rows = BATCH.rows;
    attention a = random_attention(FP32, 2, 1, 48, residual ? 0 : 9);
    weight qkv = random_weight(f, 4 * 48, WIDTH), out = random_weight(f, WIDTH, 2 * 48);
    mlp swiglu = random_mlp(f, 133, (activation){SILU, UP_COLUMNS});
    norm n = {random_floats(WIDTH, 1), 1e-5f};
    float *hidden = random_floats(rows * WIDTH, 1);

    double *x = widened(hidden, rows * WIDTH), *heads = naive_linear(&qkv, n, x, rows);
    double *change = naive_linear(&out, (norm){0}, naive_attend(&a, heads, naive_cache(&a, heads)), rows);
    for (size_t i = 0; i < rows * WIDTH; i++) x[i] = residual * x[i] + change[i];
    change = naive_mlp(&swiglu, n, x, rows, NULL);
    for (size_t i = 0; i < rows * WIDTH; i++) x[i] = residual * x[i] + change[i];

    block first = {ATTENTION, WIDTH, n, {0}, 1, residual, qkv.packed, out.packed, .attention = &a};
    block second = mlp_block(&swiglu, n, residual);
    expect(tested->run_blocks((const block *[]){&first, &second}, 2, &BATCH, hidden), "run_blocks' status");
    compare("run_blocks", hidden, x, rows * WIDTH, tolerance(f, 2e-5));
    free_all();
}

enum { EXPERTS = 6 };

typedef struct {
    mixture packed;
    weight router;
    mlp mlps[EXPERTS + 1];
    expert experts[EXPERTS + 1];
} moe;

/* The format picks the options, so that each is tried with and without the others. */
static moe *random_moe(format f) {
    const activation kinds[] = {{SILU}, {GELU}, {RELU_SQUARED, NO_MULTIPLIER}, {CLAMPED_SILU, .alpha = 1.702f, .limit = 0.5f}};
    moe *m = take(1, sizeof *m);
    m->router = random_weight(FP32, EXPERTS + (f % 3 == 2), WIDTH);
    m->packed = (mixture){EXPERTS, 1 + f % 3, m->experts, f % 3 > 0, m->router.packed, .sigmoid = f % 2,
                          .normalize = f % 4 < 2, .groups = f < INT8 ? 1 : 3, .top_groups = f < INT8 ? 1 : 2};
    if (f % 2) m->packed.score_bias = random_floats(EXPERTS, 0.2f);
    if (f > FP16) m->packed.scales = random_floats(EXPERTS, 2);
    if (f > BF16) m->packed.router_norm = (norm){random_floats(WIDTH, 1), 1e-5f};
    for (size_t e = 0; e <= EXPERTS; e++) {
        m->mlps[e] = random_mlp(f, e < EXPERTS ? 40 : 133, kinds[f % 4]);
        m->experts[e] = (expert){m->mlps[e].up.packed, m->mlps[e].down.packed, m->mlps[e].activation};
    }
    return m;
}

static size_t count_above(const double *keys, size_t count, double key) {
    size_t above = 0;
    for (size_t i = 0; i < count; i++) above += keys[i] > key;
    return above;
}

/* Every expert's weight for one row: 0 unless it is chosen. Groups have two experts. */
static void naive_route(const mixture *m, const double *logits, double *weights) {
    double keys[EXPERTS], groups[EXPERTS / 2] = {0}, total = 0, chosen = 0;
    for (size_t e = 0; e < EXPERTS; e++) total += exp(logits[e]);
    for (size_t e = 0; e < EXPERTS; e++) {
        weights[e] = m->sigmoid ? sigmoid(logits[e]) : exp(logits[e]) / total;
        groups[e / 2] += keys[e] = weights[e] + (m->score_bias ? m->score_bias[e] : 0);
    }
    for (size_t e = 0; m->groups > 1 && e < EXPERTS; e++)
        if (count_above(groups, m->groups, groups[e / 2]) >= m->top_groups) keys[e] = -INFINITY;
    for (size_t e = 0; e < EXPERTS; e++) chosen += weights[e] *= count_above(keys, EXPERTS, keys[e]) < m->top_k;
    for (size_t e = 0; e < EXPERTS; e++) weights[e] *= (m->scales ? m->scales[e] : 1) / (m->normalize ? chosen : 1);
    weights[EXPERTS] = m->router.outputs > EXPERTS ? sigmoid(logits[EXPERTS]) : m->shared;
}

static double *naive_moe(const moe *m, norm n, const double *x, size_t rows) {
    double *logits = naive_linear(&m->router, m->packed.router_norm.weight ? m->packed.router_norm : n, x, rows);
    double *out = take(rows * WIDTH, sizeof *out), weights[EXPERTS + 1];
    for (size_t e = 0; e <= EXPERTS; e++) {
        const double *result = naive_mlp(&m->mlps[e], n, x, rows, NULL);
        for (size_t r = 0; r < rows; r++) {
            naive_route(&m->packed, logits + r * m->router.packed.outputs, weights);
            for (size_t i = r * WIDTH; i < (r + 1) * WIDTH; i++) out[i] += weights[e] * result[i];
        }
    }
    return out;
}

static void naive_add(double *x, double *term, size_t rows, norm n, double scale) {
    for (size_t r = 0; r < rows; r++) normalise(n, term + r * WIDTH, WIDTH);
    for (size_t i = 0; i < rows * WIDTH; i++) x[i] = (x[i] + term[i]) * scale;
}

/* Experts alone, and then as a branch beside an MLP that takes a layer input. */
static void check_experts(format f, size_t rows) {
    const moe *m = random_moe(f);
    mlp beside = random_mlp(f, 67, (activation){GELU, LAYER_INPUT, 1});
    norm n = {random_floats(WIDTH, 1), 1e-5f}, after = {random_floats(WIDTH, 1), 1e-5f};
    batch step = {rows, .layer_inputs = {random_floats(rows * 2 * 67, 1), 2, 67}};
    float *hidden = random_floats(rows * WIDTH, 1);
    block routed = {MOE, WIDTH, n, {0}, 1, false, .mixture = &m->packed}, dense = mlp_block(&beside, n, true);

    double *expected = naive_moe(m, n, widened(hidden, rows * WIDTH), rows);
    expect(tested->run_blocks((const block *[]){&routed}, 1, &step, hidden), "the experts' status");
    compare("a mixture of experts", hidden, expected, rows * WIDTH, tolerance(f, 2e-5));

    double *x = widened(hidden, rows * WIDTH), *sum = naive_moe(m, n, x, rows);
    naive_add(sum, naive_mlp(&beside, n, x, rows, &step.layer_inputs), rows, dense.post_norm = after, 1);
    naive_add(x, sum, rows, n, 0.75);
    block both = {BRANCHES, WIDTH, {0}, n, 0.75f, true, .branches = {&routed, &dense}};
    expect(tested->run_blocks((const block *[]){&both}, 1, &step, hidden), "the branches' status");
    compare("a block of branches", hidden, x, rows * WIDTH, tolerance(f, 2e-5));
    free_all();
}

enum { STATES = 3 };

/* Takes `matrices`, [heads][key_size][value_size], through the last of `tokens`, and writes its result. */
static void naive_token(const recurrence *r, const float *const *tokens, size_t count, double *matrices, double *out) {
    double x[512];
    for (size_t c = 0; c < r->channels; c++) {
        x[c] = r->bias[c];
        for (size_t back = 0; back < smaller(r->taps, count); back++)
            x[c] += (double)tokens[count - 1 - back][c] * r->kernel[(r->taps - 1 - back) * r->channels + c];
        if (r->heads) x[c] *= sigmoid(x[c]);
        else out[c] = x[c];
    }
    for (size_t h = 0; r->delta && h < 2 * r->key_heads; h++) {
        double squares = 1e-6, *head = x + h * r->key_size;
        for (size_t k = 0; k < r->key_size; k++) squares += head[k] * head[k];
        for (size_t k = 0; k < r->key_size; k++) head[k] /= sqrt(squares * (h < r->key_heads ? (double)r->key_size : 1));
    }
    const float *gates = tokens[count - 1] + r->channels;
    for (size_t h = 0, keys = r->key_heads * r->key_size; h < r->heads; h++) {
        double step = fmin(log1p(exp(gates[h] + r->step_bias[h])), r->most_step), decay = exp(r->rate[h] * step);
        const double *query = x + h / (r->heads / r->key_heads) * r->key_size, *key = query + keys;
        for (size_t v = 0; v < r->value_size; v++) {
            double *column = matrices + h * r->key_size * r->value_size + v, value = x[2 * keys + h * r->value_size + v], known = 0;
            for (size_t k = 0; k < r->key_size; k++) known += key[k] * (column[k * r->value_size] *= decay);
            double written = r->delta ? (value - known) * sigmoid(gates[r->heads + h]) : value * step, sum = value * r->skip[h];
            for (size_t k = 0; k < r->key_size; k++) sum += query[k] * (column[k * r->value_size] += key[k] * written);
            out[h * r->value_size + v] = sum;
        }
    }
}

/* A prompt with a tree, and then a token after an accepted branch: from the state, and from one saved on the way. */
static void check_recur(size_t heads, size_t value_size, bool delta) {
    enum { TRUNK = 9, ROWS = TRUNK + COUNT(PARENTS), SAVED = 5, LATER = 1 + ROWS - SAVED };
    recurrence r = {heads ? 64 + heads * value_size : 48, heads ? 4 : 3, heads, heads ? 2 : 0, heads ? 16 : 0, value_size, delta,
                    .most_step = 1.2f, .states = STATES};
    size_t size = recurrent_inputs(&r), width = recurrent_outputs(&r), cells = heads * r.key_size * value_size;
    float *rate = random_floats(heads + 1, 0.3f), *inputs = random_floats((ROWS + LATER) * size, 2);
    for (size_t h = 0; h < heads; h++) rate[h] = -fabsf(rate[h]);
    r.rate = rate, r.step_bias = random_floats(heads + 1, 1), r.skip = random_floats(heads + 1, 1);
    r.kernel = random_floats(r.taps * r.channels, 1), r.bias = random_floats(r.channels, 1);
    r.history = random_floats(STATES * (r.taps - 1) * r.channels, 1), r.matrices = random_floats(STATES * cells + 1, 1);
    r.inputs = random_floats(STATES * STATE_NODES * size, 1);
    const int32_t accepted[] = {1, 3, 5}, save[] = {SAVED, 2};
    const span spans[] = {
        {ROWS, 0, COUNT(PARENTS), PAGES, PARENTS, .source = NO_STATE, .target = 1, .save_count = 1, .saves = save},
        {1, TRUNK + COUNT(accepted), 0, PAGES, .source = 1, .target = 1, .kept_count = COUNT(accepted), .kept = accepted},
        {LATER - 1, SAVED, 0, PAGES, .source = 2, .target = 0},
    };
    float *out = take((ROWS + LATER) * width, sizeof(float));
    expect(tested->recur(&r, &(batch){ROWS, 1, spans}, inputs, out), "memory");
    expect(tested->recur(&r, &(batch){LATER, 2, spans + 1}, inputs + ROWS * size, out + ROWS * width), "memory");

    double *expected = take((ROWS + LATER) * width, sizeof(double)), *matrices = take(cells + 1, sizeof(double));
    for (size_t row = 0; row < ROWS + LATER; row++) {
        size_t rows[ROWS + LATER], count = 0; /* those that lead to it, last first */
        for (ptrdiff_t at = (ptrdiff_t)row; at >= 0;) {
            rows[count++] = (size_t)at;
            at = at == ROWS + 1 ? SAVED - 1 : at == ROWS ? TRUNK + accepted[2] : at >= TRUNK && at < ROWS ? TRUNK + PARENTS[at - TRUNK] : at - 1;
        }
        const float *tokens[ROWS + LATER];
        memset(matrices, 0, cells * sizeof(double));
        for (size_t i = 0; i < count; i++) {
            tokens[i] = inputs + rows[count - 1 - i] * size;
            naive_token(&r, tokens, i + 1, matrices, expected + row * width);
        }
    }
    compare("recur", out, expected, (ROWS + LATER) * width, 1e-5);
    free_all();
}

static uint32_t scramble(uint32_t h) {
    h = (h ^ h >> 16) * 0x85ebca6bu;
    h = (h ^ h >> 13) * 0xc2b2ae35u;
    return h ^ h >> 16;
}

static double gumbel(sampling how, uint32_t token) {
    uint64_t s = how.key + (how.position + 1) * 0x9e3779b97f4a7c15u;
    s = (s ^ s >> 30) * 0xbf58476d1ce4e5b9u;
    s = (s ^ s >> 27) * 0x94d049bb133111ebu;
    s ^= s >> 31;
    uint32_t bits = scramble(scramble(token + (uint32_t)s) ^ (uint32_t)(s >> 32));
    return -log(-log1p(-fmin((float)(bits >> 1 | 1) * 0x1p-31, 1 - 0x1p-24)));
}

/* The weight of each token that top-k keeps, then the score of each that top-p keeps too. */
static double *naive_scores(const float *logits, size_t size, sampling how) {
    double *scores = widened(logits, size), *weights = take(size, sizeof *weights), total = 0;
    if (!how.temperature) return scores;
    for (size_t i = 0; i < size; i++) {
        size_t above = 0;
        for (size_t j = 0; j < size; j++) above += logits[j] > logits[i];
        total += weights[i] = how.top_k && above >= how.top_k ? 0 : exp(scores[i] / how.temperature);
    }
    for (size_t i = 0; i < size; i++) {
        double above = 0;
        for (size_t j = 0; j < size; j++) above += logits[j] > logits[i] ? weights[j] : 0;
        bool kept = weights[i] && (how.top_p == 1 || above < how.top_p * total);
        scores[i] = kept ? scores[i] / how.temperature + gumbel(how, (uint32_t)i) : -INFINITY;
    }
    return scores;
}

static void check_top_tokens(size_t size, sampling how) {
    float *logits = random_floats(size, 4), probabilities[4];
    double *scores = naive_scores(logits, size, how), total = 0, expected[4];
    int32_t tokens[4];
    size_t count = 4, kept = 0;
    for (size_t i = 0; i < size; i++) total += exp(scores[i]), kept += isfinite(scores[i]) != 0;
    expect(tested->top_tokens(logits, size, how, &count, tokens, probabilities), "top_tokens' status");
    expect(count == smaller(4, kept), "the number of top tokens");
    for (size_t n = 0; n < count; n++) {
        size_t best = 0;
        for (size_t i = 0; i < size; i++) best = scores[i] > scores[best] ? i : best;
        expect((size_t)tokens[n] == best, "a top token");
        expected[n] = exp(scores[best]) / total;
        scores[best] = -INFINITY;
    }
    compare("a top token's probability", probabilities, expected, count, 1e-5);
    record(tokens, count * sizeof *tokens);
    logits[size / 2] = NAN;
    expect(tested->top_tokens(logits, size, how, &count, tokens, probabilities) && !count, "the answer to NaN");
    free_all();
}

int main(int argc, char **argv) {
    const kernels *found[MAX_VARIANTS];
    for (size_t i = usable_kernels(found); i--;)
        if (argc < 2 || !strcmp(argv[1], found[i]->name)) tested = found[i];
    if (!tested) return puts("none"), 0;

    const size_t shapes[][3] = {{1, 1, 1},   {1, 130, 257}, {2, 65, 129}, {3, 64, 128},  {4, 63, 127},
                                {5, 200, 7}, {6, 33, 300},  {13, 31, 33}, {97, 70, 131}, {200, 5, 3}};
    const size_t vocabularies[] = {1, 15, 17, 1001};
    const sampling ways[] = {{0, 0, 1, 0, 0}, {0.7f, 0, 1, 1, 2}, {1, 3, 1, 3, 4}, {2, 0, 0.8f, 5, 6}, {1, 50, 0.9f, ~0ull, 8}};
    const format in_blocks[] = {FP32, FP16, BF16, FP8, INT8, INT4, FP4, MXFP4};
    for (size_t at = 0; at < COUNT(in_blocks); at++) {
        const format f = in_blocks[at];
        expect(set_threads(4 - at % 4) == 4 - at % 4, "the number of threads");
        for (size_t i = 0; i < COUNT(shapes); i++) check_linear(f, false, shapes[i][0] % 2, shapes[i]);
        check_blocks(f, at % 2 == 0);
        check_experts(f, 1);
        check_experts(f, 101);
    }
    check_e8m0();
    check_subnormals();
    for (format f = FP32; f <= FP8; f = f == FP16 ? FP8 : f + 1) {
        set_threads(2 + f % 2);
        check_attend(random_attention(f, 7, 1, 16, 0));
        check_attend(random_attention(f, 4, 2, 48, 5));
        check_attend(random_attention(f, 2, 2, 80, 40));
        check_attend(random_attention(f, 2, 1, 128, 0));
        check_attend(unusual_attention(f, 48, 5, OWN_KV));
        set_threads(7 + f % 2);
        check_attend(unusual_attention(f, 80, 40, OWN_KV));
        check_attend(unusual_attention(f, 512, 0, KEYS_AS_VALUES));
    }
    set_threads(3);
    check_recur(0, 0, false);
    check_recur(4, 48, false);
    check_recur(2, 64, true);
    for (size_t v = 0; v < COUNT(vocabularies); v++)
        for (size_t w = 0; w < COUNT(ways); w++) check_top_tokens(vocabularies[v], ways[w]);
    for (format f = BF16; f <= IQ4_XS; f++)
        for (size_t i = 0; f != FP8 && i < 2 * COUNT(shapes); i++) check_linear(f, i % 2, false, shapes[i / 2]);
    for (size_t rows = 1; rows <= 13; rows++) /* whole chunks, each of which a tile unpacks ahead */
        check_linear(BF12, rows % 2, false, (size_t[]){rows, 65, 3 * CHUNK});
    set_threads(1);
    printf("%s %016llx\n", tested->name, (unsigned long long)digest);
    return 0;
}
