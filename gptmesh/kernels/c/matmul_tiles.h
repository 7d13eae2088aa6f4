// The pieces of a large matmul: packing its operands, and multiplying one tile.
#pragma once

#include "matmul.h"

enum {
    TILE_ROWS = 6,
    TILE_VECTORS = REGISTERS / 8,
    PANEL = TILE_VECTORS * LANES,
};

typedef struct {
    int64_t start, end;
} Range;

INLINE int64_t length(Range range) { return range.end - range.start; }

// Gives panels [columns / PANEL, steps, PANEL], in float32.
void pack_b(const Matmul *matmul, Range steps, Range columns, float *panels);
// Of a transposed `a`, gives a strip [steps, TILE_ROWS] for each tile's rows.
void pack_a(const Matmul *matmul, Range steps, Range rows, float *strips);

// With a gap after it, which `pack_a` writes into.
INLINE int64_t strip_floats(int64_t depth) { return depth * TILE_ROWS + CACHE_LINE / AS_FLOAT32; }

typedef struct {
    const float *a;
    int64_t a_stride, a_step; // Between its rows, and along a row.
    const float *panel;
    int64_t rows, columns, depth;
    const float *bias, *addend;
    float *c;
    int64_t c_stride;
} TileJob;

void multiply_tile(const TileJob *job);
