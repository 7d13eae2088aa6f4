// Large matrix products.
//
// A block of `b` is packed into panels that stay in the second-level cache. Strips of `a` pass
// over it, straight from where they lie unless they are transposed. While one tile is computed,
// the memory that the next ones need is fetched, a line at a time.
#include <unistd.h>

#include "matmul.h"
#include "tile.h"

#ifndef TR
#define TR 6
#define TV (REGISTERS / 8)
#endif
#ifndef KC
#define KC 384
#endif
#ifndef SHARE
#define SHARE 0.6
#endif
#ifndef AHEAD
#define AHEAD 8
#endif
#ifndef BS
#define BS 8
#endif
enum {
    TILE_ROWS = TR,
    TILE_VECTORS = TV,
    PANEL = TILE_VECTORS * LANES,
    MOST_DEPTH = KC,
    BAND = BS * TILE_ROWS, // Rows of a transposed `a` that are packed together.
    STEPS_PER_FETCH = 4,
    MOST_FETCHES = MOST_DEPTH / STEPS_PER_FETCH,
    PANEL_ROWS_AHEAD = AHEAD,
    FLOPS_WORTH_A_THREAD = 1 << 18,
};

typedef struct {
    int64_t start, end;
} Range;

INLINE int64_t length(Range range) { return range.end - range.start; }

// Part `index` of `count` nearly equal ones, each a multiple of `unit` but for the last.
static Range part_of(int64_t size, int64_t unit, int64_t index, int64_t count) {
    int64_t units = divide_up(size, unit);
    return (Range){units * index / count * unit, smaller(size, units * (index + 1) / count * unit)};
}

// The cache lines of a rectangle in memory that are still to be fetched.
typedef struct {
    const char *row;
    int64_t rows, width, stride, done; // All but `rows` are in bytes.
} Lines;

typedef struct {
    const char *lines[MOST_FETCHES];
    int64_t count, room;
} Fetches;

INLINE Lines lines_of(const void *start, int64_t rows, int64_t width, int64_t stride) {
    int64_t misalignment = (int64_t)((uintptr_t)start % CACHE_LINE);
    return (Lines){(const char *)start - misalignment, rows, width + misalignment, stride, 0};
}

INLINE int64_t count_lines(Lines lines) { return lines.rows * divide_up(lines.width, CACHE_LINE); }

INLINE void plan_fetches(Fetches *fetches, Lines *lines, int64_t most) {
    int64_t count = fetches->count;
    int64_t end = smaller(fetches->room, count + most);
    Lines left = *lines;
    while (count < end && left.rows > 0) {
        fetches->lines[count++] = left.row + left.done;
        left.done += CACHE_LINE;
        if (left.done >= left.width) {
            left.done = 0;
            left.row += left.stride;
            left.rows--;
        }
    }
    fetches->count = count;
    *lines = left;
}

typedef struct {
    const float *a;
    int64_t a_stride; // Between rows. Packed strips have 1, and their steps are a tile apart.
    const float *panel;
    int64_t depth, columns;
    const float *bias, *addend;
    float *c;
    int64_t c_stride;
    Fetches fetches;
} TileJob;

