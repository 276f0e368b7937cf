/* Reading and writing a stretch of one row as fp32. The loops are branch-free so that the compiler vectorises them. */

INLINE int32_t bits_of(float value) {
    int32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float float_of(int32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

enum { MAGNITUDE = 0x7FFFFFFF, INFINITE = 0x7F800000, QUIET_NAN = 0x7FC00000 };

INLINE int32_t pick(bool condition, int32_t yes, int32_t no) { return no ^ ((yes ^ no) & -(int32_t)condition); }

/* Rounds a magnitude to the nearest even value of a format with these mantissa bits and this exponent bias. */
INLINE int32_t narrow(int32_t magnitude, int mantissa, int bias) {
    int dropped = 23 - mantissa;
    int32_t odd = (magnitude >> dropped) & 1;
    int32_t normal = (magnitude - ((127 - bias) << 23) + (1 << (dropped - 1)) - 1 + odd) >> dropped;
    /* Adding a number whose last place is one subnormal step makes the processor do the rounding. */
    int32_t offset = (128 - bias + dropped) << 23;
    int32_t subnormal = bits_of(float_of(magnitude) + float_of(offset)) - offset;
    return pick(magnitude < (128 - bias) << 23, subnormal, normal);
}

INLINE float largest_code(int type) { return type == E4M3 ? 448.0f : 57344.0f; }

INLINE uint8_t to_fp8(float value, int type) {
    int32_t bits = bits_of(value), magnitude = bits & MAGNITUDE, limit = bits_of(largest_code(type));
    int32_t clamped = magnitude < limit ? magnitude : limit;
    int32_t code = type == E4M3 ? narrow(clamped, 3, 7) : narrow(clamped, 2, 15);
    return (uint8_t)(pick(magnitude > INFINITE, 0x7F, code) | ((bits >> 24) & 0x80));
}

INLINE uint16_t to_f16(float value) {
    int32_t bits = bits_of(value), magnitude = bits & MAGNITUDE, overflow = bits_of(65536.0f);
    int32_t half = narrow(magnitude < overflow ? magnitude : overflow, 10, 15);
    return (uint16_t)(pick(magnitude > INFINITE, 0x7E00, half) | ((bits >> 16) & 0x8000));
}

INLINE uint16_t to_bf16(float value) {
    uint32_t bits = (uint32_t)bits_of(value);
    return (uint16_t)pick((bits & MAGNITUDE) > INFINITE, 0x7FC0, (int32_t)((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16));
}

INLINE float from_bf16(uint16_t bits) { return float_of((int32_t)((uint32_t)bits << 16)); }

INLINE float from_f16(uint16_t half) {
    int32_t magnitude = half & 0x7FFF;
    int32_t normal = (magnitude << 13) + pick(magnitude >= 0x7C00, 224 << 23, 112 << 23);
    int32_t bits = pick(magnitude < 0x400, bits_of((float)magnitude * 0x1p-24f), normal);
    return float_of(bits | (int32_t)((uint32_t)(half & 0x8000) << 16));
}

INLINE void *element(const Matrix *m, int64_t row, int64_t column) {
    return m->data + (row * m->stride + column) * item_size(m->type);
}

INLINE int64_t block_of(int64_t index, int64_t extent) { return extent == WHOLE ? 0 : extent == 1 ? index : index / extent; }

/* The part of a stretch of columns that lies in one block. `start` counts from the stretch's first column. */
typedef struct {
    int64_t block, start, count;
} Run;

INLINE Run first_run(int64_t column, int64_t count, int64_t extent) {
    return (Run){block_of(column, extent), 0, extent == WHOLE ? count : smaller(count, extent - column % extent)};
}

INLINE Run next_run(Run run, int64_t count, int64_t extent) {
    return (Run){run.block + 1, run.start + run.count, smaller(extent, count - run.start - run.count)};
}

/* The first mantissa bit makes 2^-127 of the least byte, and NaN of the greatest. */
INLINE float from_e8m0(uint8_t byte) { return float_of(byte << 23 | ((uint8_t)(byte + 1) < 2) << 22); }

/* The scales along one row. */
typedef struct {
    const char *first;
    int64_t step, width; /* the bytes from one scale to the next, and the columns that each covers */
    int type, shift;
} RowScales;

INLINE RowScales scales_of(const Matrix *m, int64_t row) {
    static const float one = 1.0f;
    if (!m->scale) return (RowScales){(const char *)&one, 0, WHOLE, F32, 0};
    int64_t width = m->block_columns, step = m->scale_column_stride * item_size(m->scale_type);
    return (RowScales){scale_address(m, block_of(row, m->block_rows), 0), step, width, m->scale_type,
                       width == WHOLE ? 63 : __builtin_ctzll((uint64_t)width)};
}

INLINE float block_scale(RowScales scales, int64_t block) {
    const void *at = scales.first + block * scales.step;
    return scales.type == E8M0 ? from_e8m0(*(const uint8_t *)at) : *(const float *)at;
}

/* For the matmuls, whose blocks are WHOLE or a power of two wide, and so need no division. */
INLINE float scale_in(RowScales scales, int64_t column) { return block_scale(scales, column >> scales.shift); }

/* MX has so many scales that the kernels for few tokens take its whole blocks in a loop with less to do for each.
 * That loop reads the least scale, 2^-127, as zero, and NaN as infinity. */
enum { MX_WIDTH = 32 };

INLINE bool is_mx(const Matrix *m) {
    return m->scale_type == E8M0 && m->block_columns == MX_WIDTH && m->scale_column_stride == 1;
}

INLINE float mx_scale(RowScales scales, int64_t column) { return float_of((uint8_t)scales.first[column >> 5] << 23); }

INLINE Pair decode_tail(const uint8_t *codes, int64_t count, int type) {
    uint8_t padded[PAIR] = {0};
    memcpy(padded, codes, (size_t)count);
    return decode_pair(padded, type);
}

INLINE void decode_run(const uint8_t *codes, int64_t count, int type, float scale, float *to) {
    int64_t i = 0;
    for (; i + PAIR <= count; i += PAIR) {
        Pair pair = decode_pair(codes + i, type);
        store(to + i, pair.low * decode_gain(type) * scale);
        store(to + i + LANES, pair.high * decode_gain(type) * scale);
    }
    if (i < count) {
        Pair pair = decode_tail(codes + i, count - i, type);
        pair = (Pair){pair.low * decode_gain(type) * scale, pair.high * decode_gain(type) * scale};
        memcpy(to + i, &pair, (size_t)(count - i) * sizeof(float));
    }
}

/* FP8 values come out scaled. */
static void read_row(const Matrix *m, int64_t row, int64_t column, int64_t count, float *restrict to) {
    const void *from = element(m, row, column);
    const uint16_t *halves = from;
    if (m->type == F32)
        memcpy(to, from, (size_t)count * sizeof(float));
    else if (m->type == BF16)
        for (int64_t i = 0; i < count; i++) to[i] = from_bf16(halves[i]);
    else if (m->type == F16)
        for (int64_t i = 0; i < count; i++) to[i] = from_f16(halves[i]);
    else {
        RowScales scales = scales_of(m, row);
        for (Run run = first_run(column, count, scales.width); run.count; run = next_run(run, count, scales.width)) {
            const uint8_t *codes = (const uint8_t *)from + run.start;
            if (m->type == E4M3)
                decode_run(codes, run.count, E4M3, block_scale(scales, run.block), to + run.start);
            else
                decode_run(codes, run.count, E5M2, block_scale(scales, run.block), to + run.start);
        }
    }
}

/* FP8 values go in already scaled. */
static void write_row(const Matrix *m, int64_t row, int64_t column, int64_t count, const float *restrict from) {
    void *to = element(m, row, column);
    uint16_t *halves = to;
    uint8_t *codes = to;
    if (m->type == F32)
        memcpy(to, from, (size_t)count * sizeof(float));
    else if (m->type == BF16)
        for (int64_t i = 0; i < count; i++) halves[i] = to_bf16(from[i]);
    else if (m->type == F16)
        for (int64_t i = 0; i < count; i++) halves[i] = to_f16(from[i]);
    else if (m->type == E4M3)
        for (int64_t i = 0; i < count; i++) codes[i] = to_fp8(from[i], E4M3);
    else
        for (int64_t i = 0; i < count; i++) codes[i] = to_fp8(from[i], E5M2);
}
