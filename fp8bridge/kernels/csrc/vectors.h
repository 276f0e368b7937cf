/* Vector types of LANES floats.
 *
 * Each processor's file defines LANES and TILE_WEIGHTS, includes this, and defines decode_pair, which reads 2 * LANES
 * codes as fp16. An e5m2 code is the top byte of an fp16. An e4m3 code, sign-extended, shifted left by 7 and masked
 * with 0xBF80, is an fp16 worth 1/256 of its value, subnormals included and NaN excepted.
 */
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

#if defined(__clang__)
#define SHUFFLE(Type, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(Type, a, b, ...) __builtin_shuffle(a, b, (Type){__VA_ARGS__})
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint32_t Unsigned __attribute__((vector_size(4 * LANES)));
typedef struct {
    Floats low, high;
} Pair;

enum { PAIR = 2 * LANES };

INLINE float decode_gain(int type) { return type == E4M3 ? 256.0f : 1.0f; }

INLINE Floats load(const float *from) {
    Floats vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

INLINE void store(float *to, Floats vector) { memcpy(to, &vector, sizeof vector); }

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

INLINE float *allocate_floats(int64_t count) { return aligned_alloc(64, (size_t)divide_up(count, 16) * 64); }

typedef float Quad __attribute__((vector_size(16)));
typedef int32_t QuadIndices __attribute__((vector_size(16)));

/* to[j][i] = from[i][j]. Both matrices have room for their sizes rounded up to whole vectors. */
INLINE void transpose_floats(const float *from, int64_t from_stride, float *to, int64_t to_stride, int64_t rows,
                             int64_t columns) {
#if LANES == 16
    for (int64_t j = 0; j < columns; j += 16)
        for (int64_t i = 0; i < rows; i += 16) {
            Floats in[16], mixed[16];
            UNROLLED for (int r = 0; r < 16; r++) in[r] = load(from + (i + r) * from_stride + j);
            UNROLLED for (int pass = 0; pass < 4; pass++) {
                UNROLLED for (int r = 0; r < 8; r++) {
                    Floats a = in[r], b = in[r + 8];
                    mixed[2 * r] = SHUFFLE(Words, a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
                    mixed[2 * r + 1] = SHUFFLE(Words, a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
                }
                UNROLLED for (int r = 0; r < 16; r++) in[r] = mixed[r];
            }
            UNROLLED for (int r = 0; r < 16; r++) store(to + (j + r) * to_stride + i, in[r]);
        }
#else
    for (int64_t j = 0; j < columns; j += 4)
        for (int64_t i = 0; i < rows; i += 4) {
            Quad in[4], mixed[4];
            UNROLLED for (int r = 0; r < 4; r++) memcpy(&in[r], from + (i + r) * from_stride + j, sizeof(Quad));
            UNROLLED for (int r = 0; r < 2; r++) {
                mixed[2 * r] = SHUFFLE(QuadIndices, in[r], in[r + 2], 0, 4, 1, 5);
                mixed[2 * r + 1] = SHUFFLE(QuadIndices, in[r], in[r + 2], 2, 6, 3, 7);
            }
            UNROLLED for (int r = 0; r < 2; r++) {
                Quad even = SHUFFLE(QuadIndices, mixed[r], mixed[r + 2], 0, 4, 1, 5);
                Quad odd = SHUFFLE(QuadIndices, mixed[r], mixed[r + 2], 2, 6, 3, 7);
                memcpy(to + (j + 2 * r) * to_stride + i, &even, sizeof even);
                memcpy(to + (j + 2 * r + 1) * to_stride + i, &odd, sizeof odd);
            }
        }
#endif
}
