// Large matmuls.
//
// A block of `b` is packed into panels that stay in the second-level cache. Strips of `a` pass over
// it, straight from where they lie if they can. Otherwise a thread packs a band of them when it
// first needs it, and keeps that for the other blocks. Threads share nothing that is packed, since
// cores may be slow to read each other's caches.
//
// The result is cut into parts, and each thread starts on its own. One that has finished helps
// with another's, a band of rows at a time, since cores are rarely all as fast.
#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

#include "matmul_tiles.h"

enum {
    // A thread keeps the strips of a slab: some rows, at some of the blocks of the depth.
    SLAB_ROWS = 2304,
    SLAB_FLOATS = 1 << 20,
    COLUMN_UNIT = (PANEL + PANEL_ROWS - 1) / PANEL_ROWS * PANEL_ROWS,
    BANDS_WORTH_PACKING = 2,
    MOST_LINES = 8192,
    LIST_FLOATS = MOST_LINES * sizeof(char *) / sizeof(float),
    COUNTERS_PER_LINE = CACHE_LINE / sizeof(int64_t),
};

typedef struct {
    const Matmul *matmul;
    Range rows, blocks; // Of the slab at hand.
    int64_t n_slabs, n_blocks, slab_blocks;
    int64_t threads, row_parts, column_parts, bands_per_part;
    int64_t panel_floats, band_floats, n_kept; // Of a thread's scratch.
    // For each part: how many of its turns are taken, then how far down the depth each band is.
    _Atomic int64_t *counters;
    int64_t counters_per_part;
} Job;

typedef struct {
    float *panels, *stage;
    uintptr_t *lines; // [MOST_LINES], to fetch ahead.
    float *bands;     // [n_kept, band_floats]
    int32_t *kept;    // Which band each of those holds, or -1.
} Scratch;

static int64_t scratch_floats(const Job *job) {
    return job->panel_floats + STAGE_FLOATS + LIST_FLOATS + job->n_kept * (job->band_floats + 1);
}

// A part's turns go through all its bands at one block of the depth, and then at the next.
typedef struct {
    Range rows, columns;
    int64_t row_part, n_bands, n_turns;
} Part;

typedef struct {
    Range rows, columns, steps;
    int64_t number; // It tells this band of `a` from all others of the slab.
} Turn;

static Part part_at(const Job *job, int64_t index) {
    Part part = {.row_part = index / job->column_parts};
    part.rows = part_of(length(job->rows), TILE_ROWS, part.row_part, job->row_parts);
    part.columns =
        part_of(job->matmul->columns, COLUMN_UNIT, index % job->column_parts, job->column_parts);
    part.n_bands = divide_up(length(part.rows), BAND);
    part.n_turns = part.n_bands * length(job->blocks);
    return part;
}

static Turn turn_at(const Job *job, const Part *part, int64_t turn) {
    const int64_t block = turn / part->n_bands;
    const int64_t band = turn % part->n_bands;
    const int64_t top = job->rows.start + part->rows.start + band * BAND;
    return (Turn){{top, smaller(top + BAND, job->rows.start + part->rows.end)},
                  part->columns,
                  steps_of_block(job->matmul, job->blocks.start + block),
                  (part->row_part * job->slab_blocks + block) * job->bands_per_part + band};
}

static float *place_of(const Job *job, Scratch own, Turn turn) {
    return own.bands + turn.number % job->n_kept * job->band_floats;
}

static bool is_kept(const Job *job, Scratch own, Turn turn) {
    return job->n_kept > 0 && own.kept[turn.number % job->n_kept] == turn.number;
}

// Adds the cache lines of `n_runs` runs of `bytes` each, as far as the list has room.
static int64_t list_runs(uintptr_t *list, int64_t count, const void *start, int64_t bytes,
                         int64_t n_runs, int64_t stride) {
    typedef uintptr_t Four __attribute__((vector_size(4 * sizeof(uintptr_t))));
    const bool is_aligned = ((uintptr_t)start | stride) % CACHE_LINE == 0;
    const int64_t n_lines = divide_up(bytes, CACHE_LINE) + !is_aligned;
    Four first = (uintptr_t)start + (Four){0, 1, 2, 3} * CACHE_LINE;
    for (; n_runs > 0 && count + n_lines + 4 <= MOST_LINES;
         n_runs--, count += n_lines, first += (uintptr_t)stride) {
        Four lines = first;
        for (int64_t at = 0; at < n_lines; at += 4, lines += 4UL * CACHE_LINE) {
            memcpy(list + count + at, &lines, sizeof lines);
        }
    }
    return count;
}

