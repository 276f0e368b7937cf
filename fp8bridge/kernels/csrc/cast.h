/* Quantizing, dequantizing and transposing. */

enum { STRETCH = 1024, BAND = 32, WORTH_THREADS = 1 << 16 };

INLINE int threads_for(const Matrix *m, int threads) { return m->rows * m->columns < WORTH_THREADS ? 1 : threads; }

typedef struct {
    const Matrix *x, *out;
    int rule;
    int64_t group_rows, across; /* a group of rows lies within one band and one block */
    int32_t *amax;              /* [group][across], as bits: their integer order puts NaN above infinity */
    float *factors;             /* [block][across] */
} Quantizing;

static void measure_band(const void *context, int64_t band, int worker) {
    const Quantizing *q = context;
    int64_t width = q->out->block_columns;
    float values[STRETCH];
    for (int64_t row = band * BAND; row < smaller((band + 1) * BAND, q->x->rows); row++)
        for (int64_t column = 0; column < q->x->columns; column += STRETCH) {
            int64_t count = smaller(STRETCH, q->x->columns - column);
            int32_t *restrict amax = q->amax + row / q->group_rows * q->across;
            read_row(q->x, row, column, count, values);
            if (width == 1)
                for (int64_t i = 0; i < count; i++) {
                    int32_t magnitude = bits_of(values[i]) & MAGNITUDE;
                    amax[column + i] = magnitude > amax[column + i] ? magnitude : amax[column + i];
                }
            else
                for (Run run = first_run(column, count, width); run.count; run = next_run(run, count, width)) {
                    int32_t most = amax[run.block];
                    for (int64_t i = run.start; i < run.start + run.count; i++) {
                        int32_t magnitude = bits_of(values[i]) & MAGNITUDE;
                        most = magnitude > most ? magnitude : most;
                    }
                    amax[run.block] = most;
                }
        }
}

/* The E8M0 byte of the least power of two that is at least `quotient`. */
INLINE uint8_t rounded_up(float quotient) {
    int32_t bits = bits_of(quotient) & MAGNITUDE;
    return bits > INFINITE ? 255 : bits <= 1 << 22 ? 0 : (uint8_t)smaller((bits + 0x7FFFFF) >> 23, 254);
}

/* Stores a block's scale, and returns what its values are multiplied by, or under QUOTIENT divided by. */
INLINE float choose_factor(float amax, Scaling scaling, int from, int to, void *at) {
    float *scale = at;
    if (amax < scaling.least_amax) amax = scaling.least_amax;
    if (scaling.rule == ROUND_UP) {
        uint8_t byte = *(uint8_t *)at = rounded_up(amax / largest_code(to));
        return byte ? from_e8m0((uint8_t)(254 - byte)) : 1.0f;
    }
    if (scaling.rule == QUOTIENT) {
        float quotient = amax / largest_code(to);
        quotient = from == BF16 ? from_bf16(to_bf16(quotient)) : from == F16 ? from_f16(to_f16(quotient)) : quotient;
        return *scale = quotient < scaling.least_quotient ? scaling.least_quotient : quotient;
    }
    float factor = largest_code(to) / amax;
    if (scaling.rule == POWER_OF_TWO && factor == factor) factor = float_of(bits_of(factor) & INFINITE);
    *scale = 1.0f / factor;
    return factor;
}

INLINE void apply_factors(float *restrict values, const float *factors, int step, int64_t count, int rule) {
    if (rule == QUOTIENT)
        for (int64_t i = 0; i < count; i++) values[i] /= factors[i * step];
    else
        for (int64_t i = 0; i < count; i++) values[i] *= factors[i * step];
}

static void encode_band(const void *context, int64_t band, int worker) {
    const Quantizing *q = context;
    int64_t width = q->out->block_columns, columns = q->x->columns;
    float values[STRETCH];
    for (int64_t row = band * BAND; row < smaller((band + 1) * BAND, q->x->rows); row++) {
        const float *factors = q->factors + block_of(row, q->out->block_rows) * q->across;
        for (int64_t column = 0; column < columns; column += STRETCH) {
            int64_t count = smaller(STRETCH, columns - column);
            read_row(q->x, row, column, count, values);
            if (width == 1)
                apply_factors(values, factors + column, 1, count, q->rule);
            else
                for (Run run = first_run(column, count, width); run.count; run = next_run(run, count, width))
                    apply_factors(values + run.start, factors + run.block, 0, run.count, q->rule);
            write_row(q->out, row, column, count, values);
        }
        memset(element(q->out, row, columns), 0, (size_t)(q->out->columns - columns));
    }
}

