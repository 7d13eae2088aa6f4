// Attention's backward pass, which makes the weights again from each query's log-sum-exp.
#include "attention.h"
#include "rows.h"

typedef struct {
    Attention attention;
    Floats y, dy, dq, dk, dv;
    const float *log_totals, *d_log_totals; // [batch, heads, queries]; the second may be null.
    // Where queries share keys: each query head's own dk and dv, [batch, keys, heads, features].
    float *own_dk, *own_dv;
} Job;

// A head's keys and values and their gradients, and one block's weights and theirs.
typedef struct {
    float *k, *v, *dk, *dv, *weights, *d_scores;
} Keys;

typedef struct {
    Band band;
    Vector log_total[BAND_VECTORS];
    Vector expected[BAND_VECTORS]; // The mean of a query's weights' gradients, under its weights.
    float *q_rows, *dy_rows;       // [band, features]
    float *q, *dy, *dq;            // [features, band]
} Queries;

enum { ARRAYS_PER_BAND = 5 };

static void load_queries(const Job *job, int64_t row, int64_t head, int64_t start, float *scratch,
                         Queries *own) {
    const Attention *attention = &job->attention;
    const int64_t width = attention->row_floats;
    const int64_t size = BAND * width;
    *own = (Queries){.band = make_band(attention, row, head, start),
                     .q_rows = scratch,
                     .dy_rows = scratch + size,
                     .q = scratch + 2 * size,
                     .dy = scratch + 3 * size,
                     .dq = scratch + 4 * size};
    const int64_t count = own->band.count;
    // y waits in the place of dq.
    gather_rows(attention, query_head(attention, job->y, row, head), start, count, 1, own->q_rows);
    rows_to_lanes(attention, own->q_rows, count, own->dq);
    gather_rows(attention, query_head(attention, job->dy, row, head), start, count, 1,
                own->dy_rows);
    rows_to_lanes(attention, own->dy_rows, count, own->dy);
    gather_rows(attention, query_head(attention, attention->q, row, head), start, count,
                attention->scale, own->q_rows);
    rows_to_lanes(attention, own->q_rows, count, own->q);
    const int64_t first = (row * attention->heads + head) * attention->n_queries + start;
    for (int64_t vector = 0; vector < BAND_VECTORS && vector * LANES < count; vector++) {
        const int64_t lanes = lanes_at(vector * LANES, count);
        Vector log_total = load_some(job->log_totals + first + vector * LANES, lanes);
        own->log_total[vector] = at_least(log_total, splat(HIDDEN / 2));
        Vector expected = splat(0);
        for (int64_t at = vector * LANES; at < attention->features * BAND; at += BAND) {
            expected += load(own->dy + at) * load(own->dq + at);
        }
        if (job->d_log_totals) {
            expected -= load_some(job->d_log_totals + first + vector * LANES, lanes);
        }
        own->expected[vector] = expected;
    }
    memset(own->dq, 0, size * sizeof(float));
}

static void meet(const Attention *attention, int64_t row, const Queries *own, Keys keys,
                 int64_t start, int64_t count) {
    const int64_t width = attention->row_floats;
    const float cap = attention->soft_cap;
    score_keys(attention, row, &own->band, own->q, keys.k, start, count, keys.weights);
    multiply_band(keys.d_scores, (Operand){keys.v + start * width, width, 1}, own->dy, BAND, count,
                  attention->features, false);
    for (int64_t vector = 0; vector < BAND_VECTORS; vector++) {
        const Vector log_total = own->log_total[vector];
        const Vector expected = own->expected[vector];
        for (int64_t key = 0; key < count; key++) {
            const int64_t at = key * BAND + vector * LANES;
            const Vector score = load(keys.weights + at);
            Vector weight = exponential(score - log_total);
            Vector d_weight = load(keys.d_scores + at);
            Vector used = weight;
            if (attention->row_numbers) {
                Vector kept = kept_weights(attention, &own->band, (int)vector, start + key);
                d_weight *= kept;
                used *= kept;
            }
            if (cap > 0) {
                weight *= soft_cap_slope(score, cap);
            }
            store(keys.d_scores + at, weight * (d_weight - expected));
            store(keys.weights + at, used);
        }
    }
    multiply_band(own->dq, (Operand){keys.k + start * width, 1, width}, keys.d_scores, BAND,
                  attention->features, count, true);
    for (int64_t feature = 0; feature < width; feature += BAND) {
        const int64_t at = start * width + feature;
        multiply_band(keys.dv + at, (Operand){keys.weights, BAND, 1}, own->dy_rows + feature, width,
                      count, own->band.count, true);
        multiply_band(keys.dk + at, (Operand){keys.d_scores, BAND, 1}, own->q_rows + feature, width,
                      count, own->band.count, true);
    }
}

static void write_key_gradient(const Attention *attention, const float *from, Floats whole,
                               float *own, int64_t row, int64_t head) {
    Head to = key_head(attention, whole, row, head);
    if (own) {
        to.stride = attention->heads * attention->features;
        to.first = float32s(own + row * attention->n_keys * to.stride + head * attention->features);
    }
    for (int64_t key = 0; key < attention->n_keys; key++, from += attention->row_floats) {
        Floats position = offset(to.first, key * to.stride);
        FOR_VECTORS(i, n, attention->features, { put(position, i, load(from + i), n); });
    }
}

