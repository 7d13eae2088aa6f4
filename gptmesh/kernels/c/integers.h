// Products of 16-bit integers. A 32-bit lane holds a pair of them, and sums both of its products.
// Pairs and their sums have the type of floats, so that the same code moves both.
#pragma once

#include "vector.h"

typedef int16_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t UnsignedWords __attribute__((vector_size(4 * LANES)));

// An assembler that is as new as these compilers knows VNNI for AVX2 too.
#if LANES == 16 || (LANES == 8 && (__GNUC__ >= 11 || __clang_major__ >= 13))
#define MAY_HAVE_VNNI true
#else
#define MAY_HAVE_VNNI false
#endif

// Whether one instruction multiplies and adds, at this build's width. The sums are the same.
bool has_vnni(void);

INLINE Vector splat_pair(const void *from) {
#if defined(NEON)
    return vld1q_dup_f32(from);
#else
    return (Vector)(*(const int32_t *)from + (Integers){0});
#endif
}

INLINE Vector to_floats(Integers x) { return __builtin_convertvector(x, Vector); }

// `a` has the same pair in every lane. With casts, or with more than one statement, the compiler
// runs out of registers.
INLINE Vector add_pair_products(Vector sums, Vector a, Vector b, bool vnni) {
#if defined(__AVX2__)
    if (MAY_HAVE_VNNI && vnni) {
#if LANES == 16
        __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#else
        __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
#endif
        return sums;
    }
    Vector products;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
            : "+v"(sums), "=v"(products)
            : "v"(a), "v"(b));
    return sums;
#elif defined(__x86_64__) && LANES == 4
    (void)vnni;
    __asm__("pmaddwd %2, %1\n\tpaddd %1, %0" : "+x"(sums), "+&x"(b) : "x"(a));
    return sums;
#elif defined(NEON)
    (void)vnni;
    // The pairs' first halves, and then their second ones. A tile's rows share this shuffle.
    const uint8x16_t order = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    const uint8x16_t halves = vqtbl1q_u8((uint8x16_t)b, order);
    __asm__("smlal %0.4s, %1.4h, %2.h[0]\n\tsmlal2 %0.4s, %1.8h, %2.h[1]"
            : "+w"(sums)
            : "w"(halves), "x"(a));
    return sums;
#else
    (void)vnni;
    Integers low = ((Integers)((Bits)a << 16) >> 16) * ((Integers)((Bits)b << 16) >> 16);
    return (Vector)((Bits)sums + (Bits)low + (Bits)(((Integers)a >> 16) * ((Integers)b >> 16)));
#endif
}

// With a plain cast, gcc keeps the sums under both types all through their loop.
INLINE Vector sums_to_floats(Vector sums) {
#if defined(__x86_64__) && (LANES == 4 || defined(__AVX2__))
    __asm__("" : "+v"(sums));
#elif defined(__aarch64__) && LANES == 4
    __asm__("" : "+w"(sums));
#endif
    return to_floats((Integers)sums);
}

// The low 16 bits of each lane are the integer that is nearest to x times `factor`.
INLINE Bits rounded_bits(Vector x, Vector factor) { return (Bits)(x * factor + 12582912.0F); }

INLINE Vector round_to_pairs(Vector first, Vector second, Vector factor) {
    return (Vector)((rounded_bits(first, factor) & 0xFFFF) | rounded_bits(second, factor) << 16);
}

// Compares bits, by which a NaN is larger than any number, so that none is lost.
INLINE Vector larger_magnitude(Vector top, Vector x) {
    const Integers magnitude = (Integers)x & INT32_MAX;
#if LANES == 16
    return (Vector)_mm512_max_epi32((__m512i)top, (__m512i)magnitude);
#elif LANES == 8
    return (Vector)_mm256_max_epi32((__m256i)top, (__m256i)magnitude);
#elif defined(NEON)
    return (Vector)vmaxq_s32((Integers)top, magnitude);
#else
    return choose(magnitude > (Integers)top, (Vector)magnitude, top);
#endif
}

// In every lane.
INLINE Vector largest_magnitude(Vector top) {
    UNROLLED for (int round = 1; round <= __builtin_ctz(LANES); round++) {
        top = larger_magnitude(top, swap_lanes(top, LANES >> round));
    }
    return top;
}

// What one integer is worth, if `top` is to be the largest of them. It is not finite if `top` is
// not, and then neither is any product.
INLINE Vector scale_for_top(Vector top) {
    return at_least(top * (1.0F / INT16_MAX), splat(0x1p-126F));
}
