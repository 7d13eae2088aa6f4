// The innermost loop of every matmul: a tile of results that stays in registers.
#pragma once

#include "integers.h"

enum { MOST_TILE_ROWS = 8, MOST_TILE_VECTORS = 4 };

typedef struct {
    Vector sums[MOST_TILE_ROWS][MOST_TILE_VECTORS];
} Tile;

// The sizes are constants wherever these are inlined, so their loops vanish.
// clang-format off
#define FOR_TILE(row, rows, vector, vectors)                                                       \
    UNROLLED for (int64_t row = 0; (row) < (rows); (row)++)                                        \
        UNROLLED for (int64_t vector = 0; (vector) < (vectors); (vector)++)
// clang-format on

INLINE void clear_tile(Tile *tile, int rows, int vectors) {
    FOR_TILE (row, rows, vector, vectors) {
        tile->sums[row][vector] = splat(0);
    }
}

// Adds a column of `a`, whose elements are `a_stride` apart, times a row of `b`.
INLINE void add_outer_product(Tile *tile, int rows, int vectors, const float *a, int64_t a_stride,
                              const float *b) {
    Vector b_row[MOST_TILE_VECTORS];
    UNROLLED for (int64_t vector = 0; vector < vectors; vector++) {
        b_row[vector] = load(b + vector * LANES);
    }
    UNROLLED for (int64_t row = 0; row < rows; row++) {
        UNROLLED for (int64_t vector = 0; vector < vectors; vector++) {
            tile->sums[row][vector] += splat(a[row * a_stride]) * b_row[vector];
        }
        stop_early_loads();
    }
}

// The same for pairs of 16-bit integers. The tile's sums are then 32-bit integers.
INLINE void add_outer_pairs(Tile *tile, int rows, int vectors, const float *a, int64_t a_stride,
                            const Vector *b_row, bool vnni) {
    UNROLLED for (int64_t row = 0; row < rows; row++) {
        Vector pair = splat_pair(a + row * a_stride);
#if LANES == 8 && defined(__AVX2__)
        if (vectors == 2 && !vnni) { // In this order, fewer additions take a multiplier's turn.
            Vector products;
            __asm__("vpmaddwd %4, %2, %3\n\tvpmaddwd %5, %2, %2\n\t"
                    "vpaddd %3, %0, %0\n\tvpaddd %2, %1, %1"
                    : "+x"(tile->sums[row][0]), "+x"(tile->sums[row][1]), "+&x"(pair),
                      "=&x"(products)
                    : "x"(b_row[0]), "x"(b_row[1]));
            continue;
        }
#endif
        UNROLLED for (int64_t vector = 0; vector < vectors; vector++) {
            tile->sums[row][vector] =
                add_pair_products(tile->sums[row][vector], pair, b_row[vector], vnni);
        }
        stop_early_loads();
    }
}
