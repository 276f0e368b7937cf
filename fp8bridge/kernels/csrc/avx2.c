/* x86-64 with AVX2, FMA and F16C. */
#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define LANES 8
#define TILE_WEIGHTS 6
#include "vectors.h"

INLINE Pair decode_pair(const uint8_t *codes, int type) {
    __m256i wide = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)codes));
    __m256i halves = type == E4M3 ? _mm256_and_si256(_mm256_slli_epi16(wide, 7), _mm256_set1_epi16((short)0xBF80))
                                  : _mm256_slli_epi16(wide, 8);
    return (Pair){_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
                  _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
}

#include "rows.h"

#include "cast.h"
#include "matmul.h"
#include "one_token.h"

const Kernels avx2_kernels = {quantize, dequantize, transpose, matmul_avx2};

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
