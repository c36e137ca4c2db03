/* Random matrices in every format, with their values. Written from formats.h, and from GGUF's block layouts. */

typedef struct {
    matrix packed;
    double *values; /* [outputs][stored inputs] */
} weight;

/* Writes a random value for input `i` of a group, and returns it. `scale` is a power of two, so that every format
 * holds the value exactly. */
static float random_value(const matrix *m, uint8_t *group, size_t i, size_t column, float scale, int8_t zero) {
    const format f = m->format;
    const float fp4[] = {-6, -4, -3, -2, -1.5f, -1, -0.5f, 0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    uint8_t *line = group + scale_bytes(f) + i / line_inputs(f) * line_bytes(f);
    int level = (int)below(255) - 127;
    float value = (float)level * scale;
    uint32_t bits, code = below(f >= FP4 ? 15 : f == INT4 ? 16 : 127);
    memcpy(&bits, &value, 4);
    uint16_t brain = (uint16_t)(bits >> 16);
    uint16_t half = level ? (uint16_t)((brain & 0x8000) | (((bits & 0x7fffffff) >> 13) - (112 << 10))) : 0;
    if (f == FP32) memcpy(line + column * 4, &value, 4);
    if (f == FP16) memcpy(line + column * 2, &half, 2);
    if (f == BF16) memcpy(line + column * 4 + (i % 2 ? 0 : 2), &brain, 2);
    if (f == INT8) line[i % 8 / 4 * WORDS + column * 4 + i % 4] = (uint8_t)(level + 128), value = (float)(level - zero) * scale;
    if (f == FP8) {
        line[column] = (uint8_t)(code | (level < 0) << 7);
        value = ldexpf((float)(code % 8 + (code < 8 ? 0 : 8)), (code < 8 ? 1 : (int)code / 8) - 10) * (level < 0 ? -scale : scale);
    }
    if (f >= INT4) {
        line[column * 4 + i % 4] |= (uint8_t)(code << i % 8 / 4 * 4);
        value = (f >= FP4 ? 2 * fp4[code] : (float)((int)code - zero)) * scale;
    }
    scale *= f == FP8 ? 256 : 1;
    memcpy(&bits, &scale, 4);
    bits |= (uint8_t)zero;
    if (f == MXFP4) group[column] = (uint8_t)(ilogbf(2 * scale) + 127);
    else if (is_scaled(f)) memcpy(group + column * 4, &bits, 4);
    return value;
}

static double from_fp16(const uint8_t *p) { return ldexp(1024 + (p[1] & 3) * 256 + p[0], (p[1] >> 2 & 31) - 25); }
static int nibble(const uint8_t *p, size_t i, size_t apart) { return p[i / (2 * apart) * apart + i % apart] >> i / apart % 2 * 4 & 15; }

/* Weight `i` of a GGUF block, whose fields are in the order of formats.h. */
static double block_value(format f, const uint8_t *b, size_t i) {
    const int iq4[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    const double d = from_fp16(b);
    const size_t j = i / 32;
    const uint8_t *s = b + 4;
    switch (f) {
    case Q8_0: return d * (b[2 + i] - 128);
    case Q4_0: return d * (nibble(b + 2, i, 16) - 8);
    case IQ4_NL: return d * iq4[nibble(b + 2, i, 16)];
    case IQ4_XS: return d * (nibble(s, j, 1) + (b[2 + j / 4] >> j % 4 * 2 & 3) * 16 - 32) * iq4[nibble(b + 8, i, 16)];
    case Q6_K:
        s = b + 18 + i / 128 * 96;
        return d * (int8_t)b[2 + i / 16] * (nibble(s, i % 128, 64) + (s[64 + i % 32] >> j % 4 * 2 & 3) * 16 - 32);
    default: {
        int scale = j < 4 ? s[j] & 63 : (s[j + 4] & 15) + (s[j - 4] >> 6) * 16;
        int least = j < 4 ? s[j + 4] & 63 : (s[j + 4] >> 4) + (s[j] >> 6) * 16;
        int code = f == Q4_K ? nibble(b + 16, i, 32) : nibble(b + 48, i, 32) + (b[16 + i % 32] >> j & 1) * 16;
        return d * scale * code - from_fp16(b + 2) * least;
    }
    }
}

static void random_block(const matrix *m, uint8_t *to, size_t column, double *values) {
    const format f = m->format;
    const size_t size = panel_bytes(m, m->group) / PANEL, first = f == Q4_K || f == Q5_K || f == IQ4_XS ? 4 : 2;
    const int exponents[] = {[Q8_0] = 5, [Q4_0] = 9, [IQ4_NL] = 5, [Q4_K] = 2, [Q5_K] = 1, [Q6_K] = 1, [IQ4_XS] = 1};
    uint8_t block[256] = {0};
    for (size_t i = 0; i < size; i++) block[i] = (uint8_t)below(256);
    block[1] = (uint8_t)((block[1] & 3) | exponents[f] << 2);
    if (f == Q4_K || f == Q5_K) block[3] = (uint8_t)((block[3] & 3) | 5 << 2);
    for (size_t i = 0; i < size; i++) {
        size_t width = i < first ? 2 : 4, within = (i < first ? i : i - first) % width;
        to[(i - within) * PANEL + column * width + within] = block[i];
    }
    for (size_t i = 0; i < m->group; i++) values[i] = block_value(f, block, i);
}

/* The table leaves out some high bytes that occur, so that there are exceptions. */
static void compress(matrix *m) {
    static const uint8_t high_bytes[16] = {0x3d, 0xbd, 0x3c, 0xbc, 0x3e, 0xbe, 0x3a, 1, 2, 3, 4, 5, 6, 7, 8, 0};
    const matrix wide = *m;
    const size_t panels = ceil_div(m->outputs, PANEL), chunks = ceil_div(m->inputs, CHUNK), count = panel_bytes(&wide, m->inputs) / 2;
    m->format = BF12;
    uint8_t *data = take(panels, panel_bytes(m, m->inputs));
    int32_t *starts = take(panels * chunks + 1, sizeof *starts), found = 0;
    uint32_t *entries = take(panels * count, sizeof *entries);
    for (size_t p = 0; p < panels; p++)
        for (size_t i = 0; i < count; i++) {
            const uint8_t *value = wide.data + (p * count + i) * 2, *code = memchr(high_bytes, value[1], 16);
            const size_t line = i / (2 * PANEL), place = i % (2 * PANEL) / 8 * 16 + line % 2 * 8 + i % 8, pair = line % 4 / 2;
            uint8_t *to = data + p * panel_bytes(m, m->inputs) + line / 4 * line_bytes(BF12) + place;
            to[(1 + pair) * WORDS] = value[0];
            if (code) *to |= (uint8_t)((code - high_bytes) << 4 * pair);
            else entries[found++] = (uint32_t)(i % (CHUNK * PANEL)) | (uint32_t)(value[0] | value[1] << 8) << 16;
            starts[p * chunks + i / (CHUNK * PANEL) + 1] = found;
        }
    m->data = data, m->high_bytes = high_bytes, m->exceptions = (exceptions){starts, entries};
}

/* The shape picks the group size, and whether there are zeros and an order. An order fills GGUF's blocks. */
static weight random_weight(format wanted, size_t outputs, size_t inputs) {
    const format f = wanted == BF12 ? BF16 : wanted;
    size_t panels = ceil_div(outputs, PANEL);
    size_t group = is_gguf(f) ? block_inputs(f) : is_scaled(f) ? (size_t)CHUNK >> (outputs + inputs) % 5 : CHUNK;
    size_t stored = is_gguf(f) ? ceil_div(inputs, group) * group : inputs + (is_scaled(f) && outputs % 3 == 1 ? 37 : 0);
    weight w = {{f, outputs, inputs, NULL, random_floats(panels * PANEL, 0.5f), group,
                 f == INT4 || (f == INT8 && outputs % 2), stored, NULL}, take(outputs * stored, sizeof(double))};
    const matrix *m = &w.packed;
    uint8_t *data = take(panels, panel_bytes(m, stored));
    int32_t *order = stored > inputs ? take(stored, sizeof *order) : NULL;
    for (size_t i = 0; order && i < stored; i++) order[i] = is_gguf(f) && i >= inputs ? -1 : (int32_t)below((uint32_t)inputs + 1) - 1;
    w.packed.data = data, w.packed.order = order;
    for (size_t o = 0; o < outputs; o++)
        for (size_t i = 0; i < stored; i += is_gguf(f) ? group : 1) {
            uint8_t *start = data + o / PANEL * panel_bytes(m, stored) + i / group * panel_bytes(m, group);
            float scale = 1.f / (float)((f >= INT4 ? 32 : 512) << (o + i / group) % 3);
            int8_t zero = (int8_t)(m->zeros ? (int)((o * 7 + i / group) % 17) - (f == INT8) * 8 : 0);
            if (is_gguf(f))
                random_block(m, start, o % PANEL, w.values + o * stored + i);
            else
                w.values[o * stored + i] = random_value(m, start, i % group, o % PANEL, scale, zero);
        }
    if (wanted == BF12) compress(&w.packed);
    return w;
}
