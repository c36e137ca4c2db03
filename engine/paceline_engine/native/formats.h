/* How weights are stored.
 *
 * A matrix is [panel][group][the group's scales, then its lines], so that a product reads it as one stream.
 * A line holds `line_inputs` inputs of PANEL columns.
 *
 * FP32, FP16, FP8  [PANEL]. FP8 is E4M3, read as 1/256 of its value.
 * BF16             [PANEL] 32-bit words, with the first of two inputs in the high half.
 * BF12             Four BF16 lines in three quarters of the room. Each 16 bytes of the first [4 * PANEL] have, in
 *                  their low nibbles, an index into `high_bytes` for the weights in the same 16 bytes of BF16 lines 0
 *                  and 1, and in their high nibbles for lines 2 and 3. The next two [4 * PANEL] have the low bytes.
 * INT8             [2][PANEL][4] codes, each its value plus 128.
 * INT4             [PANEL][4] bytes, with inputs 0 to 3 in the low nibbles and 4 to 7 in the high ones.
 * FP4, MXFP4       As INT4. The codes are E2M1 by rank: 0 is -6, 7 is 0 and 14 is 6.
 *
 * FP8, INT8, INT4 and FP4 have PANEL float scales for each group; FP4's are halved. With `zeros`, a scale's lowest byte
 * is an int8 to subtract from the group's values. MXFP4 has PANEL E8M0 bytes: the scale is 2^(byte - 127).
 *
 * The GGUF types keep the fields of their blocks, and a group is a block. Each 16-bit field becomes [PANEL] of
 * them, and these come first. Each 32-bit word of the other fields becomes [PANEL] words. Q8_0's codes are raised
 * by 128, and Q6_K's fields are in the order of use: scales, and then the low and high bits of each half. */

enum {
    PANEL = 64,  /* output columns that are stored together */
    CHUNK = 128, /* inputs that are staged together, and the most that share a scale */
    WORDS = 4 * PANEL, /* the bytes of a 32-bit word for each column */
};

typedef enum {
    FP32, FP16, BF16, BF12, FP8,
    INT8, INT4, FP4, MXFP4,
    Q8_0, Q4_0, IQ4_NL, Q4_K, Q5_K, Q6_K, IQ4_XS,
} format;

static inline size_t ceil_div(size_t a, size_t b) { return (a + b - 1) / b; }
static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
static inline bool is_bf16(format f) { return f == BF16 || f == BF12; }
static inline bool is_scaled(format f) { return f >= FP8; }
static inline bool is_integer(format f) { return f >= INT8; }
static inline bool is_gguf(format f) { return f >= Q8_0; }
static inline size_t block_inputs(format f) { return f >= Q4_K ? 256 : 32; }
static inline size_t value_bytes(format f) { return f == FP32 ? 4 : f == FP8 ? 1 : 2; } /* of a float format */
static inline size_t line_inputs(format f) { return f == BF16 ? 2 : f == BF12 || is_integer(f) ? 8 : 1; }

static inline size_t line_bytes(format f) {
    switch (f) {
    case FP8: return PANEL;
    case FP16: return 2 * PANEL;
    case Q5_K: return 5 * PANEL;
    case BF12: return 12 * PANEL;
    case Q6_K: return 6 * PANEL;
    case INT8: case Q8_0: return 8 * PANEL;
    default: return WORDS;
    }
}

static inline size_t scale_bytes(format f) {
    switch (f) {
    case MXFP4: return PANEL;
    case Q8_0: case Q4_0: case IQ4_NL: return 2 * PANEL;
    case IQ4_XS: return 8 * PANEL;
    case Q4_K: case Q5_K: return 16 * PANEL;
    case Q6_K: return 18 * PANEL;
    default: return is_scaled(f) ? WORDS : 0;
    }
}

/* The weights of a BF12 matrix whose high byte is not among `high_bytes`. */
typedef struct {
    const int32_t *starts;   /* [panels * chunks + 1]: where each chunk's entries start */
    const uint32_t *entries; /* a weight's index among its chunk's 16-bit values, and in the high half its bits */
} exceptions;

typedef struct {
    format format;
    size_t outputs, inputs;
    const uint8_t *data;
    const float *bias; /* padded to whole panels, or NULL */
    size_t group;      /* a GGUF block, or a divisor of CHUNK that is a multiple of 8; CHUNK without scales */
    bool zeros;
    size_t stored_inputs; /* `inputs`, unless there is an order */
    const int32_t *order; /* for each stored input, the input that it meets, or -1 for a 0; or NULL */
    /* Whether inputs are rounded to bf16 for bf16 weights, and to 8 bits for integer ones. Otherwise the former
     * meet fp32, and the latter 16-bit integers. */
    bool narrow_inputs;
    const uint8_t *high_bytes; /* [16] */
    exceptions exceptions;
} matrix;

static inline size_t panel_bytes(const matrix *m, size_t inputs) {
    return ceil_div(inputs, line_inputs(m->format)) * line_bytes(m->format) +
           ceil_div(inputs, m->group) * scale_bytes(m->format);
}

/* An integer format's codes count up from 0. This one is taken from them all, so that sums stay small. */
static inline int32_t middle_code(format f) {
    switch (f) {
    case Q4_K: return 0;
    case INT4: case Q4_0: return 8;
    case FP4: case MXFP4: return 12;
    case Q5_K: return 16;
    case Q6_K: return 32;
    default: return 128;
    }
}

/* How many inputs make one integer sum. They share the weights' scale, and if they are narrow have one of their own.
 * Unless the codes take 8 bits, half of a narrow run's products fit in an int16, which AVX2 relies on. */
static inline size_t run_inputs(const matrix *m) {
    const format f = m->format;
    /* Q8_0's weights are so exact that rounding the inputs is most of its error. */
    if (is_gguf(f)) return f == Q6_K || f == Q8_0 ? 16 : 32;
    return m->narrow_inputs ? smaller(m->group, f <= INT4 ? 64 : 32) : m->group;
}
