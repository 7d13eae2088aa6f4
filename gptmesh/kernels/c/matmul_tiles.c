#include "matmul_tiles.h"

#include "tile.h"

enum { ROWS_AHEAD = 8, STEPS_UNROLLED = 4 };

INLINE float *place_in_panels(float *panels, int64_t depth, int64_t step, int64_t column) {
    return panels + (column / PANEL * depth + step) * PANEL + column % PANEL;
}

INLINE void pack_rows(Format format, Matrix b, Range steps, Range columns, float *panels) {
    for (int64_t step = 0; step < length(steps); step++) {
        const char *row = b.data + (steps.start + step) * b.row_bytes;
        FOR_VECTORS(i, n, length(columns), {
            prefetch_far(row + ROWS_AHEAD * b.row_bytes + bytes_before(format, columns.start + i));
            store(place_in_panels(panels, length(steps), step, i),
                  read_row(row, format, columns.start + i, n));
        });
    }
}

INLINE void pack_square(Format format, Matrix b, int64_t row, int64_t n_rows, int64_t step,
                        int64_t n_steps, float *to) {
    Vector square[LANES];
    UNROLLED for (int64_t lane = 0; lane < LANES; lane++) {
        // Lanes past the last row repeat it. Their results are never stored.
        const char *from = b.data + (row + smaller(lane, n_rows - 1)) * b.row_bytes;
        prefetch_far(from + LANES * b.row_bytes + bytes_before(format, step));
        square[lane] = read_row(from, format, step, n_steps);
    }
    transpose(square);
    UNROLLED for (int64_t lane = 0; lane < LANES; lane++) {
        if (lane < n_steps) {
            store(to + lane * PANEL, square[lane]);
        }
    }
}

INLINE void pack_transposed(Format format, Matrix b, Range steps, Range columns, float *panels) {
    for (int64_t column = 0; column < length(columns); column += LANES) {
        FOR_VECTORS(i, n, length(steps), {
            pack_square(format, b, columns.start + column, lanes_at(column, length(columns)),
                        steps.start + i, n, place_in_panels(panels, length(steps), i, column));
        });
    }
}

void pack_b(const Matmul *matmul, Range steps, Range columns, float *panels) {
    if (matmul->transpose_b) {
        WITH_FORMAT(matmul->b.format, pack_transposed, matmul->b, steps, columns, panels);
    } else {
        WITH_FORMAT(matmul->b.format, pack_rows, matmul->b, steps, columns, panels);
    }
}

void pack_a(const Matmul *matmul, Range steps, Range rows, float *strips) {
    // Copying a whole register is one instruction. What is too much is overwritten next.
    enum { COPIED = 8 };
    _Static_assert(COPIED - TILE_ROWS >= 0, "a strip's rows fit in one copy");
    const int64_t stride = matmul->rows;
    const int64_t strip = strip_floats(length(steps));
    const int64_t n_strips = divide_up(length(rows), TILE_ROWS);
    const int64_t n_quick =
        smaller(n_strips, (stride - rows.start - COPIED + TILE_ROWS) / TILE_ROWS);
    const float *from = matmul->a + steps.start * stride + rows.start;
    for (int64_t step = 0; step < length(steps); step++, from += stride, strips += TILE_ROWS) {
        for (int64_t at = 0; at <= length(rows); at += CACHE_LINE / AS_FLOAT32) {
            prefetch_near(from + ROWS_AHEAD * stride + smaller(at, length(rows) - 1));
        }
        _Pragma("GCC unroll 8") for (int64_t index = 0; index < n_quick; index++) {
            memcpy(strips + index * strip, from + index * TILE_ROWS, COPIED * sizeof(float));
        }
        for (int64_t index = n_quick; index < n_strips; index++) {
            UNROLLED for (int64_t row = 0; row < TILE_ROWS; row++) {
                if (index * TILE_ROWS + row < length(rows)) {
                    strips[index * strip + row] = from[index * TILE_ROWS + row];
                }
            }
        }
    }
}

