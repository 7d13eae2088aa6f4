// One vector type over the compiler's extensions. Only this file, integers.h and tile.h know the
// instruction set.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define REGISTERS 32
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES 8
#define REGISTERS 16
#elif defined(NEON)
#include <arm_neon.h>
#define LANES 4
#define REGISTERS 32
#else
#define LANES 4
#define REGISTERS 16
#endif

#define INLINE static inline __attribute__((always_inline))
#define EXPORTED __attribute__((visibility("default")))
#define UNROLLED _Pragma("GCC unroll 16")
#define CACHE_LINE 64
#define HUGE_PAGE (2 << 20)

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t HalfBits __attribute__((vector_size(2 * LANES)));

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t divide_up(int64_t size, int64_t unit) { return (size + unit - 1) / unit; }
INLINE int64_t round_up(int64_t size, int64_t unit) { return divide_up(size, unit) * unit; }

// How many lanes of the vector at `index` lie before `end`.
INLINE int64_t lanes_at(int64_t index, int64_t end) { return smaller(LANES, end - index); }

// The compiler moves no load above this. For Arm it would load so far ahead that sums are spilled.
INLINE void stop_early_loads(void) {
#if defined(NEON)
    __asm__ volatile("");
#endif
}

// Subtracting zero changes no value, so only the broadcast is left.
INLINE Vector splat(float value) { return value - (Vector){0}; }

INLINE Integers lane_numbers(void) {
    Integers numbers = {0};
    UNROLLED for (int lane = 0; lane < LANES; lane++) { numbers[lane] = lane; }
    return numbers;
}

INLINE Vector choose(Integers mask, Vector if_set, Vector if_clear) {
    return (Vector)((mask & (Integers)if_set) | (~mask & (Integers)if_clear));
}

// Replaces the lanes from `count` on.
INLINE Vector first_lanes(Vector x, int64_t count, float filler) {
    return count == LANES ? x : choose(lane_numbers() < (int32_t)count, x, splat(filler));
}

// These two give `x` where either is NaN, so a NaN in `x` is never lost.
INLINE Vector at_least(Vector x, Vector bound) {
#if LANES == 16
    return _mm512_max_ps(bound, x);
#elif LANES == 8
    return _mm256_max_ps(bound, x);
#else
    return choose(x < bound, bound, x);
#endif
}

INLINE Vector at_most(Vector x, Vector bound) {
#if LANES == 16
    return _mm512_min_ps(bound, x);
#elif LANES == 8
    return _mm256_min_ps(bound, x);
#else
    return choose(x > bound, bound, x);
#endif
}

INLINE Vector square_root(Vector x) {
#if LANES == 16
    return _mm512_sqrt_ps(x);
#elif LANES == 8
    return _mm256_sqrt_ps(x);
#elif defined(NEON)
    return vsqrtq_f32(x);
#else
    UNROLLED for (int lane = 0; lane < LANES; lane++) { x[lane] = __builtin_sqrtf(x[lane]); }
    return x;
#endif
}

