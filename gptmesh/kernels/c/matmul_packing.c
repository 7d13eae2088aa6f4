// Packing a block of either side of a large matmul, and rounding it to integers on the way.
//
// Each row of `a` and column of `b` has its own scale in each block. That brings its Euclidean
// length under the square root of 2^31, so by the Cauchy-Schwarz inequality no sum can overflow.
#include "matmul_tiles.h"

enum { LINES_AHEAD = 8 };
// Rounding adds less than 10 to the length of MOST_STEPS elements, and the root is 46,340.
static const float LONGEST = 46300;

INLINE Vector scale_of(Vector top, Vector squares) {
    // Outside this range squares may vanish or overflow, so all elements count as the largest.
    const Integers is_usual = (top > 0x1p-50F) & (top < 0x1p55F);
    const Vector by_length = choose(is_usual, square_root(squares) * (1 / LONGEST),
                                    top * (__builtin_sqrtf(MOST_STEPS) / LONGEST));
    return at_least(scale_for_top(top), by_length);
}

// The scales of up to LANES lines, along which the steps go. Alone, each line would wait for its
// own sums across lanes, root and division.
INLINE Vector measure_along(Format format, Matrix matrix, Range lines, Range steps) {
    Vector tops[LANES];
    Vector squares[LANES];
    for (int64_t lane = 0; lane < LANES; lane++) {
        const int64_t line = smaller(lines.start + lane, lines.end - 1);
        Vector top = splat(0);
        Vector sum = splat(0);
        FOR_VECTORS(i, n, length(steps), {
            prefetch_far(
                address_in(format, matrix, line + (format == PLAIN ? 2 : 16), steps.start + i));
            const Vector x = read_line(format, matrix, line, steps.start + i, n);
            sum += x * x;
            top = larger_magnitude(top, x);
        });
        tops[lane] = top;
        squares[lane] = sum;
    }
    transpose(tops);
    transpose(squares);
    UNROLLED for (int lane = 1; lane < LANES; lane++) {
        tops[0] = larger_magnitude(tops[0], tops[lane]);
        squares[0] += squares[lane];
    }
    return scale_of(tops[0], squares[0]);
}

INLINE void round_along(Format format, Matrix matrix, int64_t line, Range steps, float factor,
                        float *pairs) {
    int64_t at = steps.start;
    for (; at + 2L * LANES <= steps.end; at += 2L * LANES, pairs += LANES) {
        store(pairs,
              round_to_pairs(read_line(format, matrix, line, at, LANES),
                             read_line(format, matrix, line, at + LANES, LANES), splat(factor)));
    }
    if (at < steps.end) {
        const int64_t next = at + LANES;
        const Vector low = read_line(format, matrix, line, at, lanes_at(at, steps.end));
        const Vector high =
            next < steps.end ? read_line(format, matrix, line, next, steps.end - next) : splat(0);
        store(pairs, round_to_pairs(low, high, splat(factor)));
    }
}

// Where steps are lines: copies up to a band of them to `stage` [steps, BAND], and gives the
// scales.
INLINE void measure_lines(Format format, Matrix matrix, Range steps, int64_t at, int64_t count,
                          float *stage, Vector *scales) {
    enum { VECTORS = BAND / LANES };
    Vector tops[VECTORS] = {0};
    Vector squares[VECTORS] = {0};
    for (int64_t line = steps.start; line < steps.end; line++, stage += BAND) {
        UNROLLED for (int64_t i = 0; i < BAND; i += LANES) {
            if (i < count) {
                if (i % LINE_FLOATS == 0) {
                    prefetch_near(address_in(format, matrix, line + LINES_AHEAD, at + i));
                }
                const Vector x = read_line(format, matrix, line, at + i, lanes_at(i, count));
                store(stage + i, x);
                tops[i / LANES] = larger_magnitude(tops[i / LANES], x);
                squares[i / LANES] += x * x;
            }
        }
    }
    UNROLLED for (int vector = 0; vector < VECTORS; vector++) {
        scales[vector] = scale_of(tops[vector], squares[vector]);
    }
}