// The last vector of a row has `last` lanes.
INLINE void write_tile(Tile *tile, const TileJob *job, int64_t first_row, int rows, int vectors,
                       int64_t last) {
    const int64_t stride = job->c_stride;
    const float *bias = job->bias;
    if (bias) {
        FOR_TILE (row, rows, vector, vectors) {
            int64_t lanes = vector + 1 < vectors ? LANES : last;
            tile->sums[row][vector] += load_some(bias + vector * LANES, lanes);
        }
    }
    if (job->addend) {
        const float *addend = job->addend + first_row * stride;
        FOR_TILE (row, rows, vector, vectors) {
            int64_t lanes = vector + 1 < vectors ? LANES : last;
            tile->sums[row][vector] += load_some(addend + row * stride + vector * LANES, lanes);
        }
    }
    float *c = job->c + first_row * stride;
    FOR_TILE (row, rows, vector, vectors) {
        int64_t lanes = vector + 1 < vectors ? LANES : last;
        store_some(c + row * stride + vector * LANES, tile->sums[row][vector], lanes);
    }
}

INLINE void multiply_whole_rows(const TileJob *job, int vectors, int64_t a_stride, int64_t a_step) {
    const float *a = job->a;
    const float *b = job->panel;
    const float *end = b + job->depth * PANEL;
    Tile tile;
    clear_tile(&tile, TILE_ROWS, vectors);
    const int64_t n_groups = job->depth / STEPS_UNROLLED;
    // Memory answers only a few requests at a time, so the result's rows are fetched one by one.
    _Pragma("GCC unroll 1") for (int64_t row = 0, group = 0; row < TILE_ROWS; row++) {
        UNROLLED for (int64_t at = 0; at < (int64_t)vectors * LANES;
                      at += CACHE_LINE / AS_FLOAT32) {
            prefetch_far(job->c + row * job->c_stride + at);
            if (job->addend) {
                prefetch_far(job->addend + row * job->c_stride + at);
            }
        }
        const int64_t end_group = smaller(n_groups, group + divide_up(n_groups, TILE_ROWS));
        for (; group < end_group; group++) {
            UNROLLED for (int step = 0; step < STEPS_UNROLLED; step++, a += a_step, b += PANEL) {
                add_outer_product(&tile, TILE_ROWS, vectors, a, a_stride, b);
            }
        }
    }
    _Pragma("GCC unroll 1") for (; b < end; a += a_step, b += PANEL) {
        add_outer_product(&tile, TILE_ROWS, vectors, a, a_stride, b);
    }
    write_tile(&tile, job, 0, TILE_ROWS, vectors, LANES);
}

// For a matrix's edges, which are not worth much code.
INLINE void multiply_edge(const TileJob *job, int64_t first_row, int rows, int vectors) {
    const float *a = job->a + first_row * job->a_stride;
    Tile tile;
    clear_tile(&tile, rows, vectors);
    for (int64_t step = 0; step < job->depth; step++, a += job->a_step) {
        add_outer_product(&tile, rows, vectors, a, job->a_stride, job->panel + step * PANEL);
    }
    write_tile(&tile, job, first_row, rows, vectors, job->columns - (int64_t)(vectors - 1) * LANES);
}

__attribute__((noinline)) static void multiply_partial_tile(const TileJob *job) {
    UNROLLED for (int vectors = 1; vectors <= TILE_VECTORS; vectors++) {
        if (vectors != divide_up(job->columns, LANES)) {
            continue;
        }
        if (vectors < TILE_VECTORS && job->rows == TILE_ROWS && job->columns % LANES == 0) {
            multiply_whole_rows(job, vectors, job->a_stride, job->a_step);
            return;
        }
        int64_t row = 0;
        for (; row + 2 <= job->rows; row += 2) {
            multiply_edge(job, row, 2, vectors);
        }
        if (row < job->rows) {
            multiply_edge(job, row, 1, vectors);
        }
    }
}

void multiply_tile(const TileJob *job) {
    if (job->rows < TILE_ROWS || job->columns < PANEL) {
        multiply_partial_tile(job);
    } else if (job->a_step == 1) {
        multiply_whole_rows(job, TILE_VECTORS, job->a_stride, 1);
    } else {
        multiply_whole_rows(job, TILE_VECTORS, 1, TILE_ROWS);
    }
}
