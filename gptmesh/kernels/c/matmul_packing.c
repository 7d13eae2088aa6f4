// Packing a block of either side of a large matmul, and rounding it to integers on the way.
//
// Each row of `a` and column of `b` has its own scale in each block. That brings its Euclidean
// length under the square root of 2^31, so by the Cauchy-Schwarz inequality no sum can overflow.
#include "matmul_tiles.h"

enum { LINES_AHEAD = 8, MEASURED_TOGETHER = 256 };
// Rounding adds less than 10 to the length of MOST_STEPS elements, and the root is 46,340.
static const float LONGEST = 46300;

INLINE Vector scale_of(Vector top, Vector squares) {
    // Outside this range squares may vanish or overflow, so all elements count as the largest.
    const Integers is_usual = (top > 0x1p-50F) & (top < 0x1p55F);
    const Vector by_length = choose(is_usual, square_root(squares) * (1 / LONGEST),
                                    top * (__builtin_sqrtf(MOST_STEPS) / LONGEST));
    return at_least(scale_for_top(top), by_length);
}

// Rounds the steps of one line, and gives their scale.
INLINE float round_line(Format format, Matrix matrix, int64_t line, Range steps, float *pairs) {
    Vector held[MOST_STEPS / LANES + 1];
    Vector top = splat(0);
    Vector squares[2] = {0};
    held[divide_up(length(steps), LANES)] = splat(0);
    FOR_VECTORS(i, n, length(steps), {
        prefetch_far(
            address_in(format, matrix, line + (format == PLAIN ? 2 : 16), steps.start + i));
        const Vector x = held[i / LANES] = read_line(format, matrix, line, steps.start + i, n);
        const Vector sum = squares[0] + x * x; // Two sums take turns, so that neither waits.
        squares[0] = squares[1];
        squares[1] = sum;
        top = larger_magnitude(top, x);
    });
    const Vector scale =
        scale_of(largest_magnitude(top), splat(sum_lanes(squares[0] + squares[1])));
    const Vector factor = 1 / scale;
    for (int64_t pair = 0; 2 * pair * LANES < length(steps); pair++) {
        store(pairs + pair * LANES, round_to_pairs(held[2 * pair], held[2 * pair + 1], factor));
    }
    return scale[0];
}

// Where steps are lines: the scale of each place in `along`, and its inverse.
INLINE void measure_across(Format format, Matrix matrix, Range steps, Range along, float *scales,
                           float *factors) {
    enum { TOGETHER = 4 };
    float *tops = memset(scales, 0, round_up(length(along), LANES) * sizeof(float));
    float *squares = memset(factors, 0, round_up(length(along), LANES) * sizeof(float));
    for (int64_t step = steps.start; step < steps.end; step += TOGETHER) {
        FOR_VECTORS(i, n, length(along), {
            Vector top = load(tops + i);
            Vector sum = load(squares + i);
            UNROLLED for (int64_t line = step; line < step + TOGETHER; line++) {
                if (line < steps.end) {
                    prefetch_far(address_in(format, matrix, line + LINES_AHEAD, along.start + i));
                    const Vector x = read_line(format, matrix, line, along.start + i, n);
                    top = larger_magnitude(top, x);
                    sum += x * x;
                }
            }
            store(tops + i, top);
            store(squares + i, sum);
        });
    }
    for (int64_t i = 0; i < length(along); i += LANES) {
        const Vector scale = scale_of(load(tops + i), load(squares + i));
        store(scales + i, scale);
        store(factors + i, 1 / scale);
    }
}