// Rounds one vector of a stage into slots that are `stride` apart. They may be the stage's own.
static void round_staged(const float *stage, int64_t n_steps, Vector scale, float *to,
                         int64_t stride) {
    const Vector factor = 1 / scale;
    for (int64_t first = 0; first < n_steps; first += 2L * LANES) {
        const bool is_whole = first + 2L * LANES <= n_steps;
        UNROLLED for (int64_t lane = 0; lane < LANES; lane++, to += stride) {
            const int64_t step = first + lane;
            const Vector low = is_whole || step < n_steps ? load(stage + step * BAND) : splat(0);
            const Vector high =
                is_whole || step + LANES < n_steps ? load(stage + (step + LANES) * BAND) : splat(0);
            store(to, round_to_pairs(low, high, factor));
        }
    }
}

// The usual width has a copy of its own, with no choice left inside it.
INLINE void measure_band(Format format, Matrix matrix, Range steps, Range along, float *stage,
                         Vector *scales) {
    if (length(along) == BAND) {
        measure_lines(format, matrix, steps, along.start, BAND, stage, scales);
        return;
    }
    for (int64_t i = 0; i < length(along); i += LANES) {
        Vector own[BAND / LANES];
        measure_lines(format, matrix, steps, along.start + i, lanes_at(i, length(along)), stage + i,
                      own);
        scales[i / LANES] = own[0];
    }
}

INLINE float *place_in_panels(float *panels, int64_t slots, uint64_t slot, uint64_t column) {
    return panels + column / PANEL * panel_floats(slots) + slot * PANEL + column % PANEL;
}

INLINE void copy_lines(Format format, Matrix b, Range steps, Range columns, float *panels) {
    for (int64_t step = 0; step < length(steps); step++) {
        const int64_t line = steps.start + step;
        FOR_VECTORS(i, n, length(columns), {
            prefetch_far(address_in(format, b, line + LINES_AHEAD, columns.start + i));
            store(place_in_panels(panels, length(steps), step, i),
                  read_line(format, b, line, columns.start + i, n));
        });
    }
}

INLINE void round_lines(Format format, Matrix b, Range steps, Range columns, int64_t slots,
                        float *panels, float *stage) {
    for (int64_t first = 0; first < length(columns); first += BAND) {
        const Range own = {columns.start + first,
                           smaller(columns.start + first + BAND, columns.end)};
        Vector scales[BAND / LANES];
        measure_band(format, b, steps, own, stage, scales);
        for (int64_t i = 0; i < length(own); i += LANES) {
            float *to = place_in_panels(panels, slots, 0, first + i);
            round_staged(stage + i, length(steps), scales[i / LANES], to, PANEL);
            store(to + slots * PANEL, scales[i / LANES]);
        }
    }
}

// Transposes some lines into the lanes of a panel. Lanes past the last line repeat it.
INLINE void turn_lines(Format format, Matrix b, Range lines, Range along, bool fetches, float *to) {
    FOR_VECTORS(i, n, length(along), {
        Vector square[LANES];
        UNROLLED for (int64_t lane = 0; lane < LANES; lane++) {
            const int64_t line = smaller(lines.start + lane, lines.end - 1);
            if (fetches) {
                prefetch_far(address_in(format, b, line + LANES, along.start + i));
            }
            square[lane] = read_line(format, b, line, along.start + i, n);
        }
        transpose(square);
        UNROLLED for (int64_t lane = 0; lane < LANES; lane++) {
            if (lane < n) {
                store(to + (i + lane) * PANEL, square[lane]);
            }
        }
    });
}

