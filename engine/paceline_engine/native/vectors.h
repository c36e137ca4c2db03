/* Arithmetic on vectors that gives the same bits at any width. */

typedef int32_t ivec __attribute__((vector_size(sizeof(vec))));
typedef uint32_t uvec __attribute__((vector_size(sizeof(vec))));
typedef uint16_t ushorts __attribute__((vector_size(sizeof(vec))));

/* Sums go through STRIPE partial sums, whatever LANES is: element i belongs to partial i % STRIPE. */
enum { STRIPE = 16, STRIPE_VECS = STRIPE / LANES };

#define ROUNDER 0x1.8p23f /* adding it leaves the nearest integer in the low bits */

INLINE vec load(const void *p) {
    vec x;
    memcpy(&x, p, sizeof x);
    return x;
}

INLINE void store(void *p, vec x) { memcpy(p, &x, sizeof x); }
INLINE vec pick(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
/* Both give b where a is NaN. */
INLINE vec greater(vec a, vec b) { return pick((ivec)(a > b), a, b); }
INLINE vec lesser(vec a, vec b) { return pick((ivec)(a < b), a, b); }
INLINE vec to_float(ivec x) { return __builtin_convertvector(x, vec); }

INLINE float greatest_lane(vec x) {
    float most = x[0];
    for (int i = 1; i < LANES; i++) most = x[i] > most ? x[i] : most;
    return most;
}

INLINE float stripe_total(float partial[STRIPE]) {
    UNROLLED for (int half = STRIPE / 2; half; half /= 2)
        for (int i = 0; i < half; i++) partial[i] += partial[i + half];
    return partial[0];
}

INLINE float vecs_total(const vec sums[STRIPE_VECS]) {
    float partial[STRIPE];
    memcpy(partial, sums, sizeof partial);
    return stripe_total(partial);
}

/* `count` is a multiple of LANES. */
INLINE float greatest(const float *x, size_t count) {
    vec most[4]; /* independent maxima hide the comparison's latency */
    UNROLLED for (int v = 0; v < 4; v++) most[v] = splat(-INFINITY);
    size_t i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES)
        UNROLLED for (int v = 0; v < 4; v++) most[v] = greater(load(x + i + v * LANES), most[v]);
    for (; i < count; i += LANES) most[0] = greater(load(x + i), most[0]);
    return greatest_lane(greater(greater(most[0], most[1]), greater(most[2], most[3])));
}

/* e^x for x up to 80. Exactly 0 below -80, which keeps slow denormals out of later products. */
INLINE vec exponential(vec x) {
    vec shifted = multiply_add(x, splat(1.44269504f), splat(ROUNDER)), n = shifted - splat(ROUNDER);
    vec r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
    const float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
    vec series = splat(1.f / 5040);
    UNROLLED for (int i = 0; i < 7; i++) series = multiply_add(series, r, splat(taylor[i]));
    vec power = (vec)(((uvec)shifted + 127) << 23);
    return pick((ivec)(x < splat(-80)), splat(0), series * power);
}

/* ln x for normal, positive x: with x = 2^n m and m near 1, ln m = 2 atanh((m - 1) / (m + 1)). */
INLINE vec logarithm(vec x) {
    ivec n = ((ivec)x - (ivec)splat(0.70710678f)) >> 23;
    vec m = (vec)((uvec)x - ((uvec)n << 23));
    vec s = (m - splat(1)) / (m + splat(1)), square = s * s;
    const float odd[] = {2.f / 7, 2.f / 5, 2.f / 3, 2};
    vec series = splat(2.f / 9);
    UNROLLED for (int i = 0; i < 4; i++) series = multiply_add(series, square, splat(odd[i]));
    return multiply_add(to_float(n), splat(0.69314718f), series * s);
}

/* x * sigmoid(gate) */
INLINE vec times_sigmoid(vec x, vec gate) { return x / (splat(1) + exponential(lesser(-gate, splat(80)))); }

/* Near 0 the exponential form loses digits, so a series takes over there. NaN stays NaN. */
INLINE vec hyperbolic_tangent(vec x) {
    const float odd[] = {-17.f / 315, 2.f / 15, -1.f / 3, 1};
    vec series = splat(62.f / 2835);
    UNROLLED for (int i = 0; i < 4; i++) series = multiply_add(series, x * x, splat(odd[i]));
    uvec sign = (uvec)x & 0x80000000u;
    vec size = (vec)((uvec)x ^ sign), decay = exponential(size * splat(-2));
    vec ratio = (splat(1) - decay) / (splat(1) + decay);
    return pick((ivec)(size > splat(0.25f)), (vec)((uvec)ratio | sign), series * x);
}

/* In place. `count` is a multiple of LANES. */
INLINE void apply_softcap(float *x, size_t count, float cap) {
    for (size_t i = 0; i < count; i += LANES) store(x + i, hyperbolic_tangent(load(x + i) / splat(cap)) * splat(cap));
}

/* What RMS normalisation multiplies x by, before its weight. */
static float inverse_rms(const float *x, size_t count, float epsilon) {
    vec sums[STRIPE_VECS] = {0};
    size_t i = 0;
    for (; i + STRIPE <= count; i += STRIPE)
        UNROLLED for (int v = 0; v < STRIPE_VECS; v++) {
            vec part = load(x + i + v * LANES);
            sums[v] = multiply_add(part, part, sums[v]);
        }
    float total = vecs_total(sums);
    for (; i < count; i++) total += x[i] * x[i];
    return 1 / sqrtf(total / (float)count + epsilon);
}
