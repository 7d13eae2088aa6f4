// The gated delta rule on whole rows, and on one more token. A task has one head of one row.
#include "delta.h"

enum { ROWS_TOGETHER = 4 };

static void read_row(const void *untyped, int64_t index, float *scratch) {
    const Delta delta = *(const Delta *)untyped;
    const int64_t row = index / delta.heads;
    const int64_t head = index % delta.heads;
    const int64_t first = row * delta.examples.length;
    const int64_t padding = first + real_length(&delta.examples, row);
    Chunk chunk = chunk_in(&delta, &scratch, head);
    float *state = carve(&scratch, delta.state_floats);
    float *stored = delta.state ? delta.state + index * delta.key_width * delta.width : NULL;
    for (int64_t key = 0; stored && key < delta.key_width; key++) {
        load_row(state + key * delta.row_floats, float32s(stored + key * delta.width), delta.width,
                 0);
    }
    for (int64_t begin = first, end = 0; begin < padding; begin = end) {
        end = end_of_example(&delta.examples, begin);
        for (int64_t start = begin; start < end; start += CHUNK) {
            find_updates(&delta, &chunk, start, end, stored || start > begin ? state : NULL);
            find_reads(&delta, &chunk);
            for (int64_t token = 0; token < chunk.count; token++) {
                write_result(&delta, chunk.read + token * delta.row_floats, start + token, head);
            }
            if (stored || start + CHUNK < end) {
                find_next_state(&delta, &chunk, state);
            }
        }
    }
    for (int64_t token = padding; token < first + delta.examples.length; token++) {
        FOR_VECTORS(i, n, delta.width,
                    { put(delta.y, value_index(&delta, token, head) + i, splat(0), n); });
    }
    for (int64_t key = 0; stored && key < delta.key_width; key++) {
        memcpy(stored + key * delta.width, state + key * delta.row_floats,
               delta.width * sizeof(float));
    }
}

// Gives y, which is zero for padding. With a state and `lengths`, the new state follows.
void delta_rule_kernel(Call *call) {
    const bool has_state = has_input(call, "state");
    Delta delta = read_delta(call, has_state);
    REQUIRE(call, !delta.examples.positions, "positions are for a step");
    add_delta_outputs(call, &delta, has_state);
    run_tasks(call, read_row, &delta, delta.examples.batch * delta.heads,
              chunk_floats(&delta) + delta.state_floats);
}

// Adds `count` rows of the state to what q and k find in it.
INLINE void look_up(const float *state, int64_t width, int count, const float *q, const float *k,
                    float *q_state, float *k_state) {
    FOR_VECTORS(i, n, width, {
        Vector by_q = load(q_state + i);
        Vector by_k = load(k_state + i);
        UNROLLED for (int row = 0; row < count; row++) {
            const Vector held = load_some(state + row * width + i, n);
            by_q += held * q[row];
            by_k += held * k[row];
        }
        store(q_state + i, by_q);
        store(k_state + i, by_k);
    });
}

// One pass reads the state from memory. A second updates it in the cache, and fetches the next.
static void step(const void *untyped, int64_t index, float *scratch) {
    const Delta delta = *(const Delta *)untyped;
    const int64_t row = index / delta.heads;
    const int64_t head = index % delta.heads;
    const int64_t width = delta.width;
    const int64_t size = delta.key_width * width;
    float *state = delta.state + index * size;
    float *q = carve(&scratch, delta.key_floats);
    float *k = carve(&scratch, delta.key_floats);
    float *update = carve(&scratch, delta.row_floats);
    float *read = carve(&scratch, delta.row_floats);
    float *k_state = carve(&scratch, delta.row_floats);
    load_unit(&delta, q, delta.q, row, head, delta.query_scale);
    load_unit(&delta, k, delta.k, row, head, 1);
    load_row(update, offset(delta.v, value_index(&delta, row, head)), width, 0);
    memset(read, 0, 2 * delta.row_floats * sizeof(float));
    if (starts_afresh(&delta.examples, row)) {
        memset(state, 0, size * sizeof(float));
    }
    int64_t key = 0;
    for (; key + ROWS_TOGETHER <= delta.key_width; key += ROWS_TOGETHER) {
        look_up(state + key * width, width, ROWS_TOGETHER, q + key, k + key, read, k_state);
    }
    for (; key < delta.key_width; key++) {
        look_up(state + key * width, width, 1, q + key, k + key, read, k_state);
    }
    const Gates gates = gates_of(&delta, row, head);
    const float score = dot(q, k, delta.key_floats);
    for (int64_t at = 0; at < delta.row_floats; at += LANES) {
        const Vector change = (load(update + at) - load(k_state + at) * gates.decay) * gates.rate;
        store(update + at, change);
        store(read + at, load(read + at) * gates.decay + change * score);
    }
    for (key = 0; key < delta.key_width; key++, state += width) {
        const float share = k[key];
        FOR_VECTORS(i, n, width, {
            prefetch_far(state + size + i);
            store_some(state + i, load_some(state + i, n) * gates.decay + load(update + i) * share,
                       n);
        });
    }
    write_result(&delta, read, row, head);
}

// Takes one token of each row, at `positions`. Gives y and the new state.
void delta_step_kernel(Call *call) {
    Delta delta = read_delta(call, true);
    REQUIRE(call, delta.examples.positions, "the input positions is missing");
    add_delta_outputs(call, &delta, true);
    run_tasks(call, step, &delta, delta.examples.batch * delta.heads,
              2 * delta.key_floats + 3 * delta.row_floats);
}
