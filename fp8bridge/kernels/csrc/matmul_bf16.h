/* The matmul on bf16 dot products, for tokens in bf16 or FP8. Every FP8 value is exact in bf16, so the codes are
 * multiplied as they are, and scales are applied to the fp32 sums, a segment of the inner dimension at a time.
 *
 * The layouts are those of matmul.h, with two bf16 values in the place of each float.
 */

enum { LINE = 64, LINE_WORDS = 32, NARROWEST = 32 }; /* codes per load, the floats that they fill, the least block */

/* The upper and lower byte of each magnitude's bf16. */
typedef struct {
    __m512i upper[2], lower[2];
} Decoder;

typedef struct {
    Product p;
    Decoder of_a, of_b;
    int64_t segment;   /* scales are constant for this many columns */
    int64_t scales_at; /* where a token's scales follow its values */
} Bf16Product;

static Decoder decoder_of(int type) {
    uint8_t codes[128], upper[128], lower[128];
    float values[128];
    Decoder decoder;
    for (int i = 0; i < 128; i++) codes[i] = (uint8_t)i;
    decode_run(codes, 128, type, 1.0f, values);
    for (int i = 0; i < 128; i++) {
        upper[i] = (uint8_t)(bits_of(values[i]) >> 24);
        lower[i] = (uint8_t)(bits_of(values[i]) >> 16);
    }
    memcpy(decoder.upper, upper, sizeof upper);
    memcpy(decoder.lower, lower, sizeof lower);
    return decoder;
}

/* Of each sixteen codes, `low` gets the first eight and `high` the others. */
INLINE Pair decode_line(const Decoder *d, __m512i codes) {
    __m512i lower = _mm512_permutex2var_epi8(d->lower[0], codes, d->lower[1]);
    __m512i upper = _mm512_permutex2var_epi8(d->upper[0], codes, d->upper[1]);
    upper = _mm512_ternarylogic_epi32(upper, codes, _mm512_set1_epi8((char)0x80), 0xF8); /* with the sign */
    return (Pair){(Floats)_mm512_unpacklo_epi8(lower, upper), (Floats)_mm512_unpackhi_epi8(lower, upper)};
}

INLINE __mmask64 first_lanes(int64_t count) { return count >= LINE ? ~0ULL : (1ULL << count) - 1; }

/* LINE values in their order, unscaled, with zeros past the row's end. */
INLINE Pair read_line(const Matrix *m, const Decoder *d, const char *row, int64_t column) {
    __mmask64 mask = first_lanes(m->columns - column);
    if (m->type == BF16)
        return (Pair){(Floats)_mm512_maskz_loadu_epi16((__mmask32)mask, row + 2 * column),
                      (Floats)_mm512_maskz_loadu_epi16((__mmask32)(mask >> 32), row + 2 * column + LINE)};
    __m512i codes = _mm512_maskz_loadu_epi8(mask, row + column);
    return decode_line(d, _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7), codes));
}

INLINE Floats add_products(Floats sums, Floats a, Floats b) { return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b); }

/* Few tokens. */

enum { FEW_BF16_TOKENS = 16, AHEAD_BYTES = 4096 };

/* For sums over the line at `column`: its first half lands in the lower lanes, and its second in the upper. */
INLINE Floats line_scales(RowScales scales, int64_t column, int64_t columns) {
    Floats first = _mm512_set1_ps(scale_in(scales, column));
    if (scales.width != NARROWEST || column + NARROWEST >= columns) return first;
    return _mm512_mask_mov_ps(first, 0xFF00, _mm512_set1_ps(scale_in(scales, column + NARROWEST)));
}

INLINE void add_line(Floats sums[][DOT_TOKENS], const Decoder *d, const uint8_t **codes, int64_t k, __mmask64 mask,
                     const float *x, int64_t stride, int tokens) {
    UNROLLED for (int w = 0; w < DOT_WEIGHTS; w++) {
        Pair weight = decode_line(d, _mm512_maskz_loadu_epi8(mask, codes[w] + k));
        UNROLLED for (int t = 0; t < tokens; t++)
            sums[w][t] = add_products(sums[w][t], weight.low, load(x + t * stride + k / 2));
        UNROLLED for (int t = 0; t < tokens; t++)
            sums[w][t] = add_products(sums[w][t], weight.high, load(x + t * stride + k / 2 + LANES));
    }
}

