/* One token times e4m3 weights, on AMD's AVX2 processors, where converting halves is what takes the time.
 *
 * A code that is shifted into an fp32 is worth 2^-120 of its value, so the token is scaled up to match. The least codes
 * become subnormal numbers, which AMD multiplies at full speed. Intel does not.
 */

enum { RUN = 32, RUN_ROWS = 4, RUN_TASK = 64, PREFETCH_BYTES = 8192 };
enum { FLUSHES_SUBNORMALS = 0x8040 }; /* in MXCSR */

typedef struct {
    const Matrix *b, *bias, *out;
    const float *token; /* each run of it in the order that `add_run` decodes */
    float gain;
} OneToken;

INLINE void add_run(Floats sums[2], __m256i codes, const float *x) {
    const __m256i mask = _mm256_set1_epi32((int)0x87F00000);
    __m256i odd = _mm256_srai_epi16(codes, 4), even = _mm256_srai_epi16(_mm256_slli_epi16(codes, 8), 4);
    sums[0] += (Floats)(_mm256_slli_epi32(even, 16) & mask) * load(x);
    sums[1] += (Floats)(_mm256_slli_epi32(odd, 16) & mask) * load(x + LANES);
    sums[0] += (Floats)(even & mask) * load(x + 2 * LANES);
    sums[1] += (Floats)(odd & mask) * load(x + 3 * LANES);
}

INLINE void dot_rows(const OneToken *p, int64_t first, int64_t ahead, float *out) {
    const Matrix *b = p->b;
    const uint8_t *codes[RUN_ROWS];
    Floats totals[RUN_ROWS] = {0};
    RowScales scales[RUN_ROWS];
    UNROLLED for (int w = 0; w < RUN_ROWS; w++) {
        codes[w] = element(b, smaller(first + w, b->rows - 1), 0);
        scales[w] = scales_of(b, smaller(first + w, b->rows - 1));
    }
    int64_t step = b->block_columns == WHOLE ? b->columns : b->block_columns;
    int64_t start = 0, whole = is_mx(b) ? b->columns / RUN * RUN : 0;
    for (; start < whole; start += RUN) UNROLLED for (int w = 0; w < RUN_ROWS; w++) {
        Floats sums[2] = {0};
        __builtin_prefetch(codes[w] + start + ahead);
        add_run(sums, _mm256_loadu_si256((const __m256i *)(codes[w] + start)), p->token + start);
        totals[w] += (sums[0] + sums[1]) * mx_scale(scales[w], start);
    }
    for (; start < b->columns; start += step) {
        int64_t k = start, stop = smaller(start + step, b->columns);
        Floats sums[RUN_ROWS][2] = {0};
        for (; k + RUN <= stop; k += RUN) UNROLLED for (int w = 0; w < RUN_ROWS; w++) {
            __builtin_prefetch(codes[w] + k + ahead);
            add_run(sums[w], _mm256_loadu_si256((const __m256i *)(codes[w] + k)), p->token + k);
        }
        UNROLLED for (int w = 0; w < RUN_ROWS; w++) {
            if (k < stop) {
                __m256i tail = _mm256_setzero_si256();
                memcpy(&tail, codes[w] + k, (size_t)(stop - k));
                add_run(sums[w], tail, p->token + k);
            }
            totals[w] += (sums[w][0] + sums[w][1]) * scale_in(scales[w], start);
        }
    }
    UNROLLED for (int w = 0; w < RUN_ROWS; w++) out[w] = sum_lanes(totals[w]) * p->gain;
}

static void one_token_task(const void *context, int64_t task, int worker) {
    const OneToken *p = context;
    int64_t first = task * RUN_TASK, count = smaller(RUN_TASK, p->b->rows - first);
    int64_t ahead = divide_up(PREFETCH_BYTES, RUN_ROWS * p->b->columns) * RUN_ROWS * p->b->stride;
    float sums[RUN_TASK], bias[RUN_TASK];
    unsigned mode = _mm_getcsr(); /* torch.set_flush_denormal would make zeros of the least codes */
    _mm_setcsr(mode & ~FLUSHES_SUBNORMALS);
    for (int64_t w = 0; w < count; w += RUN_ROWS) dot_rows(p, first + w, ahead, sums + w);
    _mm_setcsr(mode);
    if (p->bias) read_row(p->bias, 0, first, count, bias);
    for (int64_t i = 0; p->bias && i < count; i++) sums[i] += bias[i];
    write_row(p->out, 0, first, count, sums);
}

static bool matmul_avx2(const Matrix *a, const Matrix *b, const Matrix *bias, const Matrix *out, int threads) {
    if (a->rows != 1 || b->type != E4M3 || !__builtin_cpu_is("amd")) return matmul(a, b, bias, out, threads);
    int64_t size = divide_up(a->columns, RUN) * RUN;
    float *token = allocate_floats(2 * size), *plain = token + size;
    if (!token) return false;
    read_row(a, 0, 0, a->columns, plain);
    memset(plain + a->columns, 0, (size_t)(size - a->columns) * sizeof(float));
    int32_t exponent = 1; /* of the largest value, which is scaled to about 2^120 */
    for (int64_t i = 0; i < size; i++) {
        int32_t own = (bits_of(plain[i]) & MAGNITUDE) >> 23;
        exponent = own > exponent ? own : exponent;
    }
    exponent = (int32_t)smaller(exponent, 253);
    float inverse = float_of((254 - exponent) << 23);
    for (int64_t run = 0; run < size; run += RUN)
        UNROLLED for (int i = 0; i < RUN; i++) token[run + i % 4 * LANES + i / 4] = plain[run + i] * inverse * 0x1p120f;
    OneToken p = {b, bias, out, token, float_of(exponent << 23)};
    run_tasks(one_token_task, &p, divide_up(b->rows, RUN_TASK), threads_for(b, threads));
    free(token);
    return true;
}
