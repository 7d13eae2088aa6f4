// Attention of one new token to a KV cache, which takes that token in first.
//
// A cache is [batch, key_heads, capacity, features]. Each row's new token goes to that row's entry
// of `positions`, and sees the `window` newest positions up to its own.
#include <math.h>

#include "soft_cap.h"

// These many query heads of a group share each read of the cache.
enum { MOST_QUERIES = 4, CHUNK_VECTORS = REGISTERS / 8, FLOATS_AHEAD = 512 };

typedef struct {
    int64_t heads, key_heads, features, capacity, window;
    int64_t queries_per_task, tasks_per_group;
    Floats q, keys, values, output;
    const int32_t *positions;
    float scale, soft_cap;
    float *log_totals;
} Job;

INLINE void score(const Job *job, int n_queries, Floats keys, int64_t count, const float *queries,
                  float *scores) {
    const int64_t width = round_up(job->features, LANES);
    const int64_t features = job->features;
    for (int64_t index = 0; index < count; index++) {
        Vector sums[MOST_QUERIES] = {0};
        FOR_VECTORS(i, n, features, {
            prefetch_far(offset(keys, index * features + i + FLOATS_AHEAD).data);
            Vector key = get(keys, index * features + i, n);
            UNROLLED for (int query = 0; query < n_queries; query++) {
                sums[query] += key * load(queries + query * width + i);
            }
        });
        UNROLLED for (int query = 0; query < n_queries; query++) {
            scores[query * job->capacity + index] = sum_lanes(sums[query]);
        }
    }
}

// Turns scores into weights, and gives their log-sum-exp.
static float softmax(float *scores, int64_t count, float cap) {
    if (cap > 0) {
        FOR_VECTORS(i, n, count,
                    { store_some(scores + i, soft_capped(load_some(scores + i, n), cap), n); });
    }
    Vector tops = splat(HIDDEN);
    FOR_VECTORS(i, n, count,
                { tops = at_least(first_lanes(load_some(scores + i, n), n, HIDDEN), tops); });
    const float top = max_lanes(tops);
    Vector totals = splat(0);
    FOR_VECTORS(i, n, count, {
        Vector weights = first_lanes(exponential(load_some(scores + i, n) - top), n, 0);
        totals += weights;
        store_some(scores + i, weights, n);
    });
    const float total = sum_lanes(totals);
    FOR_VECTORS(i, n, count, { store_some(scores + i, load_some(scores + i, n) / total, n); });
    return top + logf(total);
}

// Mixes `vectors` vectors of features, the last of which has `lanes`.
INLINE void mix_chunk(const Job *job, int n_queries, Floats values, int64_t count,
                      const float *weights, Floats output, int vectors, int64_t lanes) {
    Vector sums[MOST_QUERIES][CHUNK_VECTORS] = {0};
    for (int64_t index = 0; index < count; index++) {
        UNROLLED for (int64_t vector = 0; vector < vectors; vector++) {
            const int64_t at = index * job->features + vector * LANES;
            prefetch_far(offset(values, at + FLOATS_AHEAD).data);
            Vector value = get(values, at, lanes);
            UNROLLED for (int query = 0; query < n_queries; query++) {
                sums[query][vector] += value * weights[query * job->capacity + index];
            }
        }
    }
    UNROLLED for (int query = 0; query < n_queries; query++) {
        UNROLLED for (int64_t vector = 0; vector < vectors; vector++) {
            put(output, query * job->features + vector * LANES, sums[query][vector], lanes);
        }
    }
}

