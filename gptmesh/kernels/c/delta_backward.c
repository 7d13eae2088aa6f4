// The gradients of the gated delta rule, from its inputs alone. A task has the heads of one row
// that share a key head. For each example it finds the state before every chunk, and then goes back
// through the chunks.
#include "delta.h"
#include "rows.h"

typedef struct {
    Delta delta;
    Floats dy, dq, dk, dv, dz, da, db;
    // For each row and head: the gain's gradient, padded, and then those of a_log and dt_bias.
    float *sums;
    int64_t sums_per_head;
} Job;

// The gradients of a chunk's fields of the same names.
typedef struct {
    float *scores, *overlaps; // Once the decays are applied: of Q K^T and K K^T.
    float *q, *k, *k_at_end;
    float *read, *updates, *errors; // `read` and `errors` go on to be those of Q S and K S.
    float *state;                   // After the chunk, and then before it.
    float *transposed;              // Room for a state, or for the updates.
    // Of the logs of the decays.
    float *between, from_start[CHUNK];
} Gradients;

INLINE int64_t transposed_floats(const Delta *delta) {
    return delta->row_floats * larger(delta->key_floats, CHUNK);
}

static int64_t gradient_floats(const Delta *delta) {
    return 3 * CHUNK * (CHUNK + delta->key_floats + delta->row_floats) + delta->state_floats +
           transposed_floats(delta);
}

static Gradients gradients_in(const Delta *delta, float **scratch) {
    Gradients d = {0};
    float **squares[] = {&d.scores, &d.overlaps, &d.between};
    float **keys[] = {&d.q, &d.k, &d.k_at_end};
    float **values[] = {&d.read, &d.updates, &d.errors};
    CARVE_EACH(squares, scratch, CHUNK * CHUNK);
    CARVE_EACH(keys, scratch, CHUNK * delta->key_floats);
    CARVE_EACH(values, scratch, CHUNK * delta->row_floats);
    d.state = carve(scratch, delta->state_floats);
    d.transposed = carve(scratch, transposed_floats(delta));
    return d;
}

static void through_gated_norm(const Job *job, const Chunk *chunk, Gradients *d, float *d_gain) {
    const Delta *delta = &job->delta;
    const int64_t ahead = value_index(delta, TOKENS_AHEAD, 0);
    for (int64_t token = 0; token < chunk->count; token++) {
        const int64_t start = value_index(delta, chunk->start + token, chunk->head);
        const float *read = chunk->read + token * delta->row_floats;
        float *d_read = d->read + token * delta->row_floats;
        const float factor = inverse_rms(delta, read);
        load_row(d_read, offset(job->dy, start), delta->width, ahead);
        FOR_VECTORS(i, n, delta->width, {
            prefetch_far(offset(delta->z, start + ahead + i).data);
            const Vector z = get(delta->z, start + i, n);
            const Vector share = sigmoid(z);
            const Vector gain = load_some(delta->gain + i, n);
            const Vector dy = load(d_read + i);
            const Vector along = dy * load(read + i) * factor;
            put(job->dz, start + i, along * gain * (share + z * share * (1 - share)), n);
            accumulate(d_gain + i, along * z * share);
            store(d_read + i, dy * gain * z * share);
        });
        const float slope =
            dot(d_read, read, delta->row_floats) * factor * factor / (float)delta->width;
        for (int64_t at = 0; at < delta->row_floats; at += LANES) {
            store(d_read + at, (load(d_read + at) - load(read + at) * slope) * factor);
        }
    }
}