// Adds share `index` of `n_shares` of a block of one side to a list of `count` lines.
static int64_t list_block(Scratch own, int64_t count, Side side, Range steps, Range entries,
                          int64_t index, int64_t n_shares) {
    const Matrix matrix = side.matrix;
    const Range lines = side.steps_are_lines ? steps : entries;
    const Range along = side.steps_are_lines ? entries : steps;
    // Either is stored as runs of bytes: rows, or panels.
    Range runs = lines;
    Range bytes = {along.start * (int64_t)sizeof(float), along.end * (int64_t)sizeof(float)};
    if (matrix.format != PLAIN) {
        const int64_t unit = unit_columns(matrix.format);
        runs = (Range){along.start / PANEL_ROWS, divide_up(along.end, PANEL_ROWS)};
        bytes =
            (Range){lines.start / unit * matrix.format, divide_up(lines.end, unit) * matrix.format};
    }
    const Range share = part_of(length(runs), 1, index, n_shares);
    const char *first = matrix.data + (runs.start + share.start) * matrix.stride + bytes.start;
    return list_runs(own.lines, count, first, length(bytes), length(share), matrix.stride);
}

// Lists the next band of `a`, and this band's share of the next block of `b`.
static int64_t list_ahead(const Job *job, Scratch own, int64_t index, const Part *part,
                          int64_t turn) {
    const Part following = part_at(job, (index + 1) % (job->row_parts * job->column_parts));
    const bool goes_on = index % job->column_parts + 1 < job->column_parts;
    int64_t count = 0;
    if (turn + 1 < part->n_turns || goes_on) {
        const Turn next =
            turn + 1 < part->n_turns ? turn_at(job, part, turn + 1) : turn_at(job, &following, 0);
        if (is_kept(job, own, next)) {
            count = list_runs(own.lines, count, place_of(job, own, next),
                              job->band_floats * (int64_t)sizeof(float), 1, 0);
        } else {
            count = list_block(own, count, job->matmul->a, next.steps, next.rows, 0, 1);
        }
    }
    const int64_t later = turn + part->n_bands;
    if (later < part->n_turns || goes_on) {
        const Turn next =
            later < part->n_turns ? turn_at(job, part, later) : turn_at(job, &following, 0);
        count = list_block(own, count, job->matmul->b, next.steps, next.columns,
                           turn % part->n_bands, part->n_bands);
    }
    return count;
}

static void multiply_band(const Job *job, Scratch own, Turn turn, int64_t n_lines) {
    const Matmul *matmul = job->matmul;
    const int64_t slots = slots_of(matmul, length(turn.steps));
    const bool is_first = turn.steps.start == 0;
    const bool is_packed = job->n_kept > 0;
    const int64_t n_fetches =
        length(turn.rows) / TILE_ROWS * (length(turn.columns) / PANEL) * (slots / STEPS_UNROLLED);
    Fetching ahead = {(const char **)own.lines, 0,
                      (smaller(n_lines, n_fetches) << PACE_BITS) / larger(n_fetches, 1)};
    Strip strip = {.a = is_packed ? place_of(job, own, turn)
                                  : (const float *)address_in(PLAIN, matmul->a.matrix,
                                                              turn.rows.start, turn.steps.start),
                   .a_stride = matmul->a.steps_are_lines ? 1
                               : is_packed               ? MOST_PAIRS
                                                         : matmul->depth,
                   .a_step = matmul->a.steps_are_lines ? TILE_ROWS : 1,
                   .panels = own.panels,
                   .columns = length(turn.columns),
                   .slots = slots,
                   .bias = is_first && matmul->bias ? matmul->bias + turn.columns.start : NULL,
                   .c_stride = matmul->columns,
                   .ahead = &ahead};
    for (int64_t row = turn.rows.start; row < turn.rows.end; row += TILE_ROWS) {
        strip.rows = smaller(TILE_ROWS, turn.rows.end - row);
        strip.a_scales = matmul->in_integers ? strip.a + strip_scales(matmul, slots) : NULL;
        const int64_t place = row * matmul->columns + turn.columns.start;
        strip.c = matmul->c + place;
        strip.addend = !is_first ? strip.c : matmul->addend ? matmul->addend + place : NULL;
        if (matmul->is_symmetric) {
            const int64_t needed = larger(0, row + strip.rows - turn.columns.start);
            strip.columns = smaller(length(turn.columns), round_up(needed, PANEL));
        }
        multiply_strip(&strip);
        strip.a += is_packed ? strip_floats(matmul, slots) : TILE_ROWS * matmul->depth;
    }
}

static void multiply_part(const Job *job, int64_t index, Scratch own) {
    const Part part = part_at(job, index);
    _Atomic int64_t *taken = job->counters + index * job->counters_per_part;
    _Atomic int64_t *progress = taken + 1;
    if (*taken > 0 && (part.n_bands == 1 || part.n_turns - *taken < BANDS_WORTH_PACKING)) {
        return; // Whoever began it will finish it.
    }
    int64_t packed = -1;
    for (int64_t number = (*taken)++; number < part.n_turns; number = (*taken)++) {
        const Turn turn = turn_at(job, &part, number);
        const int64_t block = number / part.n_bands;
        if (block != packed) {
            pack_b(job->matmul, turn.steps, turn.columns, own.panels, own.stage);
            packed = block;
        }
        if (job->n_kept > 0 && !is_kept(job, own, turn)) {
            pack_a(job->matmul, turn.steps, turn.rows, place_of(job, own, turn), own.stage);
            own.kept[turn.number % job->n_kept] = (int32_t)turn.number;
        }
        const int64_t n_lines = list_ahead(job, own, index, &part, number);
        while (progress[number % part.n_bands] < block) {
            sched_yield();
        }
        multiply_band(job, own, turn, n_lines);
        atomic_store_explicit(&progress[number % part.n_bands], block + 1, memory_order_release);
    }
}

