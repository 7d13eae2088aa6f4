#include "matmul_tiles.h"

#include "tile.h"

typedef enum { IN_FLOATS, IN_PAIRS, WITH_VNNI } Arithmetic;

INLINE void add_step(Arithmetic arithmetic, Tile *tile, int rows, int vectors, const float *a,
                     int64_t a_stride, const float *b) {
    if (arithmetic == IN_FLOATS) {
        add_outer_product(tile, rows, vectors, a, a_stride, b);
        return;
    }
    Vector b_row[TILE_VECTORS];
    UNROLLED for (int64_t vector = 0; vector < vectors; vector++) {
        b_row[vector] = load(b + vector * LANES);
    }
    add_outer_pairs(tile, rows, vectors, a, a_stride, b_row, arithmetic == WITH_VNNI);
}

INLINE const float *panel_at(const Strip *strip, uint64_t column) {
    return strip->panels + column / PANEL * panel_floats(strip->slots) + column % PANEL;
}

// The last vector of a row has `last` lanes.
INLINE void write_tile(Arithmetic arithmetic, Tile *tile, const Strip *strip, int64_t first_row,
                       int rows, int64_t column, int vectors, int64_t last) {
    const int64_t stride = strip->c_stride;
    if (arithmetic != IN_FLOATS) { // Elements of `a` beyond 1e33 may give an infinity here.
        const float *scales = panel_at(strip, column) + strip->slots * PANEL;
        FOR_TILE (row, rows, vector, vectors) {
            tile->sums[row][vector] = sums_to_floats(tile->sums[row][vector]) *
                                      strip->a_scales[first_row + row] *
                                      load(scales + vector * LANES);
        }
    }
    if (strip->bias) {
        FOR_TILE (row, rows, vector, vectors) {
            int64_t lanes = vector + 1 < vectors ? LANES : last;
            tile->sums[row][vector] += load_some(strip->bias + column + vector * LANES, lanes);
        }
    }
    if (strip->addend) {
        const float *addend = strip->addend + first_row * stride + column;
        FOR_TILE (row, rows, vector, vectors) {
            int64_t lanes = vector + 1 < vectors ? LANES : last;
            tile->sums[row][vector] += load_some(addend + row * stride + vector * LANES, lanes);
        }
    }
    float *c = strip->c + first_row * stride + column;
    FOR_TILE (row, rows, vector, vectors) {
        int64_t lanes = vector + 1 < vectors ? LANES : last;
        store_some(c + row * stride + vector * LANES, tile->sums[row][vector], lanes);
    }
}

INLINE void add_steps(Arithmetic arithmetic, Tile *tile, const float **a, int64_t a_stride,
                      int64_t a_step, const float **b, Fetching *ahead) {
    prefetch_far(ahead->lines[ahead->progress >> PACE_BITS]);
    ahead->progress += ahead->pace;
    UNROLLED for (int step = 0; step < STEPS_UNROLLED; step++, *a += a_step, *b += PANEL) {
        add_step(arithmetic, tile, TILE_ROWS, TILE_VECTORS, *a, a_stride, *b);
    }
}

INLINE void multiply_whole_tiles(Arithmetic arithmetic, const Strip *strip, int64_t a_stride,
                                 int64_t a_step) {
    const uint64_t n_groups = (uint64_t)strip->slots / STEPS_UNROLLED;
    Fetching ahead = *strip->ahead;
    for (int64_t column = 0; column + PANEL <= strip->columns; column += PANEL) {
        const float *a = strip->a;
        const float *b = panel_at(strip, column);
        const float *end = b + strip->slots * PANEL;
        Tile tile;
        clear_tile(&tile, TILE_ROWS, TILE_VECTORS);
        uint64_t group = 0;
        // Memory answers only a few requests at a time, so the result's rows are fetched one by
        // one.
        const float *c = strip->c + column;
        const float *addend = strip->addend ? strip->addend + column : c;
        _Pragma("GCC unroll 1") for (; group < TILE_ROWS && group < n_groups; group++) {
            UNROLLED for (int64_t at = 0; at < PANEL; at += LINE_FLOATS) {
                prefetch_far(c + at);
                prefetch_far(addend + at);
            }
            c += strip->c_stride;
            addend += strip->c_stride;
            add_steps(arithmetic, &tile, &a, a_stride, a_step, &b, &ahead);
        }
        _Pragma("GCC unroll 1") for (; group < n_groups; group++) {
            add_steps(arithmetic, &tile, &a, a_stride, a_step, &b, &ahead);
        }
        if (arithmetic == IN_FLOATS) { // Pairs come in whole groups.
            _Pragma("GCC unroll 1") for (; b < end; a += a_step, b += PANEL) {
                add_step(arithmetic, &tile, TILE_ROWS, TILE_VECTORS, a, a_stride, b);
            }
        }
        write_tile(arithmetic, &tile, strip, 0, TILE_ROWS, column, TILE_VECTORS, LANES);
    }
    *strip->ahead = ahead;
}

