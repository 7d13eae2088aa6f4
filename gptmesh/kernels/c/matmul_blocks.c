// Large matmuls.
//
// A block of `b` is packed into panels that stay in the second-level cache. Strips of `a` pass
// over it, straight from where they lie unless they are transposed.
//
// The result is cut into parts, and each thread starts on its own. One that has finished helps
// with another's, a band of rows at a time, since cores are rarely all as fast.
#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

#include "matmul_tiles.h"

enum {
    MOST_DEPTH = 384,
    // Shallower blocks are wider, so a transposed `a` is packed less often.
    MOST_TRANSPOSED_DEPTH = 256,
    BAND = 8 * TILE_ROWS,
    BANDS_WORTH_PACKING = 2,
    MULTIPLICATIONS_WORTH_A_THREAD = 1 << 18,
    COUNTERS_PER_LINE = CACHE_LINE / sizeof(int64_t),
};

// Part `index` of `count` nearly equal ones, each a multiple of `unit` but for the last.
static Range part_of(int64_t size, int64_t unit, int64_t index, int64_t count) {
    int64_t units = divide_up(size, unit);
    return (Range){units * index / count * unit, smaller(size, units * (index + 1) / count * unit)};
}

typedef struct {
    Range rows, columns, steps;
} Block;

static void multiply_band(const Matmul *matmul, Block band, const float *panels, float *strips) {
    const bool packed = matmul->transpose_a;
    const bool is_first = band.steps.start == 0;
    const int64_t stride = matmul->columns;
    const bool adds = !is_first || matmul->addend;
    const float *addend = is_first ? matmul->addend : matmul->c;
    TileJob tile = {.a_stride = packed ? 1 : matmul->depth,
                    .a_step = packed ? TILE_ROWS : 1,
                    .depth = length(band.steps),
                    .c_stride = stride};
    if (packed) {
        pack_a(matmul, band.steps, band.rows, strips);
    }
    for (int64_t row = band.rows.start; row < band.rows.end; row += TILE_ROWS) {
        tile.rows = smaller(TILE_ROWS, band.rows.end - row);
        tile.a = packed ? strips : matmul->a + row * matmul->depth + band.steps.start;
        for (int64_t panel = 0; panel * PANEL < length(band.columns); panel++) {
            const int64_t column = band.columns.start + panel * PANEL;
            tile.panel = panels + panel * tile.depth * PANEL;
            tile.columns = smaller(PANEL, band.columns.end - column);
            tile.bias = is_first && matmul->bias ? matmul->bias + column : NULL;
            tile.addend = adds ? addend + row * stride + column : NULL;
            tile.c = matmul->c + row * stride + column;
            multiply_tile(&tile);
        }
        strips += packed ? strip_floats(tile.depth) : 0;
    }
}

typedef struct {
    const Matmul *matmul;
    int64_t threads, row_parts, column_parts, depth_parts;
    int64_t panel_floats;
    // For each part: how many of its turns are taken, then how far down the depth each band is.
    _Atomic int64_t *counters;
    int64_t counters_per_part;
} Job;

// A part's turns go through all its bands at one range of the depth, and then at the next.
static Block block_of_turn(const Job *job, Block part, int64_t n_bands, int64_t turn) {
    int64_t top = part.rows.start + turn % n_bands * BAND;
    return (Block){{top, smaller(top + BAND, part.rows.end)},
                   part.columns,
                   part_of(job->matmul->depth, LANES, turn / n_bands, job->depth_parts)};
}