INLINE Vector load(const float *from) {
    Vector x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(float *to, Vector x) { memcpy(to, &x, sizeof x); }

// Touches only `count` floats. The other lanes are zero.
INLINE Vector load_some(const float *from, int64_t count) {
    if (__builtin_expect(count == LANES, 1)) {
        return load(from);
    }
#if LANES == 16
    return _mm512_maskz_loadu_ps((__mmask16)((1U << count) - 1), from);
#else
    float lanes[LANES] = {0};
    memcpy(lanes, from, count * sizeof(float));
    return load(lanes);
#endif
}

INLINE void store_some(float *to, Vector x, int64_t count) {
    if (__builtin_expect(count == LANES, 1)) {
        store(to, x);
        return;
    }
#if LANES == 16
    _mm512_mask_storeu_ps(to, (__mmask16)((1U << count) - 1), x);
#else
    float lanes[LANES];
    store(lanes, x);
    memcpy(to, lanes, count * sizeof(float));
#endif
}

INLINE Vector load_bfloat16(const uint16_t *from, int64_t count) {
    HalfBits halves = {0};
    if (__builtin_expect(count == LANES, 1)) {
        memcpy(&halves, from, sizeof halves);
    } else {
#if LANES == 16
        halves = (HalfBits)_mm256_maskz_loadu_epi16((__mmask16)((1U << count) - 1), from);
#else
        uint16_t lanes[LANES] = {0};
        memcpy(lanes, from, count * sizeof(uint16_t));
        memcpy(&halves, lanes, sizeof halves);
#endif
    }
#if LANES == 16
    return (Vector)((Bits)_mm512_cvtepu16_epi32((__m256i)halves) << 16);
#elif LANES == 8
    return (Vector)((Bits)_mm256_cvtepu16_epi32((__m128i)halves) << 16);
#elif defined(NEON)
    return (Vector)vshll_n_u16(halves, 16);
#else
    return (Vector)(__builtin_convertvector(halves, Bits) << 16);
#endif
}

// Rounds to the nearest, and ties to even. A NaN stays one.
INLINE void store_bfloat16(uint16_t *to, Vector x, int64_t count) {
    Bits bits = (Bits)x;
    Bits rounded = bits + 0x7FFF + ((bits >> 16) & 1);
    Integers is_nan = ((Integers)bits & 0x7FFFFFFF) > 0x7F800000;
    rounded = (Bits)choose(is_nan, (Vector)(bits | 0x400000), (Vector)rounded);
    HalfBits halves = __builtin_convertvector(rounded >> 16, HalfBits);
    if (count == LANES) {
        memcpy(to, &halves, sizeof halves);
    } else {
        memcpy(to, &halves, count * sizeof(uint16_t));
    }
}

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Integers){__VA_ARGS__})
#endif
// clang-format off
#define EACH_OF_4(f, d, at) f(d, at), f(d, (at) + 1), f(d, (at) + 2), f(d, (at) + 3)
#if LANES == 16
#define EACH_LANE(f, d) EACH_OF_4(f, d, 0), EACH_OF_4(f, d, 4), EACH_OF_4(f, d, 8), EACH_OF_4(f, d, 12)
#elif LANES == 8
#define EACH_LANE(f, d) EACH_OF_4(f, d, 0), EACH_OF_4(f, d, 4)
#else
#define EACH_LANE(f, d) EACH_OF_4(f, d, 0)
#endif
#define SHUFFLE_BY(distance, f, a, b)                                                              \
    ((distance) == 1 ? SHUFFLE(a, b, EACH_LANE(f, 1)) : (distance) == 2 ? SHUFFLE(a, b, EACH_LANE(f, 2))  \
   : (distance) == 4 ? SHUFFLE(a, b, EACH_LANE(f, 4 % LANES)) : SHUFFLE(a, b, EACH_LANE(f, 8 % LANES)))
#define PARTNER(d, lane) ((lane) ^ (d))
#define LOW_HALVES(d, lane) ((lane) & (d) ? (lane) - (d) + LANES : (lane))
#define HIGH_HALVES(d, lane) ((lane) & (d) ? (lane) + LANES : (lane) + (d))
#define ZIPPED(d, lane) ((lane) / 4 * 4 + (lane) % 4 / 2 + (d) + (lane) % 2 * LANES)
// clang-format on

// Each lane changes places with the one that is `distance` away, a power of two.
INLINE Vector swap_lanes(Vector x, int64_t distance) { return SHUFFLE_BY(distance, PARTNER, x, x); }

// First within groups of four lanes, and then of those groups: each shuffle is one instruction.
INLINE void transpose(Vector rows[LANES]) {
    UNROLLED for (Vector *four = rows; four < rows + LANES; four += 4) {
        const Vector low[2] = {SHUFFLE(four[0], four[1], EACH_LANE(ZIPPED, 0)),
                               SHUFFLE(four[2], four[3], EACH_LANE(ZIPPED, 0))};
        const Vector high[2] = {SHUFFLE(four[0], four[1], EACH_LANE(ZIPPED, 2)),
                                SHUFFLE(four[2], four[3], EACH_LANE(ZIPPED, 2))};
        four[0] = SHUFFLE_BY(2, LOW_HALVES, low[0], low[1]);
        four[1] = SHUFFLE_BY(2, HIGH_HALVES, low[0], low[1]);
        four[2] = SHUFFLE_BY(2, LOW_HALVES, high[0], high[1]);
        four[3] = SHUFFLE_BY(2, HIGH_HALVES, high[0], high[1]);
    }
    UNROLLED for (int round = 2; round < __builtin_ctz(LANES); round++) {
        const int64_t distance = 1 << round;
        UNROLLED for (int64_t row = 0; row < LANES; row++) {
            if (!(row & distance)) {
                const Vector first = rows[row];
                const Vector second = rows[row + distance];
                rows[row] = SHUFFLE_BY(distance, LOW_HALVES, first, second);
                rows[row + distance] = SHUFFLE_BY(distance, HIGH_HALVES, first, second);
            }
        }
    }
}