/* The same for two scales of MX, as `mx_scale` reads them. */
INLINE Floats mx_line_scales(const char *bytes) {
    int16_t both;
    memcpy(&both, bytes, sizeof both);
    __m512i shifts = _mm512_mask_set1_epi32(_mm512_set1_epi32(23), 0xFF00, 15);
    return (Floats)(_mm512_sllv_epi32(_mm512_set1_epi16(both), shifts) & _mm512_set1_epi32(INFINITE));
}

INLINE void dot_bf16(const Bf16Product *q, int64_t first, int64_t ahead, const float *x, int tokens, float *out) {
    const Matrix *b = q->p.b;
    const Decoder decoder = q->of_b;
    const uint8_t *codes[DOT_WEIGHTS];
    RowScales scales[DOT_WEIGHTS];
    Floats totals[DOT_WEIGHTS][DOT_TOKENS];
    int64_t stride = q->p.stride, columns = b->columns;
    UNROLLED for (int w = 0; w < DOT_WEIGHTS; w++) {
        codes[w] = element(b, smaller(first + w, b->rows - 1), 0);
        scales[w] = scales_of(b, smaller(first + w, b->rows - 1));
        UNROLLED for (int t = 0; t < tokens; t++) totals[w][t] = (Floats){0};
    }
    int64_t start = 0;
    if (!q->p.a->scale && is_mx(b))
        for (; start + LINE <= columns; start += LINE) UNROLLED for (int w = 0; w < DOT_WEIGHTS; w++) {
            __builtin_prefetch(codes[w] + start + ahead);
            Pair weight = decode_line(&decoder, _mm512_loadu_si512(codes[w] + start));
            Floats scale = mx_line_scales(scales[w].first + start / NARROWEST);
            UNROLLED for (int t = 0; t < tokens; t++) {
                const float *line = x + t * stride + start / 2;
                Floats sums = add_products((Floats){0}, weight.low, load(line));
                totals[w][t] += add_products(sums, weight.high, load(line + LANES)) * scale;
            }
        }
    const float *token_scales = x + q->scales_at + start / LINE * LANES;
    for (; start < columns; start += q->segment, token_scales += LANES) {
        int64_t k = start, stop = smaller(start + q->segment, columns);
        Floats sums[DOT_WEIGHTS][DOT_TOKENS];
        UNROLLED for (int w = 0; w < DOT_WEIGHTS; w++) UNROLLED for (int t = 0; t < tokens; t++) sums[w][t] = (Floats){0};
        for (; k + LINE <= stop; k += LINE) {
            UNROLLED for (int w = 0; w < DOT_WEIGHTS; w++) __builtin_prefetch(codes[w] + k + ahead);
            add_line(sums, &decoder, codes, k, ~0ULL, x, stride, tokens);
        }
        if (k < stop) add_line(sums, &decoder, codes, k, first_lanes(stop - k), x, stride, tokens);
        UNROLLED for (int w = 0; w < DOT_WEIGHTS; w++) {
            Floats scale = line_scales(scales[w], start, columns);
            UNROLLED for (int t = 0; t < tokens; t++) totals[w][t] += sums[w][t] * load(token_scales + t * stride) * scale;
        }
    }
    UNROLLED for (int w = 0; w < DOT_WEIGHTS; w++) UNROLLED for (int t = 0; t < tokens; t++)
        out[t * DOT_TASK + w] = _mm512_reduce_add_ps(totals[w][t]);
}

static void dot_bf16_task(const void *context, int64_t task, int worker) {
    const Bf16Product *q = context;
    const Product *p = &q->p;
    int64_t first = task * DOT_TASK, count = smaller(DOT_TASK, p->b->rows - first);
    int64_t ahead = divide_up(AHEAD_BYTES, DOT_WEIGHTS * p->b->columns) * DOT_WEIGHTS * p->b->stride;
    float sums[FEW_BF16_TOKENS * DOT_TASK], bias[DOT_TASK];
    for (int64_t w = 0; w < count; w += DOT_WEIGHTS)
        for (int64_t token = 0; token < p->a->rows; token += DOT_TOKENS) {
            const float *x = p->tokens + token * p->stride;
            float *out = sums + token * DOT_TASK + w;
            switch (p->a->rows - token) {
            case 1: dot_bf16(q, first + w, ahead, x, 1, out); break;
            case 2: dot_bf16(q, first + w, ahead, x, 2, out); break;
            case 3: dot_bf16(q, first + w, ahead, x, 3, out); break;
            default: dot_bf16(q, first + w, ahead, x, 4, out);
            }
        }
    if (p->bias) read_row(p->bias, 0, first, count, bias);
    for (int64_t token = 0; token < p->a->rows; token++)
        finish_row(p, token, first, count, sums + token * DOT_TASK, bias);
}