INLINE void multiply_tile(const TileJob *job, int rows, int vectors, bool packed) {
    const int64_t a_stride = packed ? 1 : job->a_stride;
    const int64_t a_step = packed ? TILE_ROWS : 1;
    const float *a = job->a;
    const float *b = job->panel;
    const float *end = b + job->depth * PANEL;
    Tile tile;
    clear_tile(&tile, rows, vectors);
    for (int64_t fetch = 0; fetch < job->fetches.room; fetch++) {
        if (fetch < job->fetches.count) {
            prefetch_far(job->fetches.lines[fetch]);
        }
        UNROLLED for (int step = 0; step < STEPS_PER_FETCH; step++) {
            UNROLLED for (int at = 0; AHEAD && at < vectors * LANES; at += CACHE_LINE / sizeof(float)) {
                prefetch_near(b + (int64_t)PANEL_ROWS_AHEAD * PANEL + at);
            }
            add_outer_product(&tile, rows, vectors, a, a_stride, b);
            a += a_step;
            b += PANEL;
        }
    }
    for (; b < end; a += a_step, b += PANEL) {
        add_outer_product(&tile, rows, vectors, a, a_stride, b);
    }
    const int64_t stride = job->c_stride;
    const int64_t last = job->columns - (int64_t)(vectors - 1) * LANES;
    const float *bias = job->bias;
    const float *addend = job->addend;
    float *c = job->c;
#define LANES_OF(vector) ((vector) + 1 < vectors ? LANES : last)
    if (bias) {
        FOR_TILE(row, rows, vector, vectors) {
            tile.sums[row][vector] += load_some(bias + vector * LANES, LANES_OF(vector));
        }
    }
    if (addend) {
        FOR_TILE(row, rows, vector, vectors) {
            tile.sums[row][vector] +=
                load_some(addend + row * stride + vector * LANES, LANES_OF(vector));
        }
    }
    FOR_TILE(row, rows, vector, vectors) {
        store_some(c + row * stride + vector * LANES, tile.sums[row][vector], LANES_OF(vector));
    }
#undef LANES_OF
}

// A tile of any size, from a few sizes that are compiled.
INLINE void multiply_rows(TileJob *job, int64_t rows, int vectors, bool packed) {
    if (rows == TILE_ROWS) {
        multiply_tile(job, TILE_ROWS, vectors, packed);
        return;
    }
    TileJob rest = *job;
    UNROLLED for (int part = 4; part > 0; part /= 2) {
        for (; rows >= part; rows -= part) {
            multiply_tile(&rest, part, vectors, packed);
            rest.a += part * rest.a_stride;
            rest.c += part * rest.c_stride;
            rest.addend = rest.addend ? rest.addend + part * rest.c_stride : NULL;
        }
    }
}

__attribute__((noinline)) static void multiply_any_tile(TileJob *job, int64_t rows, bool packed) {
    UNROLLED for (int vectors = 1; vectors <= TILE_VECTORS; vectors++) {
        if (vectors == divide_up(job->columns, LANES)) {
            packed ? multiply_rows(job, rows, vectors, true)
                   : multiply_rows(job, rows, vectors, false);
        }
    }
}

INLINE float *place_in_panels(float *panels, int64_t depth, int64_t step, int64_t column) {
    return panels + (column / PANEL * depth + step) * PANEL + column % PANEL;
}