INLINE float sum_lanes(Vector x) {
    UNROLLED for (int round = 1; round <= __builtin_ctz(LANES); round++) {
        x += swap_lanes(x, LANES >> round);
    }
    return x[0];
}

INLINE float max_lanes(Vector x) {
    UNROLLED for (int round = 1; round <= __builtin_ctz(LANES); round++) {
        x = at_least(x, swap_lanes(x, LANES >> round));
    }
    return x[0];
}

// Within 3e-7 of e^x, relatively. It is exactly zero below -88, and stops growing at 88.
INLINE Vector exponential(Vector x) {
    // Adding this leaves a float32 with no fraction, and the integer in its low bits.
    const float rounder = 12582912.0F + 127;
    x = at_most(at_least(x, splat(-88.0F)), splat(88.0F));
    Vector shifted = x * 1.44269504F + rounder;
    Vector power = shifted - rounder;
    // The logarithm of 2 is taken in two parts, the first of which multiplies exactly.
    Vector rest = x - power * 0.693359375F + power * 2.12194440e-4F;
    Vector series = rest * (1.0F / 720) + 1.0F / 120;
    series = series * rest + 1.0F / 24;
    series = series * rest + 1.0F / 6;
    series = series * rest + 0.5F;
    series = series * rest + 1.0F;
    series = series * rest + 1.0F;
    return series * (Vector)((Bits)shifted << 23);
}

INLINE Vector sigmoid(Vector x) { return 1 / (1 + exponential(-x)); }

// An array of activations in either type. They are always computed with as float32.
typedef struct {
    void *data;
    bool is_bfloat16;
} Floats;

INLINE Floats float32s(float *data) { return (Floats){data, false}; }

INLINE Floats offset(Floats array, int64_t count) {
    return (Floats){(char *)array.data + count * (array.is_bfloat16 ? 2 : 4), array.is_bfloat16};
}

INLINE Vector get(Floats array, int64_t index, int64_t count) {
    return __builtin_expect(array.is_bfloat16, 0)
               ? load_bfloat16((const uint16_t *)array.data + index, count)
               : load_some((const float *)array.data + index, count);
}

INLINE void put(Floats array, int64_t index, Vector x, int64_t count) {
    if (__builtin_expect(array.is_bfloat16, 0)) {
        store_bfloat16((uint16_t *)array.data + index, x, count);
    } else {
        store_some((float *)array.data + index, x, count);
    }
}

// Runs the statements for each vector of a row, with `i` its index and `n` its number of lanes.
// They are compiled twice, so that whole vectors pay nothing for the last, partial one.
#define FOR_VECTORS(i, n, size, ...)                                                               \
    do {                                                                                           \
        int64_t i = 0;                                                                             \
        for (; (i) + LANES <= (size); (i) += LANES) {                                              \
            const int64_t n = LANES;                                                               \
            __VA_ARGS__                                                                            \
        }                                                                                          \
        if ((i) < (size)) {                                                                        \
            const int64_t n = ((size) - (i)) % LANES;                                              \
            __VA_ARGS__                                                                            \
        }                                                                                          \
    } while (0)

INLINE void copy_floats(Floats to, Floats from, int64_t size) {
    FOR_VECTORS(i, n, size, { put(to, i, get(from, i, n), n); });
}

// Asks for a cache line: into the first level for use at once, or the second for use later.
INLINE void prefetch_near(const void *address) { __builtin_prefetch(address, 0, 3); }
INLINE void prefetch_far(const void *address) { __builtin_prefetch(address, 0, 2); }
