/* x86-64 with AVX-512 F, BW and VL, and a second matmul for those that also have BF16 and VBMI. */
#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512vl,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512vl,fma")
#endif

#define LANES 16
#define TILE_WEIGHTS 12
#include "vectors.h"

INLINE Pair decode_pair(const uint8_t *codes, int type) {
    __m512i wide = _mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)codes));
    __m512i halves = type == E4M3 ? _mm512_and_si512(_mm512_slli_epi16(wide, 7), _mm512_set1_epi16((short)0xBF80))
                                  : _mm512_slli_epi16(wide, 8);
    return (Pair){_mm512_cvtph_ps(_mm512_castsi512_si256(halves)),
                  _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1))};
}

#include "rows.h"

#include "cast.h"
#include "matmul.h"

const Kernels avx512_kernels = {quantize, dequantize, transpose, matmul};

#if defined(__clang__)
#pragma clang attribute pop
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512vl,fma,avx512bf16,avx512vbmi"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512bf16,avx512vbmi")
#endif

#include "matmul_bf16.h"

const Kernels avx512_bf16_kernels = {quantize, dequantize, transpose, matmul_bf16};

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
