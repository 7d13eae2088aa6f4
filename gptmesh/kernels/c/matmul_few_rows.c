// Products of a few rows with packed weights, as in decoding. The weights are read once, in order,
// and widened in registers. A row's result does not depend on the other rows.
#include "matmul.h"
#include "tile.h"

enum {
    VECTORS = PANEL_ROWS / LANES,
    MOST_INPUTS = LANES == 16 ? 8 : REGISTERS / 2 / VECTORS,
    BYTES_AHEAD = LANES == 16 ? 4096 : 512,
};

typedef struct {
    const Matmul *matmul;
    // Floats are [rows, row_floats]. Integers are [passes, units, rows of the pass], each as pairs
    // and then their scale.
    const float *inputs;
    int64_t row_floats, n_panels, n_tasks, n_passes;
    bool vnni;
} Job;

INLINE int64_t input_floats(Format format) {
    return holds_integers(format) ? unit_columns(format) / 2 + 1 : unit_columns(format);
}

// Where a vector holds a whole panel's line, loading the inputs is the limit, so two panels share
// them. Integers' two kinds of sums leave no registers for that.
INLINE int panels_in_pass(Format format) { return VECTORS == 1 && !holds_integers(format) ? 2 : 1; }

// The hardware stops fetching ahead at the end of each page, so this does it instead.
INLINE void fetch_stream(int n_inputs, const char *address) {
    if (n_inputs == 1) {
        prefetch_far(address + BYTES_AHEAD);
    }
}

// These add one unit of each stream to that stream's tile.
INLINE void add_floats(Format format, int64_t row_floats, Tile *tiles, int n_streams, int n_inputs,
                       const char *const *starts, int64_t at, const float *inputs) {
    FOR_TILE (column, 2, stream, n_streams) {
        const Matrix unit = {.data = starts[stream] + at};
        if (column == 0 || format == AS_FLOAT32) {
            fetch_stream(n_inputs, address_in(format, unit, column, 0));
        }
        FOR_TILE (row, n_inputs, vector, VECTORS) {
            tiles[stream].sums[row][vector] +=
                splat(inputs[row * row_floats + column]) *
                read_line(format, unit, column, vector * LANES, LANES);
        }
    }
}

INLINE void add_integers(Format format, bool vnni, Tile *tiles, int n_streams, int n_inputs,
                         const char *const *starts, int64_t at, const float *inputs) {
    const int bits = element_bits(format);
    const int64_t stride = input_floats(format);
    const float *pairs = inputs;
    Tile exact[ROW_STREAMS];
    UNROLLED for (int stream = 0; stream < n_streams; stream++) {
        clear_tile(&exact[stream], n_inputs, VECTORS);
        fetch_stream(n_inputs, starts[stream] + at);
    }
    _Pragma("GCC unroll 1") for (int64_t group = at + scale_bytes(format); group < at + format;
                                 group += GROUP_BYTES, pairs += 16 / bits) {
        FOR_TILE (stream, n_streams, field, 16 / bits) {
            const float *words = (const float *)(starts[stream] + group);
            if (field == 0) {
                fetch_stream(n_inputs, (const char *)words);
            }
            Vector weights[VECTORS];
            UNROLLED for (int64_t vector = 0; vector < VECTORS; vector++) {
                const UnsignedWords at_top = (UnsignedWords)load(words + vector * LANES)
                                             << (int)(16 - bits - field * bits);
                weights[vector] = (Vector)((Words)at_top >> (16 - bits));
            }
            add_outer_pairs(&exact[stream], n_inputs, VECTORS, pairs + field, stride, weights,
                            vnni);
        }
    }
    UNROLLED for (int stream = 0; stream < n_streams; stream++) {
        FOR_TILE (row, n_inputs, vector, VECTORS) {
            tiles[stream].sums[row][vector] +=
                sums_to_floats(exact[stream].sums[row][vector]) *
                read_scales(format, starts[stream] + at, vector * LANES) *
                inputs[row * stride + stride - 1];
        }
    }
}

