/* Any processor: 128-bit vectors, which the compiler maps to NEON, SSE2 or plain arithmetic. */
#include "kernels.h"

#define LANES 4
#define TILE_WEIGHTS 6
#include "vectors.h"

typedef int8_t Bytes __attribute__((vector_size(16)));

INLINE Floats from_halves(Words top) {
    /* `top` holds an fp16 in its upper half. Subnormals go through an offset: multiplying them is slow. */
    Words magnitude = (Words)((Unsigned)(top & 0x7FFF0000) >> 3);
    Words subnormal = magnitude < (1 << 23);
    Floats value = (Floats)(magnitude + (112 << 23) + (subnormal & (1 << 23)));
    value -= (Floats)(subnormal & (113 << 23));
    return (Floats)((Words)value | (top & INT32_MIN));
}

INLINE Pair decode_pair(const uint8_t *codes, int type) {
    typedef uint64_t Longs __attribute__((vector_size(16)));
    uint64_t eight;
    memcpy(&eight, codes, sizeof eight);
    Bytes bytes = (Bytes)(Longs){eight, 0};
    Bytes doubled = SHUFFLE(Bytes, bytes, bytes, 0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7);
    typedef int16_t Shorts __attribute__((vector_size(16)));
    Shorts pairs = (Shorts)doubled;
    Shorts halves = type == E4M3 ? (pairs >> 1) & (int16_t)0xBF80 : pairs & (int16_t)0xFF00;
    return (Pair){from_halves((Words)SHUFFLE(Shorts, halves, halves, 0, 0, 1, 1, 2, 2, 3, 3)),
                  from_halves((Words)SHUFFLE(Shorts, halves, halves, 4, 4, 5, 5, 6, 6, 7, 7))};
}

#include "rows.h"

#include "cast.h"
#include "matmul.h"

const Kernels portable_kernels = {quantize, dequantize, transpose, matmul};