// Writes the gradients of v and b. Without a later chunk, the state after this one has none.
static void through_updates(const Job *job, const Chunk *chunk, Gradients *d, bool is_last) {
    const Delta *delta = &job->delta;
    const int64_t count = chunk->count;
    const int64_t width = delta->row_floats;
    multiply_rows(d->updates, (Operand){chunk->scores, 1, CHUNK}, d->read, count, count, width,
                  false);
    if (!is_last) {
        multiply_rows(d->updates, (Operand){chunk->k_at_end, delta->key_floats, 1}, d->state, count,
                      delta->key_width, width, true);
    }
    substitute(delta, chunk, (Operand){chunk->overlaps, 1, CHUNK}, d->updates, d->errors, -1);
    for (int64_t token = 0; token < count; token++) {
        const float rate = chunk->gates[token].rate;
        const float d_rate = dot(d->updates + token * width, chunk->errors + token * width, width);
        put(job->db, (chunk->start + token) * delta->heads + chunk->head,
            splat(d_rate * rate * (1 - rate)), 1);
        copy_floats(offset(job->dv, value_index(delta, chunk->start + token, chunk->head)),
                    float32s(d->errors + token * width), delta->width);
    }
}

static void through_pairs(const Delta *delta, const Chunk *chunk, Gradients *d) {
    const int64_t count = chunk->count;
    const int64_t width = delta->row_floats;
    const int64_t key_floats = delta->key_floats;
    transpose_rows(d->transposed, CHUNK, chunk->updates, count, width);
    multiply_rows(d->scores, (Operand){d->read, width, 1}, d->transposed, count, delta->width,
                  CHUNK, false);
    multiply_rows(d->overlaps, (Operand){d->errors, width, 1}, d->transposed, count, delta->width,
                  CHUNK, false);
    for (int64_t at = 0; at < count * CHUNK; at += LANES) {
        store(d->between + at, load(d->scores + at) * load(chunk->scores + at) +
                                   load(d->overlaps + at) * load(chunk->overlaps + at));
    }
    apply_decays(chunk, d->scores, 1, true);
    apply_decays(chunk, d->overlaps, -1, false);
    multiply_rows(d->q, (Operand){d->scores, CHUNK, 1}, chunk->k, count, count, key_floats, false);
    multiply_rows(d->k, (Operand){d->scores, 1, CHUNK}, chunk->q, count, count, key_floats, false);
    // Both sides of K K^T are the keys.
    transpose_rows(d->scores, CHUNK, d->overlaps, count, CHUNK);
    for (int64_t at = 0; at < count * CHUNK; at += LANES) {
        accumulate(d->overlaps + at, load(d->scores + at));
    }
    multiply_rows(d->k, (Operand){d->overlaps, CHUNK, 1}, chunk->k, count, count, key_floats, true);
}

// What the keys owe to the state after the chunk.
static void through_next_state(const Delta *delta, const Chunk *chunk, Gradients *d) {
    const int64_t last = (chunk->count - 1) * CHUNK;
    const int64_t size = delta->key_floats;
    transpose_rows(d->transposed, size, d->state, delta->key_width, delta->row_floats);
    multiply_rows(d->k_at_end, (Operand){chunk->updates, delta->row_floats, 1}, d->transposed,
                  chunk->count, delta->width, size, false);
    for (int64_t token = 0; token < chunk->count; token++) {
        const float *d_at_end = d->k_at_end + token * size;
        d->between[last + token] += dot(d_at_end, chunk->k_at_end + token * size, size);
        for (int64_t at = 0; at < size; at += LANES) {
            accumulate(d->k + token * size + at,
                       load(d_at_end + at) * chunk->between[last + token]);
        }
    }
}