INLINE void add_units(Format format, const Job *job, Tile *tiles, int n_streams, int n_inputs,
                      const char *const *starts, int64_t at, const float *inputs) {
    if (!holds_integers(format)) {
        add_floats(format, job->row_floats, tiles, n_streams, n_inputs, starts, at, inputs);
    } else if (MAY_HAVE_VNNI && job->vnni) {
        add_integers(format, true, tiles, n_streams, n_inputs, starts, at, inputs);
    } else {
        add_integers(format, false, tiles, n_streams, n_inputs, starts, at, inputs);
    }
}

static void write_sums(const Matmul *matmul, const float *sums, int64_t row, int64_t panel) {
    const int64_t column = panel * PANEL_ROWS;
    const int64_t place = row * matmul->columns + column;
    FOR_VECTORS(i, n, smaller(PANEL_ROWS, matmul->columns - column), {
        Vector sum = load(sums + i);
        sum = matmul->bias ? sum + load_some(matmul->bias + column + i, n) : sum;
        sum = matmul->addend ? sum + load_some(matmul->addend + place + i, n) : sum;
        store_some(matmul->c + place + i, sum, n);
    });
}

// For one row. Its panels lie far apart, and the next task goes on where each of them ends.
INLINE void multiply_streams(Format format, const Job *job, int64_t task) {
    const Matrix b = job->matmul->b.matrix;
    const char *starts[ROW_STREAMS];
    Tile tiles[ROW_STREAMS];
    UNROLLED for (int64_t stream = 0; stream < ROW_STREAMS; stream++) {
        const int64_t panel = task + stream * job->n_tasks;
        starts[stream] = b.data + (panel < job->n_panels ? panel : task) * b.stride;
        clear_tile(&tiles[stream], 1, VECTORS);
    }
    const float *inputs = job->inputs;
    for (int64_t at = 0; at < b.stride; at += format, inputs += input_floats(format)) {
        add_units(format, job, tiles, ROW_STREAMS, 1, starts, at, inputs);
    }
    float sums[ROW_STREAMS][PANEL_ROWS];
    FOR_TILE (stream, ROW_STREAMS, vector, VECTORS) {
        store(sums[stream] + vector * LANES, tiles[stream].sums[0][vector]);
    }
    for (int64_t panel = task, stream = 0; panel < job->n_panels; panel += job->n_tasks, stream++) {
        write_sums(job->matmul, sums[stream], 0, panel);
    }
}

// Each pass over some panels fetches a share of the next ones, from `ahead` on.
INLINE void multiply_pass(Format format, const Job *job, int64_t panel, int64_t first_row,
                          int n_inputs, const char **ahead) {
    const Matmul *matmul = job->matmul;
    const Matrix b = matmul->b.matrix;
    const float *inputs = job->inputs + first_row * job->row_floats;
    const int64_t input_stride = (holds_integers(format) ? n_inputs : 1) * input_floats(format);
    const int n_panels = panels_in_pass(format);
    const int64_t bytes = (int64_t)n_panels * format;
    const int64_t share = divide_up(bytes, job->n_passes);
    const char *starts[ROW_STREAMS];
    Tile tiles[ROW_STREAMS];
    UNROLLED for (int64_t index = 0; index < n_panels; index++) {
        starts[index] = b.data + smaller(panel + index, job->n_panels - 1) * b.stride;
        clear_tile(&tiles[index], n_inputs, VECTORS);
    }
    const char *fetched = *ahead;
    for (int64_t at = 0; at < b.stride; at += format, inputs += input_stride, fetched += share) {
        UNROLLED for (int64_t line = 0; line < bytes; line += CACHE_LINE) {
            if (line == 0 || line < share) {
                prefetch_far(fetched + line);
            }
        }
        add_units(format, job, tiles, n_panels, n_inputs, starts, at, inputs);
    }
    *ahead = fetched;
    float sums[ROW_STREAMS][MOST_INPUTS][PANEL_ROWS];
    UNROLLED for (int index = 0; index < n_panels; index++) {
        FOR_TILE (row, n_inputs, vector, VECTORS) {
            store(sums[index][row] + vector * LANES, tiles[index].sums[row][vector]);
        }
    }
    for (int64_t index = 0; index < smaller(n_panels, job->n_panels - panel); index++) {
        for (int64_t row = 0; row < n_inputs; row++) {
            write_sums(matmul, sums[index][row], first_row + row, panel + index);
        }
    }
}

