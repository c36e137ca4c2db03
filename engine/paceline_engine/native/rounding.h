/* Rounds a staged chunk of one row, in place, to what the weights' arithmetic takes. */

/* For integer weights, the first half of a staged chunk has the codes, and the second has this for each run. */
typedef struct __attribute__((may_alias)) {
    float scale;
    int32_t start; /* a sum's first value, which takes the weights' middle code off again */
    int32_t total; /* of the codes */
    float scaled_total;
} run_terms;
enum { MAX_RUNS = CHUNK / 8 };

INLINE const run_terms *terms_of(const float *x) { return (const run_terms *)(x + CHUNK / 2); }

/* Whether a product takes four 8-bit inputs at a time. If not, it takes them as pairs of int16, with the same result. */
INLINE bool takes_quads(const matrix *m) {
    return m->narrow_inputs && (QUADS == INT32_QUADS || (QUADS == INT16_QUADS && middle_code(m->format) < 128));
}

INLINE bool takes_bf16_pairs(const matrix *m) { return BF16_PAIRS && m->narrow_inputs && is_bf16(m->format); }

/* To the nearest, with ties to even. */
static void round_to_bf16(float *x) {
    for (size_t i = 0; i < CHUNK; i += LANES) {
        vec value = load(x + i);
        uvec bits = (uvec)value;
        vec rounded = (vec)((bits + 0x7fffu + (bits >> 16 & 1u)) & 0xffff0000u);
        store(x + i, pick((ivec)(value == value), rounded, splat(NAN)));
    }
    if (!BF16_PAIRS) return;
    uint32_t single[CHUNK], pairs[CHUNK / 2];
    memcpy(single, x, sizeof single);
    for (size_t i = 0; i < CHUNK / 2; i++) pairs[i] = single[2 * i] | single[2 * i + 1] >> 16;
    memcpy(x, pairs, sizeof pairs);
}

/* Returns the scale. It is not finite if an input is not. */
INLINE float round_to_codes(const float *x, const size_t count, float largest_code, int32_t *codes) {
    int32_t bits[CHUNK], peak_bits = 0;
    float peak;
    memcpy(bits, x, count * sizeof *x);
    for (size_t i = 0; i < count; i++) peak_bits = (bits[i] & INT32_MAX) > peak_bits ? bits[i] & INT32_MAX : peak_bits;
    memcpy(&peak, &peak_bits, sizeof peak);
    const float scale = (peak < 1e-30f ? 1e-30f : peak) / largest_code, inverse = 1 / scale;
    for (size_t i = 0; i < count; i++) {
        float shifted = __builtin_fmaf(x[i], inverse, ROUNDER);
        memcpy(bits + i, &shifted, sizeof shifted);
        codes[i] = (int16_t)bits[i];
    }
    return scale;
}

/* With 8 bits of weight and 7 of CHUNK, 15 bits of input cannot overflow an int32 sum. */
INLINE void round_runs(const matrix *weight, const size_t run, float *x) {
    const bool narrow = weight->narrow_inputs, quads = takes_quads(weight);
    const int32_t bias = (quads && SIGNED_QUADS ? 128 : 0) - middle_code(weight->format);
    int32_t codes[CHUNK];
    run_terms terms[MAX_RUNS];
    const float chunk_scale = narrow ? 0 : round_to_codes(x, CHUNK, INT16_MAX, codes);
    for (size_t r = 0; r < CHUNK / run; r++) {
        int32_t *own = codes + r * run, total = 0, second = 0;
        const float scale = narrow ? round_to_codes(x + r * run, run, INT8_MAX, own) : chunk_scale;
        for (int32_t i = 0; i < (int32_t)run; i++) total += own[i], second += i & 2 ? own[i] : 0;
        terms[r] = (run_terms){scale, bias * total, total, scale * (float)total};
        if (quads && QUADS == INT16_QUADS) /* a sum for the first two inputs of each four, and one for the others */
            terms[r].start = (int32_t)((uint16_t)(bias * (total - second)) | (uint32_t)(bias * second) << 16);
    }
    if (quads) {
        int8_t bytes[CHUNK];
        for (size_t i = 0; i < CHUNK; i++) bytes[i] = (int8_t)codes[i];
        memcpy(x, bytes, sizeof bytes);
    } else { /* inputs 0 and 2 of each four meet the weights' even bytes, and then 1 and 3 the odd ones */
        int16_t pairs[CHUNK];
        for (size_t i = 0; i < CHUNK; i += 4)
            UNROLLED for (size_t j = 0; j < 4; j++) pairs[i + j] = (int16_t)codes[i + j / 2 + j % 2 * 2];
        memcpy(x, pairs, sizeof pairs);
    }
    memcpy(x + CHUNK / 2, terms, CHUNK / run * sizeof *terms);
}

static void round_to_integers(const matrix *weight, float *x) {
    switch (run_inputs(weight)) { /* constant lengths make vector loops */
    case 8: round_runs(weight, 8, x); break;
    case 16: round_runs(weight, 16, x); break;
    case 32: round_runs(weight, 32, x); break;
    case 64: round_runs(weight, 64, x); break;
    default: round_runs(weight, CHUNK, x);
    }
}
