// Products of a few rows with packed weights, as in decoding. The weights are read once, in order,
// and widened in registers. A row's result does not depend on the other rows.
#include "matmul.h"
#include "tile.h"

enum {
    VECTORS = PANEL_ROWS / LANES,
    MOST_INPUTS = LANES == 16 ? 8 : REGISTERS / 2 / VECTORS,
    BYTES_PER_TASK = 16 << 10,
    BYTES_AHEAD = 2 << 10,
};

typedef struct {
    const Matmul *matmul;
    // For each unit of the weights, each row's elements: floats, or pairs of integers and a scale.
    const float *inputs;
    int64_t n_units, panels_per_task, n_passes;
} Job;

INLINE int64_t input_floats(Format format) {
    return holds_integers(format) ? unit_columns(format) / 2 + 1 : unit_columns(format);
}

INLINE void add_floats(Format format, Tile *tile, int n_inputs, const char *unit,
                       const float *inputs) {
    UNROLLED for (int64_t column = 0; column < 2; column++) {
        Vector weights[VECTORS];
        UNROLLED for (int64_t vector = 0; vector < VECTORS; vector++) {
            weights[vector] =
                read_line(format, (Matrix){.data = unit}, column, vector * LANES, LANES);
        }
        FOR_TILE (row, n_inputs, vector, VECTORS) {
            tile->sums[row][vector] += splat(inputs[row * 2 + column]) * weights[vector];
        }
    }
}

INLINE void add_integers(Format format, Tile *tile, int n_inputs, const char *unit,
                         const float *inputs) {
    const int bits = element_bits(format);
    const int64_t stride = input_floats(format);
    const char *group = unit + scale_bytes(format);
    Tile exact;
    clear_tile(&exact, n_inputs, VECTORS);
    _Pragma("GCC unroll 2") for (const float *pair = inputs; pair < inputs + stride - 1;
                                 group += GROUP_BYTES) {
        UNROLLED for (int lowest_bit = 0; lowest_bit < 16; lowest_bit += bits, pair++) {
            Vector weights[VECTORS];
            UNROLLED for (int64_t vector = 0; vector < VECTORS; vector++) {
                UnsignedWords words = (UnsignedWords)load((const float *)group + vector * LANES);
                weights[vector] =
                    (Vector)((Words)(words << (16 - bits - lowest_bit)) >> (16 - bits));
            }
            add_outer_pairs(&exact, n_inputs, VECTORS, pair, stride, weights, false);
        }
    }
    FOR_TILE (row, n_inputs, vector, VECTORS) {
        const Vector sums = sums_to_floats(exact.sums[row][vector]);
        tile->sums[row][vector] +=
            sums * read_scales(format, unit, vector * LANES) * inputs[row * stride + stride - 1];
    }
}

// Gives where to fetch ahead next.
INLINE const char *multiply_panel(Format format, const Job *job, int64_t panel, int64_t first_row,
                                  int n_inputs, const char *ahead) {
    const Matmul *matmul = job->matmul;
    const char *unit = matmul->b.matrix.data + panel * matmul->b.matrix.stride;
    const char *end = unit + matmul->b.matrix.stride;
    const float *inputs = job->inputs + first_row * input_floats(format);
    const int64_t input_stride = matmul->rows * input_floats(format);
    const int64_t share = divide_up(format, job->n_passes);
    Tile tile;
    clear_tile(&tile, n_inputs, VECTORS);
    for (; unit < end; unit += format, inputs += input_stride, ahead += share) {
        // The hardware stops fetching ahead at the end of each page, so this does it instead.
        UNROLLED for (int64_t at = 0; at < (int64_t)format; at += CACHE_LINE) {
            if (at == 0 || at < share) {
                prefetch_far(ahead + at);
            }
        }
        if (holds_integers(format)) {
            add_integers(format, &tile, n_inputs, unit, inputs);
        } else {
            add_floats(format, &tile, n_inputs, unit, inputs);
        }
    }
    float sums[MOST_INPUTS][PANEL_ROWS];
    FOR_TILE (row, n_inputs, vector, VECTORS) {
        store(sums[row] + vector * LANES, tile.sums[row][vector]);
    }
    const int64_t column = panel * PANEL_ROWS;
    _Pragma("GCC unroll 1") for (int64_t row = 0; row < n_inputs; row++) {
        const int64_t place = (first_row + row) * matmul->columns + column;
        FOR_VECTORS(i, n, smaller(PANEL_ROWS, matmul->columns - column), {
            Vector sum = load(sums[row] + i);
            sum = matmul->bias ? sum + load_some(matmul->bias + column + i, n) : sum;
            sum = matmul->addend ? sum + load_some(matmul->addend + place + i, n) : sum;
            store_some(matmul->c + place + i, sum, n);
        });
    }
    return ahead;
}

