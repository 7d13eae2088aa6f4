// Large matmuls.
//
// A block of `b` is packed into panels that stay in the second-level cache. Strips of `a` pass
// over it, straight from where they lie if they can. Otherwise all threads first pack a slab of
// `a`, small enough for the third-level cache.
//
// The result is cut into parts, and each thread starts on its own. One that has finished helps
// with another's, a band of rows at a time, since cores are rarely all as fast.
#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

#include "matmul_tiles.h"

enum {
    SLAB_ROWS = 3072,
    SLAB_FLOATS = 1 << 19,
    COLUMN_UNIT = (int)PANEL > (int)PANEL_ROWS ? PANEL : PANEL_ROWS,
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

// One slab: some rows, and some of the blocks into which the depth is cut.
typedef struct {
    const Matmul *matmul;
    Range rows, blocks;
    int64_t n_slabs, n_blocks, slab_blocks;
    int64_t block_floats, scratch_floats; // Of a block's strips, and of its panels.
    int64_t threads, row_parts, column_parts;
    float *strips; // [blocks, strips], or null if `a` is read where it lies.
    // For each part: how many of its turns are taken, then how far down the depth each band is.
    _Atomic int64_t *counters;
    int64_t counters_per_part;
} Job;

static Range steps_of(const Job *job, int64_t block) {
    return part_of(job->matmul->depth, 2L * LANES, job->blocks.start + block, job->n_blocks);
}

static float *strip_at(const Job *job, int64_t block, int64_t row) {
    const int64_t slots = slots_of(job->matmul, length(steps_of(job, block)));
    return job->strips +
           block * job->block_floats +
           (row - job->rows.start) / TILE_ROWS * strip_floats(slots);
}

static int64_t rows_packed_together(const Job *job) {
    const int64_t pieces = round_up(divide_up(length(job->rows), PACKED_TOGETHER), job->threads);
    return round_up(divide_up(length(job->rows), pieces), TILE_ROWS);
}

static void pack_strips(const void *untyped, int64_t index, float *scratch) {
    (void)scratch;
    const Job *job = untyped;
    const int64_t block = index % length(job->blocks);
    const int64_t size = rows_packed_together(job);
    const int64_t top = job->rows.start + index / length(job->blocks) * size;
    pack_a(job->matmul, steps_of(job, block), (Range){top, smaller(top + size, job->rows.end)},
           strip_at(job, block, top));
}

static void multiply_band(const Job *job, Range rows, Range columns, int64_t block,
                          const float *panels) {
    const Matmul *matmul = job->matmul;
    const Range steps = steps_of(job, block);
    const int64_t slots = slots_of(matmul, length(steps));
    const bool is_first = steps.start == 0;
    const float *addend = is_first ? matmul->addend : matmul->c;
    Strip strip = {.a_stride = matmul->a.steps_are_lines ? 1
                               : job->strips             ? slots
                                                         : matmul->depth,
                   .a_step = matmul->a.steps_are_lines ? TILE_ROWS : 1,
                   .panels = panels,
                   .columns = length(columns),
                   .slots = slots,
                   .bias = is_first && matmul->bias ? matmul->bias + columns.start : NULL,
                   .c_stride = matmul->columns};
    strip.next_a =
        job->strips ? strip_at(job, block, rows.start)
                    : (const float *)address_in(PLAIN, matmul->a.matrix, rows.start, steps.start);
    for (int64_t row = rows.start; row < rows.end; row += TILE_ROWS) {
        strip.rows = smaller(TILE_ROWS, rows.end - row);
        strip.a = strip.next_a;
        strip.next_a += job->strips ? strip_floats(slots) : TILE_ROWS * matmul->depth;
        strip.a_scales = matmul->in_integers ? strip.a + strip_scales(slots) : NULL;
        strip.addend = addend ? addend + row * matmul->columns + columns.start : NULL;
        strip.c = matmul->c + row * matmul->columns + columns.start;
        multiply_strip(&strip);
    }
}

// A part's turns go through all its bands at one block of the depth, and then at the next.
static void multiply_part(const Job *job, int64_t index, float *scratch) {
    const Matmul *matmul = job->matmul;
    const Range rows =
        part_of(length(job->rows), TILE_ROWS, index / job->column_parts, job->row_parts);
    const Range columns =
        part_of(matmul->columns, COLUMN_UNIT, index % job->column_parts, job->column_parts);
    const int64_t n_bands = divide_up(length(rows), BAND);
    const int64_t n_turns = n_bands * length(job->blocks);
    _Atomic int64_t *taken = job->counters + index * job->counters_per_part;
    _Atomic int64_t *progress = taken + 1;
    if (*taken > 0 && (n_bands == 1 || n_turns - *taken < BANDS_WORTH_PACKING)) {
        return; // Whoever began it will finish it.
    }
    int64_t packed = -1;
    for (int64_t turn = (*taken)++; turn < n_turns; turn = (*taken)++) {
        const int64_t block = turn / n_bands;
        const int64_t band = turn % n_bands;
        if (block != packed) {
            pack_b(matmul, steps_of(job, block), columns, scratch);
            packed = block;
        }
        while (progress[band] < block) {
            sched_yield();
        }
        const int64_t top = job->rows.start + rows.start + band * BAND;
        const Range own = {top, smaller(top + BAND, job->rows.start + rows.end)};
        multiply_band(job, own, columns, block, scratch);
        atomic_store_explicit(&progress[band], block + 1, memory_order_release);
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
static void choose_parts(Job *job, int64_t strips, int64_t most_panels) {
    // Reading an element from memory takes about as long as this many multiplications.
    const double packing_cost = 24;
    const double reading_cost = 4;
    const int64_t panels = divide_up(job->matmul->columns, COLUMN_UNIT);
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

static Job plan(Call *call, const Matmul *matmul) {
    const double work = (double)matmul->rows * (double)matmul->columns * (double)matmul->depth;
    const bool packs_a = matmul->in_integers || matmul->a.steps_are_lines;
    Job job = {
        .matmul = matmul,
        .n_slabs = packs_a ? divide_up(matmul->rows, SLAB_ROWS) : 1,
        .n_blocks = divide_up(matmul->depth, MOST_STEPS),
        .threads = smaller(call ? thread_count(call) : 1, 1 + (int64_t)(work / MULTIPLICATIONS_WORTH_A_THREAD)),
    };
    const int64_t most_strips = divide_up(divide_up(matmul->rows, TILE_ROWS), job.n_slabs);
    const int64_t slots = slots_of(matmul, round_up(divide_up(matmul->depth, job.n_blocks), 2L * LANES));
    const int64_t unit_floats = COLUMN_UNIT / PANEL * panel_floats(slots);
    choose_parts(&job, most_strips, larger(1, block_bytes() / (unit_floats * (int64_t)sizeof(float))));
    job.scratch_floats = divide_up(divide_up(matmul->columns, COLUMN_UNIT), job.column_parts) * unit_floats;
    job.block_floats = packs_a ? round_up(most_strips * strip_floats(slots), LINE_FLOATS) : 0;
    job.slab_blocks = packs_a ? smaller(job.n_blocks, larger(1, SLAB_FLOATS / job.block_floats)) : job.n_blocks;
    const int64_t most_bands = divide_up(divide_up(most_strips, job.row_parts) * TILE_ROWS, BAND);
    job.counters_per_part = round_up(1 + most_bands, COUNTERS_PER_LINE);
    return job;
}

static int64_t counter_floats(const Job *job) {
    return 2 * job->row_parts * job->column_parts * job->counters_per_part;
}

// It holds the counters, the strips and, for a thread that is alone, the panels.
int64_t workspace_floats(Call *call, const Matmul *matmul) {
    const Job job = plan(call, matmul);
    return counter_floats(&job) + job.slab_blocks * job.block_floats + (call ? 0 : job.scratch_floats);
}

static void run_stage(Call *call, Task task, const Job *job, int64_t count, float *own_scratch) {
    if (call) {
        run_tasks(call, task, job, count, job->scratch_floats);
        return;
    }
    for (int64_t index = 0; index < count; index++) {
        task(job, index, own_scratch);
    }
}

void multiply_blocks(Call *call, const Matmul *matmul, float *workspace) {
    Job job = plan(call, matmul);
    job.counters = (_Atomic int64_t *)workspace;
    job.strips = job.block_floats ? workspace + counter_floats(&job) : NULL;
    float *own_scratch = workspace + counter_floats(&job) + job.slab_blocks * job.block_floats;
    for (int64_t slab = 0; slab < job.n_slabs; slab++) {
        job.rows = part_of(matmul->rows, TILE_ROWS, slab, job.n_slabs);
        for (int64_t block = 0; block < job.n_blocks; block += job.slab_blocks) {
            job.blocks = (Range){block, smaller(block + job.slab_blocks, job.n_blocks)};
            if (job.strips) {
                const int64_t pieces = divide_up(length(job.rows), rows_packed_together(&job));
                run_stage(call, pack_strips, &job, pieces * length(job.blocks), own_scratch);
            }
            memset(workspace, 0, counter_floats(&job) * sizeof(float));
            run_stage(call, multiply_parts, &job, job.threads, own_scratch);
        }
    }
}