// Where steps are lines: one slot of the vector at `at`.
INLINE Vector round_across(Format format, Matrix matrix, Range steps, int64_t slot, int64_t at,
                           int64_t count, Vector factor) {
    const int64_t first = steps.start + slot + slot / LANES * LANES;
    const int64_t second = first + LANES;
    return round_to_pairs(
        first < steps.end ? read_line(format, matrix, first, at, count) : splat(0),
        second < steps.end ? read_line(format, matrix, second, at, count) : splat(0), factor);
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
                        float *panels) {
    float scales[MEASURED_TOGETHER];
    float factors[MEASURED_TOGETHER];
    const int64_t width = round_up(
        divide_up(length(columns), divide_up(length(columns), MEASURED_TOGETHER / 2)), PANEL);
    for (int64_t first = 0; first < length(columns); first += width) {
        const Range own = {columns.start + first,
                           smaller(columns.start + first + width, columns.end)};
        measure_across(format, b, steps, own, scales, factors);
        for (int64_t slot = 0; slot < slots; slot++) {
            FOR_VECTORS(i, n, length(own), {
                store(place_in_panels(panels, slots, slot, first + i),
                      round_across(format, b, steps, slot, own.start + i, n, load(factors + i)));
            });
        }
        for (int64_t i = 0; i < length(own); i += LANES) {
            store(place_in_panels(panels, slots, slots, first + i), load(scales + i));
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
                        float *panels) {
    const Matrix b = matmul->b.matrix;
    const int64_t slots = slots_of(matmul, length(steps));
    if (matmul->b.steps_are_lines) {
        if (matmul->in_integers) {
            round_lines(format, b, steps, columns, slots, panels);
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
        float pairs[LANES * MOST_STEPS / 2];
        store(to + slots * PANEL, splat(0));
        for (int64_t lane = 0; lane < count; lane++) {
            to[slots * PANEL + lane] =
                round_line(format, b, first + lane, steps, pairs + lane * slots);
        }
        turn_lines(PLAIN, plain_matrix(pairs, count, slots), (Range){0, count}, (Range){0, slots},
                   false, to);
    }
}

void pack_b(const Matmul *matmul, Range steps, Range columns, float *panels) {
    WITH_FORMAT(matmul->b.matrix.format, pack_panels, matmul, steps, columns, panels);
}

// Copying a whole register is one instruction. What is too much is overwritten next.
enum { COPIED = 8 };
_Static_assert(COPIED >= (int)TILE_ROWS, "a strip's rows fit in one copy");

INLINE void deal_to_strips(const float *from, int64_t n_strips, int64_t slots, float *to) {
    _Pragma("GCC unroll 4") for (int64_t strip = 0; strip < n_strips; strip++) {
        memcpy(to + strip * strip_floats(slots), from + strip * TILE_ROWS, COPIED * sizeof(float));
    }
}

static void pack_transposed_a(const Matmul *matmul, Range steps, Range rows, float *strips) {
    enum { WIDTH = PACKED_TOGETHER + 2 * COPIED, HELD = 4 };
    const Matrix a = matmul->a.matrix;
    const int64_t slots = slots_of(matmul, length(steps));
    const int64_t n_strips = divide_up(length(rows), TILE_ROWS);
    float scales[WIDTH] = {0};
    float factors[WIDTH];
    float held[HELD][WIDTH] = {0};
    if (matmul->in_integers) {
        measure_across(PLAIN, a, steps, rows, scales, factors);
        deal_to_strips(scales, n_strips, slots, strips + strip_scales(slots));
    }
    // Several slots go together, since a read across two recent writes waits for both to land.
    for (int64_t first = 0; first < slots; first += HELD) {
        const int64_t count = smaller(HELD, slots - first);
        for (int64_t slot = first; slot < first + count; slot++) {
            float *to = held[slot - first];
            if (matmul->in_integers) {
                FOR_VECTORS(i, n, length(rows), {
                    store(to + i, round_across(PLAIN, a, steps, slot, rows.start + i, n,
                                               load(factors + i)));
                });
                continue;
            }
            FOR_VECTORS(i, n, length(rows), {
                prefetch_far(
                    address_in(PLAIN, a, steps.start + slot + LINES_AHEAD, rows.start + i));
                store(to + i, read_line(PLAIN, a, steps.start + slot, rows.start + i, n));
            });
        }
        for (int64_t slot = first; slot < first + count; slot++) {
            deal_to_strips(held[slot - first], n_strips, slots, strips + slot * TILE_ROWS);
        }
    }
}

void pack_a(const Matmul *matmul, Range steps, Range rows, float *strips) {
    if (matmul->a.steps_are_lines) {
        pack_transposed_a(matmul, steps, rows, strips);
        return;
    }
    const int64_t slots = slots_of(matmul, length(steps));
    for (int64_t row = 0; row < length(rows); row++) {
        float *strip = strips + row / TILE_ROWS * strip_floats(slots);
        strip[strip_scales(slots) + row % TILE_ROWS] = round_line(
            PLAIN, matmul->a.matrix, rows.start + row, steps, strip + row % TILE_ROWS * slots);
    }
}
