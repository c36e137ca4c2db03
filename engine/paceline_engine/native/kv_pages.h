/* Normalises and rotates a step's keys and values, and stores them in their pages. */

/* One layer's attention in one step. */
typedef struct {
    const attention *layer;
    const layout *layout;
    const float *cos_sin;
    float *qkv, *out;
    float *scratch; /* attention_floats() for each thread */
} attending;

INLINE float *input_vector(const attending *job, size_t row, size_t index) {
    return job->qkv + (row * input_vectors(job->layer) + index) * job->layer->head_size;
}

INLINE size_t page_offset(const attention *a, const band *b, size_t kv_head, size_t slot) {
    const int32_t *pages = a->slides ? b->span->sliding_pages : b->span->pages;
    return (kv_head * a->pages + (size_t)pages[slot / PAGE]) * PAGE * a->head_size * value_bytes(a->kv_format);
}

static void normalise_and_rotate(const attending *job, size_t row, norm norm, float *restrict x) {
    size_t size = job->layer->head_size, half = job->layer->rotary_pairs;
    if (norm.weight) {
        float factor = inverse_rms(x, size, norm.epsilon);
        for (size_t i = 0; i < size; i++) x[i] = x[i] * factor * norm.weight[i];
    }
    const float *cos_sin = job->cos_sin + row * 2 * half;
    size_t i = 0;
    for (; i + LANES <= half; i += LANES) {
        vec a = load(x + i), b = load(x + half + i), cosine = load(cos_sin + i), sine = load(cos_sin + half + i);
        store(x + i, a * cosine - b * sine);
        store(x + half + i, b * cosine + a * sine);
    }
    for (; i < half; i++) { /* the pairs may end in the middle of a vector */
        float a = x[i], b = x[half + i], cosine = cos_sin[i], sine = cos_sin[half + i];
        x[i] = a * cosine - b * sine;
        x[half + i] = b * cosine + a * sine;
    }
}

/* The nearest E4M3, ties to even. `x` is at most 448 in size. */
INLINE uint8_t to_fp8(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    uint32_t size = bits & 0x7fffffffu, normal = ((size + 0x7ffff + (size >> 20 & 1)) >> 20) - (120 << 3);
    return (uint8_t)((bits >> 24 & 0x80) | (fabsf(x) < 0x1p-6f ? (uint32_t)rintf(fabsf(x) * 512) : normal));
}

INLINE vec load_cached(format f, const uint8_t *p) {
    if (f == FP8) return load_fp8(p) * splat(256);
    return f == FP16 ? load_fp16(p) : load(p);
}

/* Stored values are kept finite: a slot with weight 0 must add nothing. */
INLINE void cache_head(const attention *a, const float *x, norm norm, uint8_t *page, size_t first, const size_t stride) {
    vec limit = splat(a->kv_format == FP8 ? 448 : a->kv_format == FP16 ? 65504 : FLT_MAX);
    vec factor = splat(norm.weight ? inverse_rms(x, a->head_size, norm.epsilon) : 1);
    for (size_t d = 0; d < a->head_size; d += LANES) {
        vec part = load(x + d);
        if (norm.weight) part = part * factor * load(norm.weight + d);
        vec finite = lesser(greater(part, -limit), limit);
        if (a->kv_format == FP8) {
            for (size_t i = 0; i < LANES; i++) page[first + (d + i) * stride] = to_fp8(finite[i]);
        } else if (a->kv_format == FP16) {
            uint16_t halves[LANES];
            store_fp16(halves, finite);
            for (size_t i = 0; i < LANES; i++) ((uint16_t *)page)[first + (d + i) * stride] = halves[i];
        } else {
            for (size_t i = 0; i < LANES; i++) ((float *)page)[first + (d + i) * stride] = finite[i];
        }
    }
}

static void cache_band(const void *context, size_t index, size_t thread) {
    const attending *job = context;
    const attention *a = job->layer;
    const band *b = &job->layout->bands[index % job->layout->band_count];
    size_t kv_head = index / job->layout->band_count;
    (void)thread;
    for (size_t r = 0; r < b->rows; r++) {
        size_t row = b->row + r, slot = b->slot + r, page = page_offset(a, b, kv_head, slot);
        float *key = input_vector(job, row, query_vectors(a) + kv_head);
        const float *value = a->kv_source == KEYS_AS_VALUES ? key : key + a->kv_heads * a->head_size;
        cache_head(a, value, a->value_norm, a->values + page, slot % PAGE * a->head_size, 1);
        normalise_and_rotate(job, row, a->key_norm, key);
        cache_head(a, key, (norm){0}, a->keys + page, slot % PAGE, PAGE);
    }
}