/* `out` may be wider than `x`: the rest is filled with zero codes. */
static bool quantize(const Matrix *x, const Matrix *out, Scaling scaling, int threads) {
    Quantizing q = {x, out, scaling.rule, out->block_rows % BAND ? 1 : BAND};
    q.across = block_of(x->columns - 1, out->block_columns) + 1;
    int64_t groups = divide_up(x->rows, q.group_rows), down = block_of(x->rows - 1, out->block_rows) + 1;
    int64_t block_groups = out->block_rows == WHOLE ? groups : out->block_rows / q.group_rows;
    q.amax = calloc((size_t)(groups * q.across), sizeof(int32_t));
    q.factors = allocate_floats(down * q.across);
    bool allocated = q.amax && q.factors;
    if (allocated) {
        if (!scaling.amax) run_tasks(measure_band, &q, divide_up(x->rows, BAND), threads_for(x, threads));
        for (int64_t block = 0; block < down; block++) {
            int32_t *amax = q.amax + block * block_groups * q.across;
            for (int64_t group = 1; group < smaller(block_groups, groups - block * block_groups); group++)
                for (int64_t j = 0; j < q.across; j++)
                    amax[j] = amax[group * q.across + j] > amax[j] ? amax[group * q.across + j] : amax[j];
            for (int64_t j = 0; j < q.across; j++) {
                float most = scaling.amax ? scaling.amax[block * q.across + j] : float_of(amax[j]);
                void *scale = scale_address(out, block, j);
                q.factors[block * q.across + j] = choose_factor(most, scaling, x->type, out->type, scale);
            }
        }
        run_tasks(encode_band, &q, divide_up(x->rows, BAND), threads_for(x, threads));
    }
    free(q.amax);
    free(q.factors);
    return allocated;
}

typedef struct {
    const Matrix *x, *out;
} Converting;

static void dequantize_band(const void *context, int64_t band, int worker) {
    const Matrix *x = ((const Converting *)context)->x, *out = ((const Converting *)context)->out;
    /* The codes that decoding by shifts may read as numbers. */
    int32_t first_special = x->type == E4M3 ? 0x7F : 0x7C;
    float values[STRETCH];
    for (int64_t row = band * BAND; row < smaller((band + 1) * BAND, x->rows); row++)
        for (int64_t column = 0; column < x->columns; column += STRETCH) {
            int64_t count = smaller(STRETCH, x->columns - column);
            const uint8_t *codes = element(x, row, column);
            uint8_t most = 0;
            read_row(x, row, column, count, values);
            for (int64_t i = 0; i < count; i++) most = (codes[i] & 0x7F) > most ? codes[i] & 0x7F : most;
            for (int64_t i = 0; most >= first_special && i < count; i++)
                if ((codes[i] & 0x7F) >= first_special) {
                    float special = x->type == E4M3 ? float_of(QUIET_NAN) : from_f16((uint16_t)(codes[i] << 8));
                    values[i] = special * block_scale(scales_of(x, row), block_of(column + i, x->block_columns));
                }
            write_row(out, row, column, count, values);
        }
}

static void dequantize(const Matrix *x, const Matrix *out, int threads) {
    run_tasks(dequantize_band, &(Converting){x, out}, divide_up(x->rows, BAND), threads_for(x, threads));
}

typedef uint8_t Sixteen __attribute__((vector_size(16)));

/* Interleaving the two halves of the rows, four times over, transposes 16 x 16 bytes. */
INLINE void transpose_square(const uint8_t *from, int64_t from_stride, uint8_t *to, int64_t to_stride) {
    Sixteen rows[16], mixed[16];
    UNROLLED for (int i = 0; i < 16; i++) memcpy(&rows[i], from + i * from_stride, 16);
    UNROLLED for (int pass = 0; pass < 4; pass++) {
        UNROLLED for (int i = 0; i < 8; i++) {
            Sixteen a = rows[i], b = rows[i + 8];
            mixed[2 * i] = SHUFFLE(Sixteen, a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            mixed[2 * i + 1] = SHUFFLE(Sixteen, a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
        }
        UNROLLED for (int i = 0; i < 16; i++) rows[i] = mixed[i];
    }
    UNROLLED for (int i = 0; i < 16; i++) memcpy(to + i * to_stride, &rows[i], 16);
}

enum { CACHE_LINE = 64 };

static void transpose_strip(const void *context, int64_t strip, int worker) {
    const Matrix *x = ((const Converting *)context)->x, *out = ((const Converting *)context)->out;
    int64_t first = strip * CACHE_LINE, last = smaller(first + CACHE_LINE, x->columns);
    for (int64_t row = 0; row < x->rows; row += 16)
        for (int64_t column = first; column < last; column += 16)
            if (row + 16 <= x->rows && column + 16 <= last)
                transpose_square(element(x, row, column), x->stride, element(out, column, row), out->stride);
            else
                for (int64_t i = row; i < smaller(row + 16, x->rows); i++)
                    for (int64_t j = column; j < smaller(column + 16, last); j++)
                        out->data[j * out->stride + i] = x->data[i * x->stride + j];
    for (int64_t column = first; column < last; column++)
        memset(element(out, column, x->rows), 0, (size_t)(out->columns - x->rows));
}

/* Codes only. `out` may be wider than `x` is tall: the rest is filled with zero codes. */
static void transpose(const Matrix *x, const Matrix *out, int threads) {
    run_tasks(transpose_strip, &(Converting){x, out}, divide_up(x->columns, CACHE_LINE), threads_for(x, threads));
}