// How many of the rows that are left go in the next pass over a panel.
INLINE int rows_of_pass(int64_t left) {
    return left >= MOST_INPUTS ? MOST_INPUTS : left >= 4 ? 4 : left >= 2 ? 2 : 1;
}

INLINE void multiply_panels(Format format, const Job *job, int64_t start, int64_t end) {
    const Matrix b = job->matmul->b.matrix;
    const int64_t rows = job->matmul->rows;
    const int sizes[] = {8, 4, 2, 1};
    for (int64_t panel = start; panel < end; panel++) {
        // Only the first of several passes would wait for memory, so they all fetch the next panel.
        const char *ahead =
            b.data + panel * b.stride + (job->n_passes > 1 ? b.stride : BYTES_AHEAD);
        int64_t row = 0;
        UNROLLED for (int index = 0; index < 4; index++) {
            for (; sizes[index] <= MOST_INPUTS && row + sizes[index] <= rows; row += sizes[index]) {
                ahead = multiply_panel(format, job, panel, row, sizes[index], ahead);
            }
        }
    }
}

static void multiply_part(const void *untyped, int64_t index, float *scratch) {
    (void)scratch;
    const Job *job = untyped;
    const int64_t start = index * job->panels_per_task;
    const int64_t end =
        smaller(start + job->panels_per_task, divide_up(job->matmul->columns, PANEL_ROWS));
    WITH_PACKED_FORMAT(job->matmul->b.matrix.format, multiply_panels, job, start, end);
}

// Each block has a scale of its own, by which its largest element keeps 15 bits.
INLINE void round_block(const float *from, int64_t count, int64_t size, float *to) {
    Vector block[64 / LANES];
    Vector top = splat(0);
    UNROLLED for (int64_t at = 0; at < size; at += LANES) {
        block[at / LANES] = at < count ? load_some(from + at, lanes_at(at, count)) : splat(0);
        top = larger_magnitude(top, block[at / LANES]);
    }
    const Vector scale = scale_for_top(largest_magnitude(top));
    UNROLLED for (int64_t at = 0; at < size; at += LANES) {
        HalfBits words =
            __builtin_convertvector(rounded_bits(block[at / LANES], 1 / scale), HalfBits);
        memcpy(to + at / 2, &words, sizeof words);
    }
    to[size / 2] = scale[0];
}

INLINE void lay_out_inputs(Format format, const Matmul *matmul, float *to) {
    const int64_t size = unit_columns(format);
    for (int64_t step = 0; step < matmul->depth; step += size) {
        const int64_t count = smaller(size, matmul->depth - step);
        for (int64_t row = 0; row < matmul->rows; row++, to += input_floats(format)) {
            const float *from = (const float *)address_in(PLAIN, matmul->a.matrix, row, step);
            if (holds_integers(format)) {
                round_block(from, count, size, to);
            } else {
                to[0] = from[0];
                to[1] = count > 1 ? from[1] : 0;
            }
        }
    }
}

void multiply_few_rows(Call *call, const Matmul *matmul) {
    const Matrix b = matmul->b.matrix;
    Job job = {matmul, .n_units = b.stride / b.format,
               .panels_per_task = divide_up(BYTES_PER_TASK, b.stride)};
    float *inputs = temporary(call, job.n_units * matmul->rows * input_floats(b.format));
    WITH_PACKED_FORMAT(b.format, lay_out_inputs, matmul, inputs);
    job.inputs = inputs;
    for (int64_t left = matmul->rows; left > 0; left -= rows_of_pass(left)) {
        job.n_passes++;
    }
    const int64_t n_panels = divide_up(matmul->columns, PANEL_ROWS);
    run_tasks(call, multiply_part, &job, divide_up(n_panels, job.panels_per_task), 0);
}
