/* What the Python module and the per-processor kernels share. */
#ifndef FP8BRIDGE_KERNELS_H
#define FP8BRIDGE_KERNELS_H

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { F32, BF16, F16, E4M3, E5M2, E8M0 };             /* as in cpu.py */
enum { RECIPROCAL, POWER_OF_TWO, QUOTIENT, ROUND_UP }; /* as in scaling.py */
enum { WHOLE };

static inline int item_size(int type) { return type == F32 ? 4 : type < E4M3 ? 2 : 1; }

/* Each row is contiguous. `scale` is NULL in a float matrix. Strides count elements. */
typedef struct {
    char *data;
    int type;
    int64_t rows, columns, stride;
    char *scale;
    int scale_type; /* F32 or E8M0 */
    int64_t scale_row_stride, scale_column_stride, block_rows, block_columns;
} Matrix;

static inline char *scale_address(const Matrix *m, int64_t down, int64_t across) {
    return m->scale + (down * m->scale_row_stride + across * m->scale_column_stride) * item_size(m->scale_type);
}

typedef struct {
    int rule;
    float least_amax, least_quotient;
    const float *amax; /* of each block, row by row, or NULL to have them measured */
} Scaling;

/* Those that return bool return false when memory ran out. */
typedef struct {
    bool (*quantize)(const Matrix *x, const Matrix *out, Scaling scaling, int threads);
    void (*dequantize)(const Matrix *x, const Matrix *out, int threads);
    void (*transpose)(const Matrix *x, const Matrix *out, int threads);
    bool (*matmul)(const Matrix *a, const Matrix *b, const Matrix *bias, const Matrix *out, int threads);
} Kernels;

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels, avx512_bf16_kernels;

/* Calls task(context, i, worker) for each i below count, with worker below threads. */
typedef void (*Task)(const void *context, int64_t index, int worker);
void run_tasks(Task task, const void *context, int64_t count, int threads);
bool find_thread_pool(void);

#endif