// For a matrix's edges, which are not worth much code.
INLINE void multiply_edge(Arithmetic arithmetic, const Strip *strip, int64_t first_row, int rows,
                          int64_t column, int vectors, int64_t last) {
    const float *a = strip->a + first_row * strip->a_stride;
    const float *b = panel_at(strip, column);
    Tile tile;
    clear_tile(&tile, rows, vectors);
    for (int64_t slot = 0; slot < strip->slots; slot++, a += strip->a_step, b += PANEL) {
        add_step(arithmetic, &tile, rows, vectors, a, strip->a_stride, b);
    }
    write_tile(arithmetic, &tile, strip, first_row, rows, column, vectors, last);
}

INLINE void multiply_edges(Arithmetic arithmetic, const Strip *strip, int64_t column) {
    if (strip->rows == TILE_ROWS) {
        for (; TILE_VECTORS > 2 && column + LANES < strip->columns; column += 2L * LANES) {
            multiply_edge(arithmetic, strip, 0, TILE_ROWS, column, 2,
                          lanes_at(column + LANES, strip->columns));
        }
        for (; column < strip->columns; column += LANES) {
            multiply_edge(arithmetic, strip, 0, TILE_ROWS, column, 1,
                          lanes_at(column, strip->columns));
        }
    }
    for (; column + PANEL <= strip->columns; column += PANEL) {
        int64_t row = 0;
        for (; row + 2 <= strip->rows; row += 2) {
            multiply_edge(arithmetic, strip, row, 2, column, TILE_VECTORS, LANES);
        }
        if (row < strip->rows) {
            multiply_edge(arithmetic, strip, row, 1, column, TILE_VECTORS, LANES);
        }
    }
    for (; column < strip->columns; column += LANES) {
        for (int64_t row = 0; row < strip->rows; row++) {
            multiply_edge(arithmetic, strip, row, 1, column, 1, lanes_at(column, strip->columns));
        }
    }
}

// Each loop is a function of its own, since the compiler then keeps all that it needs in registers.
#define MULTIPLIER(name, arithmetic)                                                               \
    __attribute__((noinline)) static void name##_by_rows(const Strip *strip) {                     \
        multiply_whole_tiles(arithmetic, strip,                                                    \
                             (arithmetic) == IN_FLOATS ? strip->a_stride : MOST_PAIRS, 1);         \
    }                                                                                              \
    __attribute__((noinline)) static void name##_by_steps(const Strip *strip) {                    \
        multiply_whole_tiles(arithmetic, strip, 1, TILE_ROWS);                                     \
    }                                                                                              \
    static void name(const Strip *strip) {                                                         \
        if (strip->rows == TILE_ROWS) {                                                            \
            (strip->a_step == 1 ? name##_by_rows : name##_by_steps)(strip);                        \
        }                                                                                          \
        multiply_edges(arithmetic, strip,                                                          \
                       strip->rows == TILE_ROWS ? strip->columns / PANEL * PANEL : 0);             \
    }

MULTIPLIER(multiply_floats, IN_FLOATS)
MULTIPLIER(multiply_pairs, IN_PAIRS)
MULTIPLIER(multiply_with_vnni, WITH_VNNI)

void multiply_strip(const Strip *strip) {
    if (!strip->a_scales) {
        multiply_floats(strip);
    } else if (MAY_HAVE_VNNI && has_vnni()) {
        multiply_with_vnni(strip);
    } else {
        multiply_pairs(strip);
    }
}

static double seconds_for(const Strip *strip) {
    const double start = now();
    for (int turn = 0; turn < 64; turn++) {
        multiply_strip(strip);
    }
    return now() - start;
}

// How many times as fast this processor multiplies a tile in integers as in floats. Other work on
// the machine only ever slows a trial, so the best of many counts.
EXPORTED double gptmesh_int16_gain(void) {
    _Alignas(CACHE_LINE) float zeros[(MOST_PAIRS + 1) * PANEL] = {0};
    _Alignas(CACHE_LINE) float c[TILE_ROWS * PANEL];
    const char *line = (const char *)zeros;
    Fetching ahead = {&line, 0, 0};
    Strip strip = {zeros,      1,      TILE_ROWS,         NULL,           zeros, TILE_ROWS, PANEL,
                   MOST_PAIRS, .c = c, .c_stride = PANEL, .ahead = &ahead};
    double least[2] = {__builtin_inf(), __builtin_inf()};
    for (int trial = 0; trial < 600; trial++) {
        strip.a_scales = trial % 2 ? zeros : NULL;
        const double seconds = seconds_for(&strip);
        least[trial % 2] = seconds < least[trial % 2] ? seconds : least[trial % 2];
    }
    return 2 * least[0] / least[1];
}