INLINE void attend_queries(const Job *job, int n_queries, int64_t row, int64_t key_head,
                           int64_t first_head, float *scratch) {
    const int64_t features = job->features;
    const int64_t width = round_up(features, LANES);
    const int64_t first = row * job->heads + first_head;
    const int64_t end = job->positions[row] + 1;
    const int64_t count = smaller(end, job->window);
    const int64_t oldest =
        ((row * job->key_heads + key_head) * job->capacity + end - count) * features;
    float *scores = scratch + MOST_QUERIES * width;
    for (int query = 0; query < n_queries; query++) {
        FOR_VECTORS(i, n, features, {
            Vector q = get(job->q, (first + query) * features + i, n);
            store(scratch + query * width + i, q * job->scale);
        });
    }
    score(job, n_queries, offset(job->keys, oldest), count, scratch, scores);
    for (int query = 0; query < n_queries; query++) {
        job->log_totals[first + query] =
            softmax(scores + query * job->capacity, count, job->soft_cap);
    }
    for (int64_t at = 0; at < features;) {
        const Floats values = offset(job->values, oldest + at);
        const Floats output = offset(job->output, first * features + at);
        if (features - at >= (int64_t)CHUNK_VECTORS * LANES) {
            mix_chunk(job, n_queries, values, count, scores, output, CHUNK_VECTORS, LANES);
            at += (int64_t)CHUNK_VECTORS * LANES;
        } else {
            mix_chunk(job, n_queries, values, count, scores, output, 1, lanes_at(at, features));
            at += LANES;
        }
    }
}

static void attend(const void *untyped, int64_t index, float *scratch) {
    const Job job = *(const Job *)untyped;
    const int64_t group = job.heads / job.key_heads;
    const int64_t row = index / job.tasks_per_group / job.key_heads;
    const int64_t key_head = index / job.tasks_per_group % job.key_heads;
    const int64_t in_group = index % job.tasks_per_group * job.queries_per_task;
    UNROLLED for (int n_queries = 1; n_queries <= MOST_QUERIES; n_queries++) {
        if (n_queries == smaller(job.queries_per_task, group - in_group)) {
            attend_queries(&job, n_queries, row, key_head, key_head * group + in_group, scratch);
        }
    }
}

static Floats extend_cache(Call *call, const Job *job, Tensor cache, const char *name) {
    const int64_t batch = cache.shape.axes[0];
    Tensor newest =
        input_of_shape(call, name, cache.type, SHAPE(batch, 1, job->key_heads, job->features));
    Floats result = floats(output_from(call, cache));
    for (int64_t head = 0; head < batch * job->key_heads; head++) {
        const int64_t position = job->positions[head / job->key_heads];
        copy_floats(offset(result, (head * job->capacity + position) * job->features),
                    offset(floats(newest), head * job->features), job->features);
    }
    return result;
}

// Takes q, k and v [batch, 1, heads, features]. Gives the mixed values, the log-sum-exp of each
// query's scores, and the new keys and values.
void cached_attention_kernel(Call *call) {
    Tensor q = input_of_rank(call, "q", ACTIVATIONS, 4);
    Tensor keys = input_of_rank(call, "keys", q.type, 4);
    Tensor values = input_of_shape(call, "values", q.type, keys.shape);
    const int64_t batch = q.shape.axes[0];
    Job job = {.heads = q.shape.axes[2],
               .key_heads = keys.shape.axes[1],
               .features = q.shape.axes[3],
               .capacity = keys.shape.axes[2],
               .q = floats(q),
               .window = integer_setting(call, "window", 1, INT32_MAX),
               .positions = input_of_size(call, "positions", INT32, batch).data,
               .scale = (float)setting(call, "scale"),
               .soft_cap = read_soft_cap(call)};
    REQUIRE(call, q.shape.axes[1] == 1, "q has more than one position");
    REQUIRE(call, keys.shape.axes[0] == batch && keys.shape.axes[3] == job.features,
            "q and keys differ in batch or features");
    REQUIRE(call, job.heads % job.key_heads == 0, "the heads of keys do not divide those of q");
    for (int64_t row = 0; row < batch; row++) {
        REQUIRE(call, job.positions[row] >= 0 && job.positions[row] < job.capacity,
                "a position is outside the cache");
    }
    job.output = floats(output(call, q.type, q.shape));
    job.log_totals = output(call, FLOAT32, SHAPE(batch, job.heads, 1)).data;
    job.keys = extend_cache(call, &job, keys, "k");
    job.values = extend_cache(call, &job, values, "v");
    const int64_t group = job.heads / job.key_heads;
    job.queries_per_task = divide_up(group, divide_up(group, MOST_QUERIES));
    job.tasks_per_group = divide_up(group, job.queries_per_task);
    run_tasks(call, attend, &job, batch * job.key_heads * job.tasks_per_group,
              MOST_QUERIES * (round_up(job.features, LANES) + job.capacity));
}