static bool multiply_few_bf16(Bf16Product *q, int threads) {
    Product *p = &q->p;
    const Matrix *a = p->a;
    if (q->segment < LINE) q->segment = LINE;
    p->stride = q->scales_at + divide_up(a->columns, q->segment) * LANES;
    if (!(p->tokens = allocate_floats(a->rows * p->stride))) return false;
    for (int64_t token = 0; token < a->rows; token++) {
        float *to = p->tokens + token * p->stride;
        for (int64_t k = 0; k < a->columns; k += LINE, to += LINE_WORDS) { /* in the order of `decode_line` */
            Pair line = read_line(a, &q->of_a, element(a, token, 0), k);
            store(to, _mm512_shuffle_f32x4(line.low, line.high, 0x88));
            store(to + LANES, _mm512_shuffle_f32x4(line.low, line.high, 0xDD));
        }
        for (int64_t k = 0; k < a->columns; k += q->segment, to += LANES)
            store(to, line_scales(scales_of(a, token), k, a->columns));
    }
    run_tasks(dot_bf16_task, q, divide_up(p->b->rows, DOT_TASK), threads_for(p->b, threads));
    return true;
}

/* Many tokens. A tile of weights is decoded into the L1 cache, and the panels of tokens pass by it. */

enum { BF16_DEPTH = 512, BF16_STRIDE = BF16_DEPTH / 2 + LANES };

static void pack_bf16_panel(const void *context, int64_t panel, int worker) {
    const Bf16Product *q = context;
    const Matrix *a = q->p.a;
    int64_t first = panel * PAIR, tokens = smaller(PAIR, a->rows - first), filled = tokens > LANES ? PAIR : LANES;
    float rows[PAIR][LINE_WORDS], *to = q->p.tokens + first * q->p.stride;
    memset(rows[tokens], 0, (size_t)(filled - tokens) * sizeof rows[0]);
    for (int64_t k = 0; k < a->columns; k += LINE, to += LINE_WORDS * PAIR) {
        for (int64_t t = 0; t < tokens; t++) {
            Pair line = read_line(a, &q->of_a, element(a, first + t, 0), k);
            store(rows[t], line.low);
            store(rows[t] + LANES, line.high);
        }
        transpose_floats(rows[0], LINE_WORDS, to, PAIR, filled, LINE_WORDS);
    }
    for (int64_t t = 0; t < filled; t++) {
        RowScales scales = scales_of(a, first + smaller(t, tokens - 1));
        for (int64_t k = 0, i = t; k < a->columns; k += q->segment, i += PAIR) to[i] = scale_in(scales, k);
    }
}

/* Over the words from `start` to `stop`. The codes of the next tile are fetched meanwhile, a line at a time. */
INLINE void multiply_segment(const float *weights, const float *weight_scales, const float *panel,
                             const float *token_scales, int64_t start, int64_t stop, int vectors, bool fresh,
                             const char *next, int64_t stride, float *out) {
    Floats sums[TILE_WEIGHTS][2];
    UNROLLED for (int w = 0; w < TILE_WEIGHTS; w++) sums[w][0] = sums[w][1] = (Floats){0};
    for (int64_t pair = start; pair < stop; pair += 2) {
        if (next) __builtin_prefetch(next + (pair >> 1 & 15) * stride + (pair >> 5) * LINE, 0, 2);
        UNROLLED for (int64_t k = pair; k < pair + 2; k++) {
            Floats x[2] = {load(panel + k * PAIR), load(panel + k * PAIR + LANES)};
            UNROLLED for (int w = 0; w < TILE_WEIGHTS; w++) UNROLLED for (int v = 0; v < vectors; v++)
                sums[w][v] = add_products(sums[w][v], x[v], _mm512_set1_ps(weights[w * BF16_STRIDE + k]));
        }
    }
    UNROLLED for (int w = 0; w < TILE_WEIGHTS; w++) UNROLLED for (int v = 0; v < vectors; v++) {
        float *to = out + w * PAIR + v * LANES;
        store(to, sums[w][v] * load(token_scales + v * LANES) * weight_scales[w] + (fresh ? (Floats){0} : load(to)));
    }
}

