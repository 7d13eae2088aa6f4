// From logits to each row's next token, as in sampling/filters.py.
//
// Nothing is sorted. One pass finds the top logit of each block of ids, and later passes skip the
// blocks that cannot matter. A filter is a cutoff: only the logits above it are kept.
#include <math.h>

#include "random.h"
#include "soft_cap.h"

// Float32 sums of RUN terms are added up as doubles.
enum { BLOCK = 64, RUN = 32 * LANES };

// Logits with the top of each block. The tops leave out NaNs.
typedef struct {
    const float *logits, *block_tops;
    int64_t size, n_blocks;
    float top;
    bool has_nan;
} Row;

// The `count` logits from `start`. The other lanes are above no cutoff.
INLINE Vector logits_at(const float *logits, int64_t start, int64_t count) {
    return first_lanes(load_some(logits + start, count), count, -INFINITY);
}

INLINE bool any_lane(Integers mask) {
    uint64_t words[LANES / 2];
    uint64_t any = 0;
    memcpy(words, &mask, sizeof mask);
    UNROLLED for (int index = 0; index < LANES / 2; index++) { any |= words[index]; }
    return any != 0;
}

INLINE float top_of(const float *logits, int64_t size, Integers *nans) {
    Vector top = splat(-INFINITY);
    FOR_VECTORS(i, n, size, {
        Vector x = logits_at(logits, i, n);
        top = at_least(top, x);
        *nans |= x != x;
    });
    return max_lanes(top);
}

static Row scan(const float *logits, int64_t size, float *block_tops) {
    const int64_t n_blocks = divide_up(size, BLOCK);
    const int64_t last = n_blocks - 1;
    Integers nans = {0};
    for (int64_t block = 0; block < last; block++) {
        block_tops[block] = top_of(logits + block * BLOCK, BLOCK, &nans);
    }
    block_tops[last] = top_of(logits + last * BLOCK, size - last * BLOCK, &nans);
    const float top = top_of(block_tops, n_blocks, &nans);
    return (Row){logits, block_tops, size, n_blocks, top, any_lane(nans)};
}

INLINE int64_t block_size(const Row *row, int64_t block) {
    return smaller(BLOCK, row->size - block * BLOCK);
}

// The lowest id that has the top logit, or 0 if no logit is above minus infinity.
static int64_t top_id(const Row *row) {
    if (row->top == -INFINITY) {
        return 0;
    }
    int64_t id = 0;
    while (row->block_tops[id / BLOCK] != row->top) {
        id += BLOCK;
    }
    while (row->logits[id] != row->top) {
        id++;
    }
    return id;
}

// The sum of exp((logit - top) / temperature) over the logits above a cutoff.
static double mass_above(const Row *row, float cutoff, float temperature) {
    double mass = 0;
    for (int64_t block = 0; block < row->n_blocks; block++) {
        if (row->block_tops[block] > cutoff) {
            Vector sum = splat(0);
            FOR_VECTORS(i, n, block_size(row, block), {
                Vector x = logits_at(row->logits, block * BLOCK + i, n);
                sum += choose(x > cutoff, exponential((x - row->top) / temperature), splat(0));
            });
            mass += sum_lanes(sum);
        }
    }
    return mass;
}

// The entropy of the softmax of the logits over a temperature, in nats.
static double entropy(const Row *row, float temperature) {
    if (row->has_nan || !isfinite(row->top)) {
        return NAN;
    }
    double mass = 0;
    double moment = 0;
    for (int64_t start = 0; start < row->size; start += RUN) {
        Vector masses = splat(0);
        Vector moments = splat(0);
        FOR_VECTORS(i, n, smaller(RUN, row->size - start), {
            Vector x = (logits_at(row->logits, start + i, n) - row->top) / temperature;
            x = at_least(x, splat(HIDDEN)); // Zero times infinity would be NaN.
            const Vector weight = exponential(x);
            masses += weight;
            moments += weight * x;
        });
        mass += sum_lanes(masses);
        moment += sum_lanes(moments);
    }
    return log(mass) - moment / mass;
}

static int64_t count_above(const float *values, int64_t size, float cutoff) {
    Integers counts = {0};
    FOR_VECTORS(i, n, size, { counts -= logits_at(values, i, n) > cutoff; });
    int64_t count = 0;
    UNROLLED for (int lane = 0; lane < LANES; lane++) { count += counts[lane]; }
    return count;
}

// The floats in order: 0 is zero, and plus or minus INFINITY_RANK is infinite.
enum { INFINITY_RANK = 0x7F800000 };