INLINE void multiply_in_passes(Format format, const Job *job, int64_t task) {
    const Matrix b = job->matmul->b.matrix;
    const int64_t panel = task * panels_in_pass(format);
    const char *ahead = b.data + (panel + panels_in_pass(format)) * b.stride;
    int64_t row = 0;
    UNROLLED for (int halvings = 0; halvings <= __builtin_ctz(MOST_INPUTS); halvings++) {
        const int size = MOST_INPUTS >> halvings;
        for (; row + size <= job->matmul->rows; row += size) {
            multiply_pass(format, job, panel, row, size, &ahead);
        }
    }
}

static void multiply_one_row(const void *untyped, int64_t index, float *scratch) {
    (void)scratch;
    const Job *job = untyped;
    WITH_PACKED_FORMAT(job->matmul->b.matrix.format, multiply_streams, job, index);
}

static void multiply_panels(const void *untyped, int64_t index, float *scratch) {
    (void)scratch;
    const Job *job = untyped;
    WITH_PACKED_FORMAT(job->matmul->b.matrix.format, multiply_in_passes, job, index);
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

INLINE void round_inputs(Format format, const Matmul *matmul, float *to) {
    const int64_t size = unit_columns(format);
    for (int64_t first = 0, n_inputs = MOST_INPUTS; first < matmul->rows; first += n_inputs) {
        while (first + n_inputs > matmul->rows) {
            n_inputs /= 2;
        }
        for (int64_t step = 0; step < matmul->depth; step += size) {
            for (int64_t row = first; row < first + n_inputs; row++, to += input_floats(format)) {
                round_block((const float *)address_in(PLAIN, matmul->a.matrix, row, step),
                            smaller(size, matmul->depth - step), size, to);
            }
        }
    }
}

static const float *lay_out_inputs(Call *call, const Matmul *matmul, int64_t row_floats) {
    const Format format = matmul->b.matrix.format;
    if (!holds_integers(format) && row_floats == matmul->depth) {
        return (const float *)matmul->a.matrix.data;
    }
    float *inputs = temporary(call, matmul->rows * row_floats);
    if (format == AS_INT8) {
        round_inputs(AS_INT8, matmul, inputs);
    } else if (format == AS_INT4) {
        round_inputs(AS_INT4, matmul, inputs);
    } else {
        for (int64_t row = 0; row < matmul->rows; row++) {
            memcpy(inputs + row * row_floats, address_in(PLAIN, matmul->a.matrix, row, 0),
                   matmul->depth * sizeof(float));
            inputs[row * row_floats + matmul->depth] = 0;
        }
    }
    return inputs;
}

void multiply_few_rows(Call *call, const Matmul *matmul) {
    const Matrix b = matmul->b.matrix;
    const int64_t rows = matmul->rows;
    const int64_t row_floats = b.stride / b.format * input_floats(b.format);
    Job job = {matmul,
               lay_out_inputs(call, matmul, row_floats),
               row_floats,
               .n_panels = divide_up(matmul->columns, PANEL_ROWS),
               .n_passes = rows / MOST_INPUTS + __builtin_popcountll(rows % MOST_INPUTS),
               .vnni = has_vnni()};
    if (rows > 1) {
        run_tasks(call, multiply_panels, &job, divide_up(job.n_panels, panels_in_pass(b.format)),
                  0);
        return;
    }
    job.n_tasks =
        smaller(job.n_panels, round_up(divide_up(job.n_panels, ROW_STREAMS), thread_count(call)));
    look_beyond(b.data, job.n_tasks * b.stride);
    run_tasks(call, multiply_one_row, &job, job.n_tasks, 0);
}