/* A tile of weights from `row` on, and its stretch of the inner dimension from `k` on. */
static void multiply_stretch(const Bf16Product *q, Tile tile, int64_t row, int64_t k, int64_t ahead, float *weights,
                             float *sums) {
    const Matrix *b = q->p.b;
    int64_t depth = smaller(BF16_DEPTH, b->columns - k);
    const char *next = (const char *)element(b, row, k) + ahead;
    float scales[BF16_DEPTH / NARROWEST][TILE_WEIGHTS];
    for (int w = 0; w < TILE_WEIGHTS; w++) {
        const char *codes = element(b, smaller(row + w, b->rows - 1), 0);
        for (int64_t i = 0; i < depth; i += LINE) {
            Pair line = read_line(b, &q->of_b, codes, k + i);
            store(weights + w * BF16_STRIDE + i / 2, line.low);
            store(weights + w * BF16_STRIDE + i / 2 + LANES, line.high);
        }
        RowScales own = scales_of(b, smaller(row + w, b->rows - 1));
        for (int64_t i = 0, s = 0; i < depth; i += q->segment) scales[s++][w] = scale_in(own, k + i);
    }
    for (int64_t t = 0; t < tile.tokens; t += PAIR, sums += PAIR * TASK_WEIGHTS) {
        const float *panel = q->p.tokens + (tile.first_token + t) * q->p.stride, *x = panel + k / 2 * PAIR;
        const float *token_scales = panel + (q->scales_at + k / q->segment) * PAIR;
        for (int64_t i = 0, s = 0; i < depth; i += q->segment, s++, token_scales += PAIR) {
            int64_t stop = divide_up(smaller(i + q->segment, depth), 2);
            if (t && tile.tokens - t > LANES)
                multiply_segment(weights, scales[s], x, token_scales, i / 2, stop, 2, k + i == 0, NULL, 0, sums);
            else if (tile.tokens - t > LANES)
                multiply_segment(weights, scales[s], x, token_scales, i / 2, stop, 2, k + i == 0, next, b->stride, sums);
            else
                multiply_segment(weights, scales[s], x, token_scales, i / 2, stop, 1, k + i == 0, next, b->stride, sums);
        }
    }
}

static void bf16_tile_task(const void *context, int64_t task, int worker) {
    const Bf16Product *q = context;
    const Matrix *b = q->p.b;
    Tile tile = tile_of(&q->p, task);
    float *weights = q->p.scratch + (int64_t)worker * SCRATCH, *sums = weights + TILE_WEIGHTS * BF16_STRIDE;
    for (int64_t k = 0; k < b->columns; k += BF16_DEPTH)
        for (int64_t w = 0; w < tile.count; w += TILE_WEIGHTS) {
            int64_t ahead = w + TILE_WEIGHTS < tile.count ? TILE_WEIGHTS * b->stride : BF16_DEPTH - w * b->stride;
            multiply_stretch(q, tile, tile.first + w, k, ahead, weights, sums + w * PAIR);
        }
    finish_tile(&q->p, tile, sums);
}

/* The inner extent of both operands' blocks is WHOLE, 32, 64 or 128. */
static bool matmul_bf16(const Matrix *a, const Matrix *b, const Matrix *bias, const Matrix *out, int threads) {
    if (a->type == F32 || a->type == F16) return matmul(a, b, bias, out, threads);
    int64_t padded = divide_up(a->columns, LINE) * LINE;
    bool few = a->rows <= FEW_BF16_TOKENS;
    if (few && a->scale_type == E8M0) { /* times a power of two, a code is still exact in bf16 */
        Matrix scaled = {malloc((size_t)(a->rows * a->columns) * 2), BF16, a->rows, a->columns, a->columns};
        if (scaled.data) dequantize(a, &scaled, 1);
        bool done = scaled.data && matmul_bf16(&scaled, b, bias, out, threads);
        free(scaled.data);
        return done;
    }
    Bf16Product q = {{a, b, bias, out}, .of_b = decoder_of(b->type), few ? padded : BF16_DEPTH, padded / 2};
    if (a->type != BF16) q.of_a = decoder_of(a->type);
    if (a->block_columns != WHOLE) q.segment = a->block_columns;
    if (b->block_columns != WHOLE) q.segment = smaller(q.segment, b->block_columns);
    q.p.stride = q.scales_at + divide_up(a->columns, q.segment);
    bool done = few ? multiply_few_bf16(&q, threads) : multiply_many(&q.p, pack_bf16_panel, bf16_tile_task, threads);
    free(q.p.tokens);
    return done;
}