static void through_state(const Delta *delta, const Chunk *chunk, Gradients *d, bool is_last) {
    const int64_t count = chunk->count;
    const int64_t width = delta->row_floats;
    const int64_t key_floats = delta->key_floats;
    for (int64_t token = 0, at = 0; token < count; token++, at += width) {
        scale_row(d->read + at, d->read + at, chunk->from_start[token], width);
        scale_row(d->errors + at, d->errors + at, -chunk->from_start[token], width);
        d->from_start[token] = dot(d->read + at, chunk->q_state + at, width) +
                               dot(d->errors + at, chunk->k_state + at, width);
    }
    transpose_rows(d->transposed, key_floats, chunk->state, delta->key_width, width);
    multiply_rows(d->q, (Operand){d->read, width, 1}, d->transposed, count, delta->width,
                  key_floats, true);
    multiply_rows(d->k, (Operand){d->errors, width, 1}, d->transposed, count, delta->width,
                  key_floats, true);
    if (!is_last) {
        scale_row(d->state, d->state, chunk->from_start[count - 1], delta->state_floats);
        d->from_start[count - 1] += dot(d->state, chunk->state, delta->state_floats);
    }
    multiply_rows(d->state, (Operand){chunk->q, 1, key_floats}, d->read, delta->key_width, count,
                  width, !is_last);
    multiply_rows(d->state, (Operand){chunk->k, 1, key_floats}, d->errors, delta->key_width, count,
                  width, true);
}

// A token's decay is a factor of every span that starts before it and ends at it or later.
static void through_decays(const Job *job, const Chunk *chunk, const Gradients *d, float *sums) {
    Vector from_each[CHUNK / LANES] = {0};
    float from_start = 0;
    for (int32_t token = (int32_t)chunk->count - 1; token >= 0; token--) {
        Vector spans = splat(0);
        UNROLLED for (int32_t part = 0; part < CHUNK / LANES; part++) {
            from_each[part] += load(d->between + token * CHUNK + part * LANES);
            spans += choose(lane_numbers() + part * LANES < token, from_each[part], splat(0));
        }
        from_start += chunk->state ? d->from_start[token] : 0;
        const float d_log_decay = from_start + sum_lanes(spans);
        const float da = d_log_decay * chunk->gates[token].slope;
        put(job->da, (chunk->start + token) * job->delta.heads + chunk->head, splat(da), 1);
        sums[0] += d_log_decay * chunk->gates[token].log_decay;
        sums[1] += da;
    }
}

// Undoes `load_unit`. The heads that share a key head add up their gradients.
static void through_unit(const Delta *delta, const Chunk *chunk, Floats dx, const float *d_unit,
                         const float *unit, const float *factors, float scale) {
    const bool adds = chunk->head % (delta->heads / delta->key_heads) > 0;
    const int64_t ahead = key_index(delta, TOKENS_AHEAD, 0);
    for (int64_t token = 0; token < chunk->count; token++) {
        const Floats to = offset(dx, key_index(delta, chunk->start + token, chunk->head));
        const float along = dot(d_unit, unit, delta->key_floats) / (scale * scale);
        FOR_VECTORS(i, n, delta->key_width, {
            prefetch_far(offset(to, ahead + i).data);
            const Vector own = (load(d_unit + i) - load(unit + i) * along) * factors[token];
            put(to, i, adds ? own + get(to, i, n) : own, n);
        });
        d_unit += delta->key_floats;
        unit += delta->key_floats;
    }
}

static void through_example(const Job *job, int64_t head, int64_t begin, int64_t end,
                            float *scratch) {
    const Delta *delta = &job->delta;
    Chunk chunk = chunk_in(delta, &scratch, head);
    Gradients d = gradients_in(delta, &scratch);
    float *sums =
        job->sums + (begin / delta->examples.length * delta->heads + head) * job->sums_per_head;
    // The rest of the scratch memory holds the state after each chunk but the last.
    const int64_t last = (end - begin - 1) / CHUNK;
    for (int64_t index = 0; index < last; index++) {
        float *after = scratch + index * delta->state_floats;
        find_updates(delta, &chunk, begin + index * CHUNK, end,
                     index ? after - delta->state_floats : NULL);
        find_next_state(delta, &chunk, after);
    }
    for (int64_t index = last; index >= 0; index--) {
        const float *before = index ? scratch + (index - 1) * delta->state_floats : NULL;
        find_updates(delta, &chunk, begin + index * CHUNK, end, before);
        find_reads(delta, &chunk);
        through_gated_norm(job, &chunk, &d, sums);
        through_updates(job, &chunk, &d, index == last);
        through_pairs(delta, &chunk, &d);
        if (index < last) {
            through_next_state(delta, &chunk, &d);
        }
        if (before) {
            through_state(delta, &chunk, &d, index == last);
        }
        through_decays(job, &chunk, &d, sums + padded(delta->width));
        through_unit(delta, &chunk, job->dq, d.q, chunk.q, chunk.q_factors, delta->query_scale);
        through_unit(delta, &chunk, job->dk, d.k, chunk.k, chunk.k_factors, 1);
    }
}

