// The intrinsics of AVX-512 that the kernels use, in plain C, for a processor that lacks them.
#pragma once

#include <stdint.h>

typedef float __m512 __attribute__((vector_size(64)));
typedef int32_t __m512i __attribute__((vector_size(64)));
typedef uint16_t __m256i __attribute__((vector_size(32)));
typedef uint16_t __mmask16;

// A function whose result has `value` in each lane `i`.
#define BY_LANE(Result, name, value, ...)                                                          \
    __attribute__((noinline, unused)) static Result name(__VA_ARGS__) {                            \
        Result result = {0};                                                                       \
        for (int i = 0; i < 16; i++) {                                                             \
            result[i] = (value);                                                                   \
        }                                                                                          \
        return result;                                                                             \
    }

BY_LANE(__m512, _mm512_max_ps, a[i] > b[i] ? a[i] : b[i], __m512 a, __m512 b)
BY_LANE(__m512, _mm512_min_ps, a[i] < b[i] ? a[i] : b[i], __m512 a, __m512 b)
BY_LANE(__m512, _mm512_sqrt_ps, __builtin_sqrtf(a[i]), __m512 a)
BY_LANE(__m512i, _mm512_max_epi32, a[i] > b[i] ? a[i] : b[i], __m512i a, __m512i b)
BY_LANE(__m512i, _mm512_cvtepu16_epi32, a[i], __m256i a)
BY_LANE(__m512, _mm512_maskz_loadu_ps, mask >> i & 1 ? from[i] : 0, __mmask16 mask,
        const float *from)
BY_LANE(__m256i, _mm256_maskz_loadu_epi16, mask >> i & 1 ? from[i] : 0, __mmask16 mask,
        const uint16_t *from)
BY_LANE(__m512, _mm512_mask_storeu_ps, mask >> i & 1 ? (to[i] = a[i]) : 0, float *to,
        __mmask16 mask, __m512 a)