INLINE float float_of_rank(int64_t rank) {
    const uint32_t bits = rank < 0 ? (uint32_t)-rank | 0x80000000U : (uint32_t)rank;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// The highest cutoff that keeps at least `k` values, or else minus infinity. Found by bisection.
static float cutoff_keeping(const float *values, int64_t size, int64_t k) {
    int64_t low = -INFINITY_RANK;
    int64_t high = INFINITY_RANK;
    while (size >= k && high - low > 1) {
        const int64_t middle = (low + high) / 2;
        if (count_above(values, size, float_of_rank(middle)) >= k) {
            low = middle;
        } else {
            high = middle;
        }
    }
    return float_of_rank(low);
}

static float top_k_cutoff(const Row *row, int64_t k, float *candidates) {
    // A cutoff that keeps k blocks' tops keeps the k top logits, and usually few others.
    const float loose = cutoff_keeping(row->block_tops, row->n_blocks, k);
    if (loose == -INFINITY) {
        return cutoff_keeping(row->logits, row->size, k);
    }
    int64_t count = 0;
    for (int64_t block = 0; block < row->n_blocks; block++) {
        const int64_t size = row->block_tops[block] > loose ? block_size(row, block) : 0;
        for (int64_t id = block * BLOCK; id < block * BLOCK + size; id++) {
            candidates[count] = row->logits[id];
            count += row->logits[id] > loose;
        }
    }
    return cutoff_keeping(candidates, count, k);
}

// A logit after the temperature, plus the Gumbel noise of its id.
INLINE float noisy_logit(const Row *row, int64_t id, float temperature, uint32_t state) {
    const float uniform = (float)(absorb(state, (int32_t)id) >> 8) * 0x1p-24F;
    return (row->logits[id] - row->top) / temperature - logf(-logf(fmaxf(uniform, 0x1p-25F)));
}

// The id with the top noisy logit among those above a cutoff, which is a draw from their softmax.
static int64_t draw_above(const Row *row, float cutoff, float temperature, uint32_t state) {
    // The noise from a uniform u is below -log(1 - u), and so below 24 log 2. The margin is for
    // rounding. These bounds leave few ids whose logarithms must be taken.
    const float most_noise = 16.7F;
    const float margin = 1e-3F;
    int64_t best_id = top_id(row);
    float best = noisy_logit(row, best_id, temperature, state);
    for (int64_t block = 0; block < row->n_blocks; block++) {
        const float needed = best - (row->block_tops[block] - row->top) / temperature;
        if (row->block_tops[block] <= cutoff || needed > most_noise) {
            continue;
        }
        const float least_bits = 0x1p24F * (1 - expf(margin - needed)) - 2;
        FOR_VECTORS(i, n, block_size(row, block), {
            const int64_t start = block * BLOCK + i;
            Bits ids = (Bits)lane_numbers() + (uint32_t)start;
            Integers bits = (Integers)(mix_lanes(mix_lanes(ids + GOLDEN_RATIO) + state) >> 8);
            Integers may_win = (__builtin_convertvector(bits, Vector) >= least_bits) &
                               (logits_at(row->logits, start, n) > cutoff);
            const int64_t end = any_lane(may_win) ? start + n : start;
            for (int64_t id = start; id < end; id++) {
                if (may_win[id - start]) {
                    const float noisy = noisy_logit(row, id, temperature, state);
                    if (noisy > best || (noisy == best && id < best_id)) {
                        best = noisy;
                        best_id = id;
                    }
                }
            }
        });
    }
    return best_id;
}

typedef struct {
    const float *logits;
    int64_t width, n_vocab, n_ids, n_seen, top_k;
    float soft_cap, penalty, temperature, top_p;
    const int32_t *seen, *numbers, *n_sampled;
    bool shares_n_sampled, wants_logprobs;
    int64_t seed;
    int32_t *tokens;
    float *logprobs, *entropies;
} Sampling;

// What `uniform` starts from, for the key that `make_key` gives a row.
static uint32_t random_state(const Sampling *job, int64_t index) {
    const int64_t numbers[] = {job->seed, job->n_sampled[job->shares_n_sampled ? 0 : index],
                               job->numbers[index]};
    uint32_t key = 0;
    for (size_t at = 0; at < sizeof numbers / sizeof *numbers; at++) {
        key = absorb(absorb(key, (int32_t)numbers[at]), (int32_t)(numbers[at] >> 32));
    }
    return mix(key);
}

static int64_t draw(const Sampling *job, const Row *row, uint32_t state, float *scratch) {
    if (row->has_nan || !isfinite(row->top)) {
        return 0; // There is no softmax to draw from. TensorFlow's version also gives 0.
    }
    const bool has_top_k = job->top_k > 0 && job->top_k < row->size;
    const float cutoff = has_top_k ? top_k_cutoff(row, job->top_k, scratch) : -INFINITY;
    int64_t id = draw_above(row, cutoff, job->temperature, state);
    if (job->top_p < 1) {
        // top_p drops an id if those above it have enough mass. The winner is then among those.
        // Each such round leaves half of the mass on average, so there are few.
        const double enough = job->top_p * mass_above(row, cutoff, job->temperature);
        while (row->logits[id] < row->top &&
               mass_above(row, row->logits[id], job->temperature) >= enough) {
            id = draw_above(row, row->logits[id], job->temperature, state);
        }
    }
    return id;
}

// Each penalty is taken from the old logit, so an id that was seen twice is penalized once.
static void penalize(const Sampling *job, const int32_t *seen, const float *logits, float *result) {
    memcpy(result, logits, job->n_ids * sizeof(float));
    for (int64_t at = 0; at < job->n_seen; at++) {
        if (seen[at] >= 0 && seen[at] < job->n_ids) {
            const float x = logits[seen[at]];
            result[seen[at]] = x > 0 ? x / job->penalty : x * job->penalty;
        }
    }
}

// The scratch holds the capped logits, the penalized ones, top_k's candidates and the blocks' tops.
static void sample_row(const void *untyped, int64_t index, float *scratch) {
    const Sampling job = *(const Sampling *)untyped;
    float *capped = scratch;
    float *penalized = capped + job.n_vocab;
    float *candidates = penalized + job.n_ids;
    float *block_tops = candidates + job.n_ids;
    const float *logits = job.logits + index * job.width;
    if (job.soft_cap > 0) {
        FOR_VECTORS(i, n, job.n_vocab, {
            store_some(capped + i, soft_capped(load_some(logits + i, n), job.soft_cap), n);
        });
        logits = capped;
    }
    if (job.penalty != 1) {
        penalize(&job, job.seen + index * job.n_seen, logits, penalized);
    }
    Row row = scan(job.penalty != 1 ? penalized : logits, job.n_ids, block_tops);
    const int64_t id = job.temperature > 0 ? draw(&job, &row, random_state(&job, index), candidates)
                                           : top_id(&row);
    job.tokens[index] = (int32_t)id;
    if (job.wants_logprobs) {
        row = scan(logits, job.n_vocab, block_tops);
        const double total = row.has_nan ? NAN : mass_above(&row, -INFINITY, 1);
        job.logprobs[index] = (float)((double)logits[id] - row.top - log(total));
        job.entropies[index] = job.temperature > 0 ? (float)entropy(&row, job.temperature) : 0;
    }
}

// Gives each row's token, for logits [rows, 1, width] that are not capped yet. The first `n_vocab`
// ids are the model's, and the first `n_ids` may be chosen. With the input `logprobs`, it also
// gives the token's log-probability before any filter, and the entropy after the temperature
// alone. Both are zero if that input is false.
void sample_kernel(Call *call) {
    const Tensor logits = input_of_rank(call, "logits", FLOAT32, 3);
    const int64_t rows = logits.shape.axes[0];
    REQUIRE(call, logits.shape.axes[1] == 1, "logits are not of one position");
    Sampling job = {.logits = logits.data, .width = logits.shape.axes[2]};
    job.n_vocab = integer_setting(call, "n_vocab", 1, smaller(job.width, INT32_MAX));
    job.n_ids = integer_setting(call, "n_ids", 1, job.n_vocab);
    job.soft_cap = read_soft_cap(call);

    const Tensor seen = input_of_rank(call, "seen", INT32, 2);
    REQUIRE(call, seen.shape.axes[0] == rows, "seen does not have the rows of logits");
    job.seen = seen.data;
    job.n_seen = seen.shape.axes[1];
    const Tensor n_sampled = input(call, "n_sampled", INT32);
    job.shares_n_sampled = n_sampled.shape.rank == 0;
    REQUIRE(call, job.shares_n_sampled || n_sampled.size == rows,
            "n_sampled is neither a scalar nor one for each row");
    job.n_sampled = n_sampled.data;
    job.numbers = input_of_size(call, "numbers", INT32, rows).data;

    job.penalty = *(const float *)scalar(call, "repetition_penalty", FLOAT32);
    job.temperature = *(const float *)scalar(call, "temperature", FLOAT32);
    job.top_k = *(const int32_t *)scalar(call, "top_k", INT32);
    job.top_p = *(const float *)scalar(call, "top_p", FLOAT32);
    job.seed = *(const int64_t *)scalar(call, "seed", INT64);

    job.tokens = output(call, INT32, SHAPE(rows)).data;
    if (has_input(call, "logprobs")) {
        job.wants_logprobs = *(const uint8_t *)scalar(call, "logprobs", BOOLEAN);
        job.logprobs = output(call, FLOAT32, SHAPE(rows)).data;
        job.entropies = output(call, FLOAT32, SHAPE(rows)).data;
        memset(job.logprobs, 0, rows * sizeof(float));
        memset(job.entropies, 0, rows * sizeof(float));
    }
    run_tasks(call, sample_row, &job, rows,
              job.n_vocab + 2 * job.n_ids + divide_up(job.n_vocab, BLOCK));
}