// Takes its own parts in order, and then the others' from their far end.
static void multiply_parts(const void *untyped, int64_t thread, float *floats) {
    const Job *job = untyped;
    float *stage = floats + job->panel_floats;
    Scratch scratch = {floats, stage, (uintptr_t *)(stage + STAGE_FLOATS),
                       .bands = stage + STAGE_FLOATS + LIST_FLOATS};
    scratch.lines[0] = (uintptr_t)floats; // Tiles fetch this if nothing is listed.
    scratch.kept =
        memset(scratch.bands + job->n_kept * job->band_floats, -1, job->n_kept * sizeof(int32_t));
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
    return cache * 3 / 8;
}

// Each part of the rows packs `b` again, and each thread across the columns fetches `a` again. This
// finds the cut at which the busiest thread has the least to do.
static void choose_parts(Job *job, int64_t strips, int64_t most_units) {
    // Fetching an element takes about as long as this many multiplications, at first and later.
    const double first_cost = 32;
    const double later_cost = 4;
    const int64_t units = divide_up(job->matmul->columns, COLUMN_UNIT);
    const int64_t fewest = divide_up(units, most_units);
    double least = __builtin_inf();
    for (int64_t row_parts = 1; row_parts <= smaller(job->threads, strips); row_parts++) {
        if (job->threads % row_parts != 0 && row_parts != strips) {
            continue;
        }
        const int64_t across = job->threads / row_parts;
        const int64_t column_parts = smaller(round_up(fewest, across), units);
        const double rows = (double)(divide_up(strips, row_parts) * TILE_ROWS);
        const double columns = (double)job->matmul->columns / (double)smaller(across, units);
        const double cost = rows * columns + first_cost * (rows + columns) +
                            later_cost * rows * (double)divide_up(column_parts, across);
        if (cost < least) {
            least = cost;
            job->row_parts = row_parts;
            job->column_parts = column_parts;
        }
    }
}

static Job plan(Call *call, const Matmul *matmul) {
    const bool packs_a = matmul->in_integers || matmul->a.steps_are_lines;
    Job job = {
        .matmul = matmul,
        .n_blocks = count_blocks(matmul),
        .row_parts = 1,
        .column_parts = 1,
        .threads = call ? threads_worth_using(call, matmul) : 1,
    };
    const int64_t slots =
        slots_of(matmul, round_up(divide_up(matmul->depth, job.n_blocks), 2L * LANES));
    const int64_t unit_floats = COLUMN_UNIT / PANEL * panel_floats(slots);
    const int64_t strips = divide_up(matmul->rows, TILE_ROWS);
    choose_parts(&job, strips, larger(1, block_bytes() / (unit_floats * (int64_t)sizeof(float))));
    const bool keeps_a = packs_a && job.row_parts * job.column_parts > job.threads;
    job.n_slabs = keeps_a ? divide_up(matmul->rows, job.row_parts * SLAB_ROWS) : 1;
    job.bands_per_part =
        divide_up(divide_up(strips, job.n_slabs * job.row_parts) * TILE_ROWS, BAND);
    job.panel_floats =
        divide_up(divide_up(matmul->columns, COLUMN_UNIT), job.column_parts) * unit_floats;
    job.band_floats = BAND / TILE_ROWS * strip_floats(matmul, slots);
    const int64_t most_blocks =
        keeps_a ? SLAB_FLOATS / (job.bands_per_part * job.band_floats) : job.n_blocks;
    job.slab_blocks = smaller(job.n_blocks, larger(1, most_blocks));
    job.n_kept = keeps_a ? job.slab_blocks * job.bands_per_part : packs_a;
    job.counters_per_part = round_up(1 + job.bands_per_part, COUNTERS_PER_LINE);
    return job;
}

static int64_t counter_floats(const Job *job) {
    return 2 * job->row_parts * job->column_parts * job->counters_per_part;
}

// It holds the counters, and the scratch of a thread that is alone.
int64_t workspace_floats(Call *call, const Matmul *matmul) {
    const Job job = plan(call, matmul);
    return counter_floats(&job) + (call ? 0 : scratch_floats(&job));
}

void multiply_blocks(Call *call, const Matmul *matmul, float *workspace) {
    Job job = plan(call, matmul);
    job.counters = (_Atomic int64_t *)workspace;
    for (int64_t slab = 0; slab < job.n_slabs; slab++) {
        job.rows = part_of(matmul->rows, TILE_ROWS, slab, job.n_slabs);
        for (int64_t block = 0; block < job.n_blocks; block += job.slab_blocks) {
            job.blocks = (Range){block, smaller(block + job.slab_blocks, job.n_blocks)};
            memset(workspace, 0, counter_floats(&job) * sizeof(float));
            if (call) {
                run_tasks(call, multiply_parts, &job, job.threads, scratch_floats(&job));
            } else {
                multiply_parts(&job, 0, workspace + counter_floats(&job));
            }
        }
    }
}