static void through_row(const void *untyped, int64_t index, float *scratch) {
    const Job job = *(const Job *)untyped;
    const Examples *examples = &job.delta.examples;
    const int64_t group = job.delta.heads / job.delta.key_heads;
    const int64_t first_head = index % job.delta.key_heads * group;
    const int64_t first = index / job.delta.key_heads * examples->length;
    for (int64_t begin = first, end = 0; begin < first + examples->length; begin = end) {
        end = end_of_example(examples, begin);
        for (int64_t head = first_head; head < first_head + group; head++) {
            through_example(&job, head, begin, end, scratch);
        }
    }
}

static void add_weight_gradients(Call *call, const Job *job) {
    const Delta *delta = &job->delta;
    float *d_a_log = output(call, FLOAT32, SHAPE(delta->heads)).data;
    float *d_dt_bias = output(call, FLOAT32, SHAPE(delta->heads)).data;
    float *d_gain = output(call, FLOAT32, SHAPE(delta->width)).data;
    memset(d_a_log, 0, delta->heads * sizeof(float));
    memset(d_dt_bias, 0, delta->heads * sizeof(float));
    memset(d_gain, 0, delta->width * sizeof(float));
    for (int64_t index = 0; index < delta->examples.batch * delta->heads; index++) {
        const float *sums = job->sums + index * job->sums_per_head;
        FOR_VECTORS(i, n, delta->width,
                    { store_some(d_gain + i, load_some(d_gain + i, n) + load(sums + i), n); });
        d_a_log[index % delta->heads] += sums[padded(delta->width)];
        d_dt_bias[index % delta->heads] += sums[padded(delta->width) + 1];
    }
}

// Gives the gradients of q, k, v, z, a and b. Those of a_log, dt_bias and the gain follow, if they
// are asked for.
void delta_rule_gradient_kernel(Call *call) {
    Job job = {.delta = read_delta(call, false)};
    const Delta *delta = &job.delta;
    Tensor v = input(call, "v", ACTIVATIONS);
    job.dy = floats(input_of_shape(call, "dy", v.type, v.shape));
    const char *names[] = {"q", "k", "v", "z", "a", "b"};
    Floats *results[] = {&job.dq, &job.dk, &job.dv, &job.dz, &job.da, &job.db};
    for (int index = 0; index < 6; index++) {
        Tensor x = input(call, names[index], v.type);
        const bool is_read_again = index < 2 && delta->key_heads < delta->heads;
        *results[index] =
            floats(output_over(call, is_read_again ? (Tensor){0} : x, x.type, x.shape));
    }
    job.sums_per_head = padded(delta->width) + padded(2);
    const int64_t n_sums = delta->examples.batch * delta->heads * job.sums_per_head;
    job.sums = memset(temporary(call, n_sums), 0, n_sums * sizeof(float));
    const int64_t states = (delta->examples.length - 1) / CHUNK * delta->state_floats;
    run_tasks(call, through_row, &job, delta->examples.batch * delta->key_heads,
              chunk_floats(delta) + gradient_floats(delta) + states);
    if (wants_output(call)) {
        add_weight_gradients(call, &job);
    }
}
