// The pieces of a large matmul: packing its two sides, and multiplying them a tile at a time.
//
// What is packed is a block of steps, as floats or as pairs of 16-bit integers. Either takes one
// 32-bit slot. A pair is of two steps that are LANES apart.
#pragma once

#include "matmul.h"

enum {
    TILE_ROWS = 6,
    TILE_VECTORS = REGISTERS / 8,
    PANEL = TILE_VECTORS * LANES,
    MOST_STEPS = 384,
    STEPS_UNROLLED = 4,
    PACE_BITS = 16,
    LINE_FLOATS = CACHE_LINE / sizeof(float),
    MOST_PAIRS = MOST_STEPS / 2,
    // The rows that are packed together. It is a whole number of vectors too.
    BAND = 8 * TILE_ROWS,
    STAGE_FLOATS = MOST_STEPS * BAND,
    MULTIPLICATIONS_WORTH_A_THREAD = 1 << 18,
};

typedef struct {
    int64_t start, end;
} Range;

INLINE int64_t length(Range range) { return range.end - range.start; }

// Part `index` of `count` nearly equal ones, each a multiple of `unit` but for the last.
INLINE Range part_of(int64_t size, int64_t unit, int64_t index, int64_t count) {
    int64_t units = divide_up(size, unit);
    return (Range){units * index / count * unit, smaller(size, units * (index + 1) / count * unit)};
}

// Each block of the depth is summed from zero, and then added to those before it.
INLINE int64_t count_blocks(const Matmul *matmul) { return divide_up(matmul->depth, MOST_STEPS); }

INLINE Range steps_of_block(const Matmul *matmul, int64_t block) {
    return part_of(matmul->depth, 2L * LANES, block, count_blocks(matmul));
}

INLINE int64_t threads_worth_using(Call *call, const Matmul *matmul) {
    const double work = (double)matmul->rows * (double)matmul->columns * (double)matmul->depth;
    return smaller(thread_count(call), 1 + (int64_t)(work / MULTIPLICATIONS_WORTH_A_THREAD));
}

INLINE int64_t slots_of(const Matmul *matmul, int64_t steps) {
    return matmul->in_integers ? round_up(steps, 2L * LANES) / 2 : steps;
}

// A panel is [slots, PANEL], and then the scales of its columns.
INLINE int64_t panel_floats(int64_t slots) { return (slots + 1) * PANEL; }

// A strip is [slots, TILE_ROWS] if `a` is transposed, and else [TILE_ROWS, MOST_PAIRS]. Then come a
// gap that packing writes into, and the scales of its rows.
INLINE int64_t strip_scales(const Matmul *matmul, int64_t slots) {
    return (matmul->a.steps_are_lines ? slots : MOST_PAIRS) * TILE_ROWS + LINE_FLOATS / 2;
}

INLINE int64_t strip_floats(const Matmul *matmul, int64_t slots) {
    return strip_scales(matmul, slots) + LINE_FLOATS / 2;
}

// `stage` has room for STAGE_FLOATS.
void pack_b(const Matmul *matmul, Range steps, Range columns, float *panels, float *stage);
// For at most a band of rows.
void pack_a(const Matmul *matmul, Range steps, Range rows, float *strips, float *stage);

// Cache lines that will be needed soon. Whole tiles fetch one with each STEPS_UNROLLED slots, so
// that memory works while they multiply.
typedef struct {
    const char **lines;
    uint64_t progress, pace; // In lines, with PACE_BITS of fraction.
} Fetching;

// One strip of `a` times all the panels of a block.
typedef struct {
    const float *a;
    int64_t a_stride, a_step; // Between its rows, and along a row.
    const float *a_scales;    // Null for floats.
    const float *panels;
    int64_t rows, columns, slots;
    const float *bias, *addend;
    float *c;
    int64_t c_stride;
    Fetching *ahead;
} Strip;

void multiply_strip(const Strip *strip);