INLINE void pack_rows(Format format, Matrix b, Range steps, Range columns, float *panels) {
    for (int64_t step = 0; step < length(steps); step++) {
        const char *row = b.data + (steps.start + step) * b.row_bytes;
        FOR_VECTORS(i, n, length(columns), {
            prefetch_far(row + 4 * b.row_bytes + bytes_before(format, columns.start + i));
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

__attribute__((noinline)) static void pack_b(const Matmul *matmul, Range steps, Range columns,
                                             float *panels) {
    if (matmul->transpose_b) {
        WITH_FORMAT(matmul->b.format, pack_transposed, matmul->b, steps, columns, panels);
    } else {
        WITH_FORMAT(matmul->b.format, pack_rows, matmul->b, steps, columns, panels);
    }
}

// Gives strips [rows / TILE_ROWS, steps, TILE_ROWS].
__attribute__((noinline)) static void pack_a(const Matmul *matmul, Range steps, Range rows,
                                             float *strips) {
    const int64_t depth = length(steps);
    const int64_t whole = length(rows) / TILE_ROWS * TILE_ROWS;
    for (int64_t step = 0; step < depth; step++) {
        const float *from = matmul->a + (steps.start + step) * matmul->rows + rows.start;
        float *to = strips + step * TILE_ROWS;
        for (int64_t row = 0; row < whole; row += TILE_ROWS) {
            memcpy(to + row * depth, from + row, TILE_ROWS * sizeof(float));
        }
        for (int64_t row = whole; row < length(rows); row++) {
            to[whole * depth + row - whole] = from[row];
        }
    }
}

static Lines lines_of_a(const Matmul *matmul, Range steps, Range rows) {
    const int64_t size = sizeof(float);
    if (length(rows) <= 0) {
        return (Lines){0};
    }
    if (matmul->transpose_a) {
        return lines_of(matmul->a + steps.start * matmul->rows + rows.start, length(steps),
                        length(rows) * size, matmul->rows * size);
    }
    return lines_of(matmul->a + rows.start * matmul->depth + steps.start, length(rows),
                    length(steps) * size, matmul->depth * size);
}

static Lines lines_of_b(const Matmul *matmul, Range steps, Range columns) {
    const Matrix b = matmul->b;
    Range rows = matmul->transpose_b ? columns : steps;
    Range along = matmul->transpose_b ? steps : columns;
    int64_t start = bytes_before(b.format, along.start);
    return lines_of(b.data + rows.start * b.row_bytes + start, length(rows),
                    bytes_before(b.format, along.end - 1) + b.format - start, b.row_bytes);
}

typedef struct {
    Range rows, columns, steps;
} Block;

// Multiplies one packed block of `b` by all its rows of `a`.
static void multiply_block(const Matmul *matmul, Block block, Block next, const float *panels,
                           float *strips) {
    const bool packed = matmul->transpose_a;
    const bool is_first = block.steps.start == 0;
    const int64_t depth = length(block.steps);
    const int64_t band = packed ? BAND : TILE_ROWS;
    const int64_t n_panels = divide_up(length(block.columns), PANEL);
    const int64_t c_stride = matmul->columns;
    const float *addend = is_first ? matmul->addend : matmul->c;
    Lines next_b = length(next.steps) > 0 ? lines_of_b(matmul, next.steps, next.columns) : (Lines){0};
#ifdef NOB
    next_b.rows = 0;
#endif
    int64_t tiles_left = divide_up(length(block.rows), TILE_ROWS) * n_panels;
    TileJob job = {.a_stride = packed ? 1 : matmul->depth,
                   .depth = depth,
                   .c_stride = c_stride,
                   .fetches.room = depth / STEPS_PER_FETCH};
    const int64_t b_share = larger(1, job.fetches.room / 2);
    const int64_t tiles_for_b = divide_up(count_lines(next_b), b_share);
    for (int64_t top = block.rows.start; top < block.rows.end; top += band) {
        Range rows = {top, smaller(top + band, block.rows.end)};
        Lines next_a = rows.end < block.rows.end || length(next.steps) <= 0
                           ? lines_of_a(matmul, block.steps,
                                        (Range){rows.end, smaller(rows.end + band, block.rows.end)})
                           : lines_of_a(matmul, next.steps,
                                        (Range){next.rows.start, smaller(next.rows.start + band, next.rows.end)});
        const int64_t a_share = divide_up(count_lines(next_a), n_panels * (band / TILE_ROWS));
        if (packed) {
            pack_a(matmul, block.steps, rows, strips);
        }
        for (int64_t row = top; row < rows.end; row += TILE_ROWS) {
            const int64_t n_rows = smaller(TILE_ROWS, rows.end - row);
            job.a = packed ? strips + (row - top) * depth
                           : matmul->a + row * matmul->depth + block.steps.start;
            job.panel = panels;
            for (int64_t column = block.columns.start; column < block.columns.end;
                 column += PANEL, job.panel += depth * PANEL) {
                job.columns = smaller(PANEL, block.columns.end - column);
                job.bias = is_first && matmul->bias ? matmul->bias + column : NULL;
                job.addend = addend ? addend + row * c_stride + column : NULL;
                job.c = matmul->c + row * c_stride + column;
                job.fetches.count = 0;
                Lines own = lines_of(job.c, n_rows, job.columns * 4, c_stride * 4);
                plan_fetches(&job.fetches, &own, MOST_FETCHES);
                if (job.addend && job.addend != job.c) {
                    own = lines_of(job.addend, n_rows, job.columns * 4, c_stride * 4);
                    plan_fetches(&job.fetches, &own, MOST_FETCHES);
                }
                plan_fetches(&job.fetches, &next_a, a_share);
                if (tiles_left-- <= tiles_for_b) {
                    plan_fetches(&job.fetches, &next_b, b_share);
                }
                multiply_any_tile(&job, n_rows, packed);
            }
        }
    }
}

typedef struct {
    const Matmul *matmul;
    int64_t row_parts, column_parts, depth_parts;
    int64_t panel_floats;
} Job;

static Range steps_of(const Job *job, int64_t part) {
    return part < job->depth_parts ? part_of(job->matmul->depth, LANES, part, job->depth_parts)
                                   : (Range){0};
}

static void multiply_part(const void *untyped, int64_t index, float *scratch) {
    const Job *job = untyped;
    const Matmul *matmul = job->matmul;
    Block block = {
        part_of(matmul->rows, TILE_ROWS, index / job->column_parts, job->row_parts),
        part_of(matmul->columns, PANEL, index % job->column_parts, job->column_parts),
        steps_of(job, 0),
    };
    for (int64_t part = 0; part < job->depth_parts; part++) {
        Block next = {block.rows, block.columns, steps_of(job, part + 1)};
        pack_b(matmul, block.steps, block.columns, scratch);
        multiply_block(matmul, block, next, scratch, scratch + job->panel_floats);
        block = next;
    }
}

static int64_t block_bytes(void) {
    static _Atomic int64_t cache;
    if (!cache) {
        int64_t reported = 0;
#if defined(_SC_LEVEL2_CACHE_SIZE)
        reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
        cache = reported > 0 ? smaller(larger(reported, 256 << 10), 2 << 20) : 512 << 10;
    }
    return (int64_t)(cache * SHARE);
}

// Each part of the rows packs `b` again, and each part of the columns reads `a` again. This finds
// the cut at which the busiest thread has the least to do.
static void choose_parts(Job *job, int64_t threads, int64_t most_panels) {
    // Reading an element from memory takes about as long as this many multiplications.
    const double packing_cost = 24;
    const double reading_cost = job->matmul->transpose_a ? 12 : 4;
    const int64_t strips = divide_up(job->matmul->rows, TILE_ROWS);
    const int64_t panels = divide_up(job->matmul->columns, PANEL);
    const int64_t fewest = divide_up(panels, most_panels);
    double least = __builtin_inf();
    for (int64_t row_parts = 1; row_parts <= smaller(threads, strips); row_parts++) {
        if (threads % row_parts != 0 && row_parts != strips) {
            continue;
        }
        int64_t across = threads / row_parts;
        int64_t column_parts = smaller(round_up(fewest, across), panels);
        double rows = (double)(divide_up(strips, row_parts) * TILE_ROWS);
        double columns = (double)(divide_up(panels, across) * PANEL);
        double cost = rows * columns + packing_cost * columns +
                      reading_cost * rows * (double)divide_up(column_parts, across);
        if (cost < least) {
            least = cost;
            job->row_parts = row_parts;
            job->column_parts = column_parts;
        }
    }
}

void multiply_blocks(Call *call, const Matmul *matmul) {
    Job job = {.matmul = matmul,
               .row_parts = 1,
               .column_parts = 1,
               .depth_parts = divide_up(matmul->depth, MOST_DEPTH)};
    const int64_t depth = round_up(divide_up(matmul->depth, job.depth_parts), LANES);
    const double flops = (double)matmul->rows * (double)matmul->columns * (double)matmul->depth;
    const int64_t threads = smaller(thread_count(call), 1 + (int64_t)(flops / FLOPS_WORTH_A_THREAD));
    choose_parts(&job, threads, larger(1, block_bytes() / (depth * PANEL * 4)));
    job.panel_floats =
        divide_up(divide_up(matmul->columns, PANEL), job.column_parts) * PANEL * depth;
    run_tasks(call, multiply_part, &job, job.row_parts * job.column_parts,
              job.panel_floats + BAND * depth);
}
