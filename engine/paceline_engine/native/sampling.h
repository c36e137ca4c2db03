/* Filters, noise and top-k without a sort. noise.py defines the noise; this must agree with it. */

/* Logits, padded to whole stripes with values that weigh nothing, and the weight of each. */
typedef struct {
    float *values, *weights;
    size_t count;
} weighed;

/* Drops the values below `least`. */
static void compact(weighed *w, float least) {
    size_t kept = 0;
    vec dropped = splat(nextafterf(least, -INFINITY));
    for (size_t i = 0; i < w->count; i += LANES) {
        if (!any_above(load(w->values + i), dropped)) continue;
        for (size_t j = i; j < i + LANES; j++) {
            float value = w->values[j];
            w->values[kept] = value, w->weights[kept] = w->weights[j];
            kept += value >= least;
        }
    }
    for (; kept % STRIPE; kept++) w->values[kept] = -INFINITY, w->weights[kept] = 0;
    w->count = kept;
}

/* The largest value whose weight, with that of all above it, reaches `target`. Bisects between actual values,
 * and drops what is ruled out as soon as that is most of the array. */
static float threshold(weighed *w, float high, float target) {
    float low = -FLT_MAX;
    while (low < high) {
        float middle = low / 2 + high / 2;
        if (middle <= low) middle = high;
        vec sums[STRIPE_VECS] = {0}, least_above = splat(high), most_below = splat(low);
        ivec counts = {0};
        for (size_t i = 0; i < w->count; i += STRIPE)
            UNROLLED for (int v = 0; v < STRIPE_VECS; v++) {
                vec x = load(w->values + i + v * LANES);
                ivec above = (ivec)(x >= splat(middle));
                sums[v] += pick(above, load(w->weights + i + v * LANES), splat(0));
                least_above = lesser(pick(above, x, splat(high)), least_above);
                most_below = greater(pick(above, splat(low), x), most_below);
                counts -= above;
            }
        if (vecs_total(sums) < target) {
            high = greatest_lane(most_below);
            continue;
        }
        low = -greatest_lane(-least_above);
        size_t count = 0;
        for (int i = 0; i < LANES; i++) count += (size_t)counts[i];
        if (count < w->count / 8) compact(w, low);
    }
    return low;
}

/* Sums exp((x - most) * sharpness), and keeps the terms if `terms` is given. */
INLINE float exponentiate(const float *x, size_t count, float most, float sharpness, float *terms) {
    vec sums[STRIPE_VECS] = {0};
    for (size_t i = 0; i < count; i += STRIPE)
        UNROLLED for (int v = 0; v < STRIPE_VECS; v++) {
            vec term = exponential((load(x + i + v * LANES) - splat(most)) * splat(sharpness));
            if (terms) store(terms + i + v * LANES, term);
            sums[v] += term;
        }
    return vecs_total(sums);
}

/* The least logit that top-k and then top-p keep. `w` holds a copy of the logits. */
static float filter(weighed w, size_t size, float most, sampling how) {
    float least = -FLT_MAX;
    if (how.top_k && how.top_k < size) {
        for (size_t i = 0; i < w.count; i++) w.weights[i] = 1;
        least = threshold(&w, most, (float)how.top_k);
        compact(&w, least);
    }
    if (how.top_p < 1) {
        float total = exponentiate(w.values, w.count, most, 1 / how.temperature, w.weights);
        least = fmaxf(least, threshold(&w, most, how.top_p * total));
    }
    return least;
}

INLINE uvec scramble(uvec h) {
    h = (h ^ h >> 16) * 0x85ebca6bu;
    h = (h ^ h >> 13) * 0xc2b2ae35u;
    return h ^ h >> 16;
}

INLINE vec gumbel(uvec tokens, uint64_t stream) {
    uvec bits = scramble(scramble(tokens + (uint32_t)stream) ^ (uint32_t)(stream >> 32));
    vec uniform = lesser(to_float((ivec)(bits >> 1 | 1)) * splat(0x1p-31f), splat(1 - 0x1p-24f));
    /* -ln(1 - uniform), with what the subtraction rounds away put back. */
    vec rest = splat(1) - uniform;
    return -logarithm((uniform - (splat(1) - rest)) - logarithm(rest));
}

static void perturb(float *scores, size_t count, float most, float least, sampling how) {
    uint64_t stream = how.key + (how.position + 1) * 0x9e3779b97f4a7c15u;
    stream = (stream ^ stream >> 30) * 0xbf58476d1ce4e5b9u;
    stream = (stream ^ stream >> 27) * 0x94d049bb133111ebu;
    stream ^= stream >> 31;
    vec dropped = splat(nextafterf(least, -INFINITY)), sharpness = splat(1 / how.temperature);
    uvec tokens = {0};
    for (int i = 0; i < LANES; i++) tokens[i] = (uint32_t)i;
    for (size_t i = 0; i < count; i += LANES, tokens += (uint32_t)LANES) {
        vec x = load(scores + i), score = splat(-INFINITY);
        if (any_above(x, dropped))
            score = pick((ivec)(x > dropped), (x - splat(most)) * sharpness + gumbel(tokens, stream), score);
        store(scores + i, score);
    }
}

/* Of equal scores, the lower token comes first. */
static size_t rank(const float *scores, size_t size, size_t count, int32_t *tokens) {
    size_t found = 0;
    float worst = -INFINITY;
    for (size_t i = 0; i < size; i += LANES) {
        if (!any_above(load(scores + i), splat(worst))) continue;
        for (size_t token = i; token < i + LANES; token++) {
            if (!(scores[token] > worst)) continue;
            size_t at = found < count ? found++ : count - 1;
            for (; at && scores[tokens[at - 1]] < scores[token]; at--) tokens[at] = tokens[at - 1];
            tokens[at] = (int32_t)token;
            if (found == count) worst = scores[tokens[count - 1]];
        }
    }
    return found;
}

static bool top_tokens(const float *logits, size_t size, sampling how, size_t *count, int32_t *tokens,
                       float *probabilities) {
    size_t padded = ceil_div(size, STRIPE) * STRIPE;
    bool filtered = how.temperature > 0 && (how.top_k || how.top_p < 1);
    float *scores = allocate_floats(padded * (filtered ? 3 : 1));
    if (!scores) return false;
    memcpy(scores, logits, size * sizeof(float));
    for (size_t i = size; i < padded; i++) scores[i] = -INFINITY;
    vec peak = splat(-INFINITY);
    for (size_t i = 0; i < padded; i += LANES) peak = greater(lesser(load(scores + i), splat(INFINITY)), peak);
    float most = greatest_lane(peak), least = -FLT_MAX; /* a NaN has become infinity */

    if (isfinite(most)) {
        if (filtered) {
            memcpy(scores + padded, scores, padded * sizeof(float));
            least = filter((weighed){scores + padded, scores + 2 * padded, padded}, size, most, how);
        }
        if (how.temperature > 0) perturb(scores, padded, most, least, how);
        *count = rank(scores, padded, *count, tokens);
        float best = scores[tokens[0]], total = exponentiate(scores, padded, best, 1, NULL);
        for (size_t i = 0; i < *count; i++) probabilities[i] = exponential(splat(scores[tokens[i]] - best))[0] / total;
    } else {
        *count = 0;
    }
    free(scores);
    return true;
}