static void multiply_part(const Job *job, int64_t index, float *scratch) {
    const Matmul *matmul = job->matmul;
    const Block part = {
        .rows = part_of(matmul->rows, TILE_ROWS, index / job->column_parts, job->row_parts),
        .columns = part_of(matmul->columns, PANEL, index % job->column_parts, job->column_parts)};
    const int64_t n_bands = divide_up(length(part.rows), BAND);
    const int64_t n_turns = n_bands * job->depth_parts;
    _Atomic int64_t *taken = job->counters + index * job->counters_per_part;
    _Atomic int64_t *progress = taken + 1;
    if (*taken > 0 && (n_bands == 1 || n_turns - *taken < BANDS_WORTH_PACKING)) {
        return; // Whoever began it will finish it.
    }
    int64_t packed_depth = -1;
    for (int64_t turn = (*taken)++; turn < n_turns; turn = (*taken)++) {
        const Block band = block_of_turn(job, part, n_bands, turn);
        const int64_t depth = turn / n_bands;
        if (depth != packed_depth) {
            pack_b(matmul, band.steps, band.columns, scratch);
            packed_depth = depth;
        }
        while (progress[turn % n_bands] < depth) {
            sched_yield();
        }
        multiply_band(matmul, band, scratch, scratch + job->panel_floats);
        atomic_store_explicit(&progress[turn % n_bands], depth + 1, memory_order_release);
    }
}

// Takes its own parts in order, and then the others' from their far end.
static void multiply_parts(const void *untyped, int64_t thread, float *scratch) {
    const Job *job = untyped;
    const int64_t n_parts = job->row_parts * job->column_parts;
    const Range own = part_of(n_parts, 1, thread, job->threads);
    for (int64_t index = own.start; index < own.end; index++) {
        multiply_part(job, index, scratch);
    }
    for (int64_t back = 1; back <= n_parts - length(own); back++) {
        multiply_part(job, (own.start - back + n_parts) % n_parts, scratch);
    }
}

// The size of a packed block, which leaves the cache room for what streams past.
static int64_t block_bytes(void) {
    static _Atomic int64_t cache;
    if (!cache) {
        int64_t reported = 0;
#if defined(_SC_LEVEL2_CACHE_SIZE)
        reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
        cache = reported > 0 ? smaller(larger(reported, 256 << 10), 2 << 20) : 512 << 10;
    }
    return cache / 2;
}

// Each part of the rows packs `b` again, and each part of the columns reads `a` again. This finds
// the cut at which the busiest thread has the least to do.
static void choose_parts(Job *job, int64_t most_panels) {
    // Reading an element from memory takes about as long as this many multiplications.
    const double packing_cost = 24;
    const double reading_cost = job->matmul->transpose_a ? 12 : 4;
    const int64_t strips = divide_up(job->matmul->rows, TILE_ROWS);
    const int64_t panels = divide_up(job->matmul->columns, PANEL);
    const int64_t fewest = divide_up(panels, most_panels);
    double least = __builtin_inf();
    for (int64_t row_parts = 1; row_parts <= smaller(job->threads, strips); row_parts++) {
        if (job->threads % row_parts != 0 && row_parts != strips) {
            continue;
        }
        int64_t across = job->threads / row_parts;
        int64_t column_parts = smaller(round_up(fewest, across), panels);
        double rows = (double)(divide_up(strips, row_parts) * TILE_ROWS);
        double columns = (double)job->matmul->columns / (double)smaller(across, panels);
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
    const double work = (double)matmul->rows * (double)matmul->columns * (double)matmul->depth;
    Job job = {
        .matmul = matmul,
        .threads =
            smaller(thread_count(call), 1 + (int64_t)(work / MULTIPLICATIONS_WORTH_A_THREAD)),
        .row_parts = 1,
        .column_parts = 1,
        .depth_parts =
            divide_up(matmul->depth, matmul->transpose_a ? MOST_TRANSPOSED_DEPTH : MOST_DEPTH),
    };
    const int64_t depth = round_up(divide_up(matmul->depth, job.depth_parts), LANES);
    choose_parts(&job, larger(1, block_bytes() / (depth * PANEL * AS_FLOAT32)));
    job.panel_floats =
        divide_up(divide_up(matmul->columns, PANEL), job.column_parts) * PANEL * depth;
    const int64_t most_rows = divide_up(matmul->rows, job.row_parts) + TILE_ROWS;
    job.counters_per_part = round_up(1 + divide_up(most_rows, BAND), COUNTERS_PER_LINE);
    const int64_t n_counters = job.row_parts * job.column_parts * job.counters_per_part;
    job.counters = memset(temporary(call, 2 * n_counters), 0, n_counters * sizeof(int64_t));
    run_tasks(call, multiply_parts, &job, job.threads,
              job.panel_floats + BAND / TILE_ROWS * strip_floats(depth));
}
