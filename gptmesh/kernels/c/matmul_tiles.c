#include "matmul_tiles.h"

#include <time.h>

#include "tile.h"

enum { STEPS_UNROLLED = 4 };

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
    if (arithmetic != IN_FLOATS) {
        const float *scales = panel_at(strip, column) + strip->slots * PANEL;
        FOR_TILE (row, rows, vector, vectors) {
            tile->sums[row][vector] = to_floats((Integers)tile->sums[row][vector]) *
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

// It also fetches the floats `fetched` of each row of the next strip.
INLINE void multiply_whole_rows(Arithmetic arithmetic, const Strip *strip, int64_t column,
                                int vectors, int64_t a_stride, int64_t a_step, Range fetched) {
    const float *a = strip->a;
    const float *b = panel_at(strip, column);
    const float *end = b + strip->slots * PANEL;
    uint64_t groups_left = (uint64_t)strip->slots / STEPS_UNROLLED;
    const uint64_t share = (groups_left + TILE_ROWS - 1) / TILE_ROWS;
    Tile tile;
    clear_tile(&tile, TILE_ROWS, vectors);
    // Memory answers only a few requests at a time, so rows are fetched one by one.
    _Pragma("GCC unroll 1") for (int64_t row = 0; row < TILE_ROWS; row++) {
        const int64_t place = row * strip->c_stride + column;
        UNROLLED for (int64_t at = 0; at < (int64_t)vectors * LANES; at += LINE_FLOATS) {
            prefetch_far(strip->c + place + at);
            if (strip->addend) {
                prefetch_far(strip->addend + place + at);
            }
        }
        const float *next = strip->next_a + row * (a_step == 1 ? a_stride : strip->slots);
        _Pragma("GCC unroll 1") for (int64_t at = fetched.start; at < fetched.end;
                                     at += LINE_FLOATS) {
            prefetch_far(next + at);
        }
        const uint64_t groups = groups_left < share ? groups_left : share;
        groups_left -= groups;
        for (uint64_t group = 0; group < groups; group++) {
            UNROLLED for (int step = 0; step < STEPS_UNROLLED; step++, a += a_step, b += PANEL) {
                add_step(arithmetic, &tile, TILE_ROWS, vectors, a, a_stride, b);
            }
        }
    }
    _Pragma("GCC unroll 1") for (; b < end; a += a_step, b += PANEL) {
        add_step(arithmetic, &tile, TILE_ROWS, vectors, a, a_stride, b);
    }
    write_tile(arithmetic, &tile, strip, 0, TILE_ROWS, column, vectors, LANES);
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

INLINE void multiply_tiles(Arithmetic arithmetic, const Strip *strip) {
    const int64_t n_whole = strip->rows == TILE_ROWS ? strip->columns / PANEL : 0;
    const int64_t share = round_up(divide_up(strip->slots, larger(n_whole, 1)), LINE_FLOATS);
    for (int64_t panel = 0; panel < n_whole; panel++) {
        const Range fetched = {panel * share, smaller((panel + 1) * share, strip->slots)};
        if (strip->a_step == 1) {
            multiply_whole_rows(arithmetic, strip, panel * PANEL, TILE_VECTORS, strip->a_stride, 1,
                                fetched);
        } else {
            multiply_whole_rows(arithmetic, strip, panel * PANEL, TILE_VECTORS, 1, TILE_ROWS,
                                fetched);
        }
    }
    multiply_edges(arithmetic, strip, n_whole * PANEL);
}

void multiply_strip(const Strip *strip) {
    if (!strip->a_scales) {
        multiply_tiles(IN_FLOATS, strip);
    } else if (MAY_HAVE_VNNI && has_vnni()) {
        multiply_tiles(WITH_VNNI, strip);
    } else {
        multiply_tiles(IN_PAIRS, strip);
    }
}

static double seconds_for(const Strip *strip) {
    struct timespec times[2];
    clock_gettime(CLOCK_MONOTONIC, &times[0]);
    for (int turn = 0; turn < 64; turn++) {
        multiply_strip(strip);
    }
    clock_gettime(CLOCK_MONOTONIC, &times[1]);
    return (double)(times[1].tv_sec - times[0].tv_sec) +
           1e-9 * (double)(times[1].tv_nsec - times[0].tv_nsec);
}

// How many times as fast this processor multiplies a tile in integers as in floats. Other work on
// the machine only ever slows a trial, so the best of many counts.
EXPORTED double gptmesh_int16_gain(void) {
    enum { SLOTS = MOST_STEPS / 2 };
    _Alignas(CACHE_LINE) float zeros[(SLOTS + 1) * PANEL] = {0};
    _Alignas(CACHE_LINE) float c[TILE_ROWS * PANEL];
    Strip strip = {zeros, zeros, 1,      TILE_ROWS,        NULL, zeros, TILE_ROWS,
                   PANEL, SLOTS, .c = c, .c_stride = PANEL};
    double least[2] = {__builtin_inf(), __builtin_inf()};
    for (int trial = 0; trial < 600; trial++) {
        strip.a_scales = trial % 2 ? zeros : NULL;
        const double seconds = seconds_for(&strip);
        least[trial % 2] = seconds < least[trial % 2] ? seconds : least[trial % 2];
    }
    return 2 * least[0] / least[1];
}