static void differentiate_head(const void *untyped, int64_t index, float *scratch) {
    const Job *job = untyped;
    const Attention *attention = &job->attention;
    const int64_t row = index / attention->heads;
    const int64_t head = index % attention->heads;
    const int64_t size = attention->n_keys * attention->row_floats;
    const int64_t band_size = BAND * attention->row_floats;
    Keys keys = {scratch,
                 scratch + size,
                 scratch + 2 * size,
                 scratch + 3 * size,
                 scratch + 4 * size,
                 scratch + 4 * size + (int64_t)KEY_BLOCK * BAND};
    float *for_bands = keys.d_scores + (int64_t)KEY_BLOCK * BAND;
    gather_rows(attention, key_head(attention, attention->k, row, head), 0, attention->n_keys, 1,
                keys.k);
    gather_rows(attention, key_head(attention, attention->v, row, head), 0, attention->n_keys, 1,
                keys.v);
    memset(keys.dk, 0, 2 * size * sizeof(float));
    for (int64_t first = 0; first < attention->n_queries; first += (int64_t)BANDS_TOGETHER * BAND) {
        Queries bands[BANDS_TOGETHER];
        const int64_t n_bands =
            smaller(BANDS_TOGETHER, divide_up(attention->n_queries - first, BAND));
        int64_t first_key = attention->n_keys;
        int64_t end_key = 0;
        for (int64_t number = 0; number < n_bands; number++) {
            load_queries(job, row, head, first + number * BAND,
                         for_bands + number * ARRAYS_PER_BAND * band_size, &bands[number]);
            first_key = smaller(first_key, bands[number].band.first_key);
            end_key = larger(end_key, bands[number].band.end_key);
        }
        for (int64_t block = first_key; block < end_key; block += KEY_BLOCK) {
            for (const Queries *own = bands; own < bands + n_bands; own++) {
                const KeyRange seen = keys_in_block(attention, row, &own->band, block);
                if (seen.count > 0) {
                    meet(attention, row, own, keys, seen.start, seen.count);
                }
            }
        }
        for (const Queries *own = bands; own < bands + n_bands; own++) {
            for (int64_t at = 0; at < band_size; at += LANES) {
                store(own->dq + at, load(own->dq + at) * attention->scale);
            }
            scatter_lanes(attention, own->dq, &own->band,
                          query_head(attention, job->dq, row, head));
        }
    }
    write_key_gradient(attention, keys.dk, job->dk, job->own_dk, row, head);
    write_key_gradient(attention, keys.dv, job->dv, job->own_dv, row, head);
}

// Sums the gradients of one head of one key over the query heads that share it.
static void sum_group(const void *untyped, int64_t index, float *sums) {
    (void)sums;
    const Job *job = untyped;
    const int64_t features = job->attention.features;
    const int64_t group = job->attention.heads / job->attention.key_heads;
    FOR_VECTORS(i, n, features, {
        Vector dk = splat(0);
        Vector dv = splat(0);
        for (int64_t head = index * group; head < (index + 1) * group; head++) {
            dk += load_some(job->own_dk + head * features + i, n);
            dv += load_some(job->own_dv + head * features + i, n);
        }
        put(job->dk, index * features + i, dk, n);
        put(job->dv, index * features + i, dv, n);
    });
}

// Gives the gradients of q, k and v.
void attention_gradient_kernel(Call *call) {
    Job job = {.attention = read_attention(call)};
    const Attention *attention = &job.attention;
    const int64_t n_heads = attention->batch * attention->heads;
    Tensor dy = input_of_shape(call, "dy", attention->type, attention->query_shape);
    job.dy = floats(dy);
    job.y = floats(input_of_shape(call, "y", attention->type, attention->query_shape));
    job.log_totals = input_of_size(call, "log_total", FLOAT32, n_heads * attention->n_queries).data;
    job.d_log_totals =
        optional_input(call, "d_log_total", FLOAT32, n_heads * attention->n_queries).data;
    job.dq = floats(output_over(call, dy, attention->type, attention->query_shape));
    job.dk = floats(output(call, attention->type, attention->key_shape));
    job.dv = floats(output(call, attention->type, attention->key_shape));
    if (attention->heads > attention->key_heads) {
        job.own_dk = temporary(call, n_heads * attention->n_keys * attention->features);
        job.own_dv = temporary(call, n_heads * attention->n_keys * attention->features);
    }
    const int64_t rows = 4 * attention->n_keys + (int64_t)ARRAYS_PER_BAND * BANDS_TOGETHER * BAND;
    run_tasks(call, differentiate_head, &job, n_heads,
              rows * attention->row_floats + (int64_t)2 * KEY_BLOCK * BAND);
    if (job.own_dk) {
        for_each_row(call, sum_group, &job, axes_size(attention->key_shape, 0, 3),
                     attention->features, 0, NULL);
    }
}
