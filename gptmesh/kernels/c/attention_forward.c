// Attention's forward pass. Of the weights, it keeps only each query's log-sum-exp.
#include "attention.h"

typedef struct {
    Attention attention;
    Floats output;
    float *log_totals; // [batch, heads, queries]
} Job;

// A softmax over the keys so far.
typedef struct {
    Band band;
    Vector top[BAND_VECTORS], total[BAND_VECTORS];
    float *queries, *mixed;
} Running;

// Turns scores into weights, and brings what was summed before to the same scale.
static void weigh(const Attention *attention, Running *running, int64_t start, int64_t count,
                  float *scores) {
    Vector top[BAND_VECTORS];
    memcpy(top, running->top, sizeof top);
    for (int64_t key = 0; key < count; key++) {
        UNROLLED for (int64_t vector = 0; vector < BAND_VECTORS; vector++) {
            top[vector] = at_least(load(scores + key * BAND + vector * LANES), top[vector]);
        }
    }
    for (int64_t vector = 0; vector < BAND_VECTORS; vector++) {
        const Vector fading = exponential(running->top[vector] - top[vector]);
        Vector total = splat(0);
        for (int64_t key = 0; key < count; key++) {
            float *at = scores + key * BAND + vector * LANES;
            Vector weight = exponential(load(at) - top[vector]);
            total += weight;
            if (attention->row_numbers) {
                weight *= kept_weights(attention, &running->band, (int)vector, start + key);
            }
            store(at, weight);
        }
        running->top[vector] = top[vector];
        running->total[vector] = running->total[vector] * fading + total;
        if (start > running->band.first_key) {
            for (int64_t feature = 0; feature < attention->features; feature++) {
                float *at = running->mixed + feature * BAND + vector * LANES;
                store(at, load(at) * fading);
            }
        }
    }
}

static void finish(const Job *job, int64_t row, int64_t head, Running *running) {
    const Attention *attention = &job->attention;
    const Band *band = &running->band;
    for (int64_t vector = 0; vector < BAND_VECTORS; vector++) {
        // Where the keys are split among devices, a query may see none of this one's.
        const Integers sees_none = running->total[vector] == 0;
        const Vector share = 1 / running->total[vector];
        for (int64_t feature = 0; feature < attention->features; feature++) {
            float *at = running->mixed + feature * BAND + vector * LANES;
            store(at, choose(sees_none, splat(0), load(at) * share));
        }
    }
    scatter_lanes(attention, running->mixed, band, query_head(attention, job->output, row, head));
    float *log_totals = job->log_totals + (row * attention->heads + head) * attention->n_queries;
    for (int64_t query = 0; query < band->count; query++) {
        float top = running->top[query / LANES][query % LANES];
        float total = running->total[query / LANES][query % LANES];
        log_totals[band->start + query] = total == 0 ? HIDDEN : top + logf(total);
    }
}

static void attend_head(const void *untyped, int64_t index, float *scratch) {
    const Job *job = untyped;
    const Attention *attention = &job->attention;
    const int64_t row = index / attention->heads;
    const int64_t head = index % attention->heads;
    const int64_t width = attention->row_floats;
    float *keys = scratch;
    float *values = keys + attention->n_keys * width;
    float *scores = values + attention->n_keys * width;
    float *rows = scores + (int64_t)KEY_BLOCK * BAND;
    // Much of a KV cache may lie after the queries, or before their window.
    const int64_t level = attention->first_query - attention->first_key;
    const int64_t oldest = smaller(attention->n_keys, larger(0, level - attention->farthest));
    const int64_t n_seen =
        smaller(attention->n_keys, level + attention->n_queries - attention->nearest) - oldest;
    gather_rows(attention, key_head(attention, attention->k, row, head), oldest, n_seen, 1,
                keys + oldest * width);
    gather_rows(attention, key_head(attention, attention->v, row, head), oldest, n_seen, 1,
                values + oldest * width);
    for (int64_t first = 0; first < attention->n_queries; first += (int64_t)BANDS_TOGETHER * BAND) {
        Running bands[BANDS_TOGETHER];
        const int64_t n_bands =
            smaller(BANDS_TOGETHER, divide_up(attention->n_queries - first, BAND));
        int64_t first_key = attention->n_keys;
        int64_t end_key = 0;
        for (int64_t number = 0; number < n_bands; number++) {
            Running *own = &bands[number];
            own->band = make_band(attention, row, head, first + number * BAND);
            own->queries = rows + (1 + 2 * number) * BAND * width;
            own->mixed = own->queries + BAND * width;
            for (int vector = 0; vector < BAND_VECTORS; vector++) {
                // Above HIDDEN, so that a hidden key has no weight even before one is seen.
                own->top[vector] = splat(HIDDEN / 2);
                own->total[vector] = splat(0);
            }
            gather_rows(attention, query_head(attention, attention->q, row, head), own->band.start,
                        own->band.count, attention->scale, rows);
            rows_to_lanes(attention, rows, own->band.count, own->queries);
            first_key = smaller(first_key, own->band.first_key);
            end_key = larger(end_key, own->band.end_key);
        }
        for (int64_t block = first_key; block < end_key; block += KEY_BLOCK) {
            for (Running *own = bands; own < bands + n_bands; own++) {
                const KeyRange seen = keys_in_block(attention, row, &own->band, block);
                const int64_t start = seen.start;
                const int64_t count = seen.count;
                if (count > 0) {
                    score_keys(attention, row, &own->band, own->queries, keys, start, count,
                               scores);
                    weigh(attention, own, start, count, scores);
                    multiply_band(own->mixed, (Operand){values + start * width, 1, width}, scores,
                                  BAND, attention->features, count, start > own->band.first_key);
                }
            }
        }
        for (Running *own = bands; own < bands + n_bands; own++) {
            finish(job, row, head, own);
        }
    }
}

// Gives the mixed values, shaped like q, and each query's log-sum-exp.
void attention_kernel(Call *call) {
    Job job = {.attention = read_attention(call)};
    const Attention *attention = &job.attention;
    job.output = floats(output(call, attention->type, attention->query_shape));
    job.log_totals =
        output(call, FLOAT32, SHAPE(attention->batch, attention->heads, attention->n_queries)).data;
    const int64_t rows = 2 * attention->n_keys + (int64_t)(1 + 2 * BANDS_TOGETHER) * BAND;
    run_tasks(call, attend_head, &job, attention->batch * attention->heads,
              rows * attention->row_floats + (int64_t)KEY_BLOCK * BAND);
}