INLINE void pack_panels(Format format, const Matmul *matmul, Range steps, Range columns,
                        float *panels, float *stage) {
    const Matrix b = matmul->b.matrix;
    const int64_t slots = slots_of(matmul, length(steps));
    if (matmul->b.steps_are_lines) {
        if (matmul->in_integers) {
            round_lines(format, b, steps, columns, slots, panels, stage);
        } else {
            copy_lines(format, b, steps, columns, panels);
        }
        return;
    }
    for (int64_t column = 0; column < length(columns); column += LANES) {
        const int64_t first = columns.start + column;
        const int64_t count = lanes_at(first, columns.end);
        float *to = place_in_panels(panels, slots, 0, column);
        if (!matmul->in_integers) {
            turn_lines(format, b, (Range){first, first + count}, steps, true, to);
            continue;
        }
        const Vector scales = measure_along(format, b, (Range){first, first + count}, steps);
        const Vector factors = 1 / scales;
        store(to + slots * PANEL, scales);
        for (int64_t lane = 0; lane < count; lane++) {
            round_along(format, b, first + lane, steps, factors[lane], stage + lane * slots);
        }
        turn_lines(PLAIN, plain_matrix(stage, count, slots), (Range){0, count}, (Range){0, slots},
                   false, to);
    }
}

void pack_b(const Matmul *matmul, Range steps, Range columns, float *panels, float *stage) {
    WITH_FORMAT(matmul->b.matrix.format, pack_panels, matmul, steps, columns, panels, stage);
}

// Gives each strip its elements of each line.
static void deal_to_strips(Matrix a, Range lines, Range rows, float *strips, int64_t stride) {
    // Copying a whole register is one instruction. What is too much is overwritten next.
    enum { COPIED = 8, STRIPS = BAND / TILE_ROWS };
    _Static_assert(COPIED - TILE_ROWS >= 0, "a strip's rows fit in one copy");
    const int64_t n_strips = divide_up(length(rows), TILE_ROWS);
    for (int64_t line = lines.start; line < lines.end; line++, strips += TILE_ROWS) {
        const float *from = (const float *)address_in(PLAIN, a, line, rows.start);
        UNROLLED for (int64_t at = 0; at < BAND; at += LINE_FLOATS) {
            prefetch_near(address_in(PLAIN, a, line + LINES_AHEAD, rows.start + at));
        }
        prefetch_near(address_in(PLAIN, a, line + LINES_AHEAD, rows.end - 1));
        const bool may_read_on =
            line * a.columns + rows.start + BAND + COPIED <= a.rows * a.columns;
        UNROLLED for (int64_t strip = 0; strip < STRIPS; strip++) {
            if (strip < n_strips && may_read_on) {
                memcpy(strips + strip * stride, from + strip * TILE_ROWS, COPIED * sizeof(float));
            }
        }
        for (int64_t row = 0; !may_read_on && row < length(rows); row++) {
            strips[row / TILE_ROWS * stride + row % TILE_ROWS] = from[row];
        }
    }
}

void pack_a(const Matmul *matmul, Range steps, Range rows, float *strips, float *stage) {
    const Matrix a = matmul->a.matrix;
    const int64_t slots = slots_of(matmul, length(steps));
    const int64_t stride = strip_floats(matmul, slots);
    if (!matmul->in_integers) {
        deal_to_strips(a, steps, rows, strips, stride);
        return;
    }
    Vector scales[BAND / LANES];
    if (matmul->a.steps_are_lines) {
        measure_band(PLAIN, a, steps, rows, stage, scales);
        for (int64_t i = 0; i < length(rows); i += LANES) {
            round_staged(stage + i, length(steps), scales[i / LANES], stage + i, BAND);
        }
        deal_to_strips(plain_matrix(stage, MOST_STEPS, BAND), (Range){0, slots},
                       (Range){0, length(rows)}, strips, stride);
    } else {
        for (int64_t i = 0; i < length(rows); i += LANES) {
            scales[i / LANES] = measure_along(PLAIN, a, (Range){rows.start + i, rows.end}, steps);
            const Vector factors = 1 / scales[i / LANES];
            for (int64_t row = i; row < i + lanes_at(i, length(rows)); row++) {
                round_along(PLAIN, a, rows.start + row, steps, factors[row - i],
                            strips + row / TILE_ROWS * stride + row % TILE_ROWS * MOST_PAIRS);
            }
        }
    }
    for (int64_t row = 0; row < length(rows); row++) {
        strips[row / TILE_ROWS * stride + strip_scales(matmul, slots) + row % TILE_ROWS] =
            scales[row / LANES][row % LANES];
    }
}
