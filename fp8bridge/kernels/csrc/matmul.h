/* out = a @ b.T + bias. Rows of `a` are tokens, float or FP8; rows of `b` are FP8 weights. */

typedef struct {
    const Matrix *a, *b, *bias, *out;
    float *tokens;  /* `a`, laid out for the kernel in use */
    int64_t stride; /* the floats that each token takes there */
    int64_t task_weights;
    float *scratch;
} Product;

static void finish_row(const Product *p, int64_t token, int64_t first, int64_t count, float *sums, const float *bias) {
    if (p->bias)
        for (int64_t i = 0; i < count; i++) sums[i] += bias[i];
    write_row(p->out, token, first, count, sums);
}

/* Few tokens: reading the weights is the cost, so they are decoded in registers and used at once. */

enum { FEW_TOKENS = LANES == 16 ? 16 : 11, DOT_TOKENS = 4, DOT_WEIGHTS = 4, DOT_TASK = 64 };

INLINE float sum_lanes(Floats vector) {
    Quad quads[LANES / 4], sum = {0};
    memcpy(quads, &vector, sizeof vector);
    UNROLLED for (int i = 0; i < LANES / 4; i++) sum += quads[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE void dot_step(Floats sums[][DOT_TOKENS], int w, Pair weight, const float *x, int64_t stride, int tokens) {
    UNROLLED for (int t = 0; t < tokens; t++) {
        sums[w][t] += weight.low * load(x + t * stride);
        sums[w][t] += weight.high * load(x + t * stride + LANES);
    }
}

/* `weights`, `tokens` and `type` are constants where this is inlined, which keeps `sums` in registers. */
INLINE void dot(const Product *p, int64_t first, int weights, const float *x, int tokens, int type, float *out) {
    const Matrix *b = p->b;
    const uint8_t *codes[DOT_WEIGHTS];
    RowScales scales[DOT_WEIGHTS];
    Floats totals[DOT_WEIGHTS][DOT_TOKENS];
    UNROLLED for (int w = 0; w < weights; w++) {
        codes[w] = element(b, smaller(first + w, b->rows - 1), 0);
        scales[w] = scales_of(b, smaller(first + w, b->rows - 1));
        UNROLLED for (int t = 0; t < tokens; t++) totals[w][t] = (Floats){0};
    }
    int64_t ahead = weights * b->stride, step = b->block_columns == WHOLE ? b->columns : b->block_columns;
    int64_t start = 0, whole = is_mx(b) ? b->columns / MX_WIDTH * MX_WIDTH : 0;
    for (; start < whole; start += MX_WIDTH) UNROLLED for (int w = 0; w < weights; w++) {
        Floats sums[1][DOT_TOKENS] = {0};
        __builtin_prefetch(codes[w] + start + ahead);
        UNROLLED for (int64_t k = start; k < start + MX_WIDTH; k += PAIR)
            dot_step(sums, 0, decode_pair(codes[w] + k, type), x + k, p->stride, tokens);
        UNROLLED for (int t = 0; t < tokens; t++) totals[w][t] += sums[0][t] * mx_scale(scales[w], start);
    }
    for (; start < b->columns; start += step) {
        int64_t k = start, stop = smaller(start + step, b->columns);
        Floats sums[DOT_WEIGHTS][DOT_TOKENS];
        UNROLLED for (int w = 0; w < weights; w++) UNROLLED for (int t = 0; t < tokens; t++) sums[w][t] = (Floats){0};
        for (; k + CACHE_LINE <= stop; k += CACHE_LINE) {
            UNROLLED for (int w = 0; w < weights; w++) __builtin_prefetch(codes[w] + k + ahead);
            UNROLLED for (int part = 0; part < CACHE_LINE; part += PAIR) UNROLLED for (int w = 0; w < weights; w++)
                dot_step(sums, w, decode_pair(codes[w] + k + part, type), x + k + part, p->stride, tokens);
        }
        for (; k + PAIR <= stop; k += PAIR) UNROLLED for (int w = 0; w < weights; w++) {
            __builtin_prefetch(codes[w] + k + ahead);
            dot_step(sums, w, decode_pair(codes[w] + k, type), x + k, p->stride, tokens);
        }
        UNROLLED for (int w = 0; w < weights; w++) {
            if (k < stop) dot_step(sums, w, decode_tail(codes[w] + k, stop - k, type), x + k, p->stride, tokens);
            float scale = scale_in(scales[w], start);
            UNROLLED for (int t = 0; t < tokens; t++) totals[w][t] += sums[w][t] * scale;
        }
    }
    UNROLLED for (int w = 0; w < weights; w++) UNROLLED for (int t = 0; t < tokens; t++)
        out[t * DOT_TASK + w] = sum_lanes(totals[w][t]) * decode_gain(type);
}

INLINE void dot_group(const Product *p, int64_t first, const float *x, int tokens, int type, float *out) {
    /* Sixteen registers hold the sums of four weights only for one or two tokens. */
    int weights = LANES == 16 || tokens <= 2 ? DOT_WEIGHTS : DOT_WEIGHTS / 2;
    for (int w = 0; w < DOT_WEIGHTS; w += weights) dot(p, first + w, weights, x, tokens, type, out + w);
}

INLINE void dot_tokens(const Product *p, int64_t first, int type, float *out) {
    for (int64_t token = 0; token < p->a->rows; token += DOT_TOKENS, out += DOT_TOKENS * DOT_TASK) {
        const float *x = p->tokens + token * p->stride;
        switch (p->a->rows - token) {
        case 1: dot_group(p, first, x, 1, type, out); break;
        case 2: dot_group(p, first, x, 2, type, out); break;
        case 3: dot_group(p, first, x, 3, type, out); break;
        default: dot_group(p, first, x, 4, type, out);
        }
    }
}

static void dot_task(const void *context, int64_t task, int worker) {
    const Product *p = context;
    int64_t first = task * DOT_TASK, count = smaller(DOT_TASK, p->b->rows - first);
    float sums[FEW_TOKENS * DOT_TASK], bias[DOT_TASK];
    for (int64_t w = 0; w < count; w += DOT_WEIGHTS)
        if (p->b->type == E4M3)
            dot_tokens(p, first + w, E4M3, sums + w);
        else
            dot_tokens(p, first + w, E5M2, sums + w);
    if (p->bias) read_row(p->bias, 0, first, count, bias);
    for (int64_t token = 0; token < p->a->rows; token++)
        finish_row(p, token, first, count, sums + token * DOT_TASK, bias);
}

static bool multiply_few(Product *p, int threads) {
    const Matrix *a = p->a;
    if (!(p->tokens = allocate_floats(a->rows * p->stride))) return false;
    for (int64_t token = 0; token < a->rows; token++) {
        float *row = p->tokens + token * p->stride;
        read_row(a, token, 0, a->columns, row);
        memset(row + a->columns, 0, (size_t)(p->stride - a->columns) * sizeof(float));
    }
    run_tasks(dot_task, p, divide_up(p->b->rows, DOT_TASK), threads_for(p->b, threads));
    return true;
}

/* Many tokens: arithmetic is the cost. Tokens are packed into panels, PAIR of them side by side, and the weights are
 * the operand that is broadcast, so that a decoded tile of them needs no transposing. */

enum {
    DEPTH = 2048 / LANES,        /* a panel of this depth takes 16 KiB of the L1 cache */
    DECODED_STRIDE = DEPTH + 16, /* rows a power of two apart would share cache sets */
    TASK_WEIGHTS = 96,
    TASK_PANELS = 512 / PAIR,
    SCRATCH = TASK_WEIGHTS * (DECODED_STRIDE + TASK_PANELS * PAIR),
};

static void pack_panel(const void *context, int64_t panel, int worker) {
    const Product *p = context;
    float rows[PAIR][DEPTH];
    for (int64_t k = 0; k < p->a->columns; k += DEPTH) {
        int64_t depth = smaller(DEPTH, p->a->columns - k), tokens = smaller(PAIR, p->a->rows - panel * PAIR);
        if (depth < DEPTH || tokens < PAIR) memset(rows, 0, sizeof rows);
        for (int64_t t = 0; t < tokens; t++) read_row(p->a, panel * PAIR + t, k, depth, rows[t]);
        transpose_floats(rows[0], DEPTH, p->tokens + (panel * p->stride + k) * PAIR, PAIR, PAIR, depth);
    }
}

INLINE void multiply_tile(const float *weights, const float *panel, int64_t depth, int vectors, bool fresh, float *out) {
    Floats sums[TILE_WEIGHTS][2];
    UNROLLED for (int w = 0; w < TILE_WEIGHTS; w++) sums[w][0] = sums[w][1] = (Floats){0};
    _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; k++) {
        Floats x[2] = {load(panel + k * PAIR), load(panel + k * PAIR + LANES)};
        UNROLLED for (int w = 0; w < TILE_WEIGHTS; w++) UNROLLED for (int v = 0; v < vectors; v++)
            sums[w][v] += x[v] * weights[w * DECODED_STRIDE + k];
    }
    UNROLLED for (int w = 0; w < TILE_WEIGHTS; w++) UNROLLED for (int v = 0; v < vectors; v++) {
        float *to = out + w * PAIR + v * LANES;
        store(to, fresh ? sums[w][v] : sums[w][v] + load(to));
    }
}

static __attribute__((noinline)) void multiply_panel(const float *weights, int64_t count, const float *panel,
                                                     int64_t tokens, int64_t depth, bool fresh, float *out) {
    for (int64_t w = 0; w < count; w += TILE_WEIGHTS)
        if (tokens > LANES)
            multiply_tile(weights + w * DECODED_STRIDE, panel, depth, 2, fresh, out + w * PAIR);
        else
            multiply_tile(weights + w * DECODED_STRIDE, panel, depth, 1, fresh, out + w * PAIR);
}

/* The weights and tokens of one task. */
typedef struct {
    int64_t first, count, first_token, tokens;
} Tile;

INLINE Tile tile_of(const Product *p, int64_t task) {
    int64_t across = divide_up(p->b->rows, p->task_weights);
    int64_t first = task % across * p->task_weights, first_token = task / across * TASK_PANELS * PAIR;
    return (Tile){first, smaller(p->task_weights, p->b->rows - first), first_token,
                  smaller(TASK_PANELS * PAIR, p->a->rows - first_token)};
}

/* `sums` is [panel][TASK_WEIGHTS][PAIR]. */
static void finish_tile(const Product *p, Tile tile, const float *sums) {
    float rows[PAIR][TASK_WEIGHTS], bias[TASK_WEIGHTS];
    if (p->bias) read_row(p->bias, 0, tile.first, tile.count, bias);
    for (int64_t t = 0; t < tile.tokens; t += PAIR) {
        int64_t filled = smaller(PAIR, tile.tokens - t);
        transpose_floats(sums + t * TASK_WEIGHTS, PAIR, rows[0], TASK_WEIGHTS, tile.count, filled);
        for (int64_t i = 0; i < filled; i++)
            finish_row(p, tile.first_token + t + i, tile.first, tile.count, rows[i], bias);
    }
}

static void tile_task(const void *context, int64_t task, int worker) {
    const Product *p = context;
    const Matrix *b = p->b;
    Tile tile = tile_of(p, task);
    int64_t first = tile.first, count = tile.count, padded = divide_up(count, 12) * 12;
    float *weights = p->scratch + (int64_t)worker * SCRATCH, *sums = weights + TASK_WEIGHTS * DECODED_STRIDE;

    memset(weights + count * DECODED_STRIDE, 0, (size_t)(padded - count) * DECODED_STRIDE * sizeof(float));
    for (int64_t k = 0; k < b->columns; k += DEPTH) {
        int64_t depth = smaller(DEPTH, b->columns - k);
        for (int64_t w = 0; w < count; w++) {
            read_row(b, first + w, k, depth, weights + w * DECODED_STRIDE);
            for (int line = 0; line < DEPTH; line += CACHE_LINE)
                __builtin_prefetch(element(b, first + w, k + DEPTH + line), 0, 2);
        }
        for (int64_t t = 0; t < tile.tokens; t += PAIR)
            multiply_panel(weights, padded, p->tokens + (tile.first_token + t) * p->stride + k * PAIR, tile.tokens - t,
                           depth, k == 0, sums + t * TASK_WEIGHTS);
    }
    finish_tile(p, tile, sums);
}

static bool multiply_many(Product *p, Task pack, Task multiply, int threads) {
    int64_t panels = divide_up(p->a->rows, PAIR), down = divide_up(panels, TASK_PANELS);
    if (p->a->rows * p->b->rows * p->b->columns < 32 * WORTH_THREADS) threads = 1;
    /* Equal tasks, as many for each thread. Twelve is a whole number of tiles. */
    int64_t across = divide_up(divide_up(p->b->rows, TASK_WEIGHTS), threads) * threads;
    p->task_weights = divide_up(divide_up(p->b->rows, across), 12) * 12;
    if (!(p->tokens = allocate_floats(panels * PAIR * p->stride + (int64_t)threads * SCRATCH))) return false;
    p->scratch = p->tokens + panels * PAIR * p->stride;
    run_tasks(pack, p, panels, threads_for(p->a, threads));
    run_tasks(multiply, p, down * divide_up(p->b->rows, p->task_weights), threads);
    return true;
}

/* The inner extent of b's blocks is WHOLE, 32, 64 or 128. */
static bool matmul(const Matrix *a, const Matrix *b, const Matrix *bias, const Matrix *out, int threads) {
    Product p = {a, b, bias, out, .stride = divide_up(a->columns, PAIR) * PAIR};
    bool done = a->rows <= FEW_TOKENS ? multiply_few(&p, threads) : multiply_many(&p, pack_panel, tile_task, threads);
    free(p.tokens);
    return done;
}
