// The parts that the kernels of the gated delta rule are made of.
#include "delta.h"

#include <math.h>

enum { SOLVED_TOGETHER = 8 };
static const float LENGTH_EPSILON = 1e-6F;
static const float FORGET = -1e4F; // A log of decay that leaves exactly nothing.

Delta read_delta(Call *call, bool has_state) {
    Tensor q = input_of_rank(call, "q", ACTIVATIONS, 4);
    Tensor v = input_of_rank(call, "v", q.type, 4);
    const Shape gates = leading_axes(v.shape, 3);
    Delta delta = {.examples = read_examples(call, v.shape, has_state),
                   .heads = v.shape.axes[2],
                   .key_heads = q.shape.axes[2],
                   .width = v.shape.axes[3],
                   .key_width = q.shape.axes[3],
                   .row_floats = round_up(v.shape.axes[3], BAND),
                   .key_floats = round_up(q.shape.axes[3], BAND),
                   .q = floats(q),
                   .k = floats(input_of_shape(call, "k", q.type, q.shape)),
                   .v = floats(v),
                   .z = floats(input_of_shape(call, "z", q.type, v.shape)),
                   .a = floats(input_of_shape(call, "a", q.type, gates)),
                   .b = floats(input_of_shape(call, "b", q.type, gates)),
                   .a_log = input_of_size(call, "a_log", FLOAT32, v.shape.axes[2]).data,
                   .dt_bias = input_of_size(call, "dt_bias", FLOAT32, v.shape.axes[2]).data,
                   .gain = input_of_size(call, "gain", FLOAT32, v.shape.axes[3]).data,
                   .epsilon = (float)setting(call, "epsilon"),
                   .query_scale = 1 / sqrtf((float)q.shape.axes[3])};
    REQUIRE(call, q.shape.axes[0] == v.shape.axes[0] && q.shape.axes[1] == v.shape.axes[1],
            "q and v differ in batch or sequence");
    REQUIRE(call, delta.heads % delta.key_heads == 0, "the heads of k do not divide those of v");
    delta.state_floats = delta.key_width * delta.row_floats;
    return delta;
}

void add_delta_outputs(Call *call, Delta *delta, bool has_state) {
    Tensor v = input(call, "v", ACTIVATIONS);
    delta->y = floats(output_over(call, v, v.type, v.shape));
    if (has_state) {
        Shape shape = SHAPE(delta->examples.batch, delta->heads, delta->key_width, delta->width);
        delta->state = output_from(call, input_of_shape(call, "state", FLOAT32, shape)).data;
    }
}

float load_unit(const Delta *delta, float *to, Floats x, int64_t token, int64_t head, float scale) {
    load_row(to, offset(x, key_index(delta, token, head)), delta->key_width,
             key_index(delta, TOKENS_AHEAD, 0));
    const float factor = scale / sqrtf(dot(to, to, delta->key_floats) + LENGTH_EPSILON);
    scale_row(to, to, factor, delta->key_floats);
    return factor;
}

Gates gates_of(const Delta *delta, int64_t token, int64_t head) {
    const float a = get(delta->a, token * delta->heads + head, 1)[0] + delta->dt_bias[head];
    const float b = get(delta->b, token * delta->heads + head, 1)[0];
    const float speed = -expf(delta->a_log[head]);
    const float log_decay = speed * (a > 20 ? a : log1pf(expf(a)));
    const float rate = 1 / (1 + expf(-b));
    if (log_decay < FORGET) {
        return (Gates){FORGET, 0, rate, 0};
    }
    return (Gates){log_decay, expf(log_decay), rate, speed / (1 + expf(-a))};
}

float inverse_rms(const Delta *delta, const float *read) {
    return 1 / sqrtf(dot(read, read, delta->row_floats) / (float)delta->width + delta->epsilon);
}

void write_result(const Delta *delta, const float *read, int64_t token, int64_t head) {
    const float factor = inverse_rms(delta, read);
    const Floats gates = offset(delta->z, value_index(delta, token, head));
    const Floats y = offset(delta->y, value_index(delta, token, head));
    const int64_t ahead = value_index(delta, TOKENS_AHEAD, 0);
    FOR_VECTORS(i, n, delta->width, {
        prefetch_far(offset(gates, ahead + i).data);
        const Vector z = get(gates, i, n);
        put(y, i, load(read + i) * factor * load_some(delta->gain + i, n) * (z * sigmoid(z)), n);
    });
}

void multiply_rows(float *c, Operand a, const float *b, int64_t rows, int64_t depth,
                   int64_t columns, bool adds) {
    for (int64_t at = 0; at < columns; at += BAND) {
        multiply_band(c + at, a, b + at, columns, rows, depth, adds);
    }
}

void transpose_rows(float *to, int64_t stride, const float *from, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < stride; row += LANES) {
        for (int64_t column = 0; column < columns; column += LANES) {
            Vector square[LANES];
            UNROLLED for (int64_t lane = 0; lane < LANES; lane++) {
                const int64_t own = row + lane;
                square[lane] = own < rows ? load(from + own * columns + column) : splat(0);
            }
            transpose(square);
            UNROLLED for (int64_t lane = 0; lane < LANES; lane++) {
                store(to + (column + lane) * stride + row, square[lane]);
            }
        }
    }
}

// `count` tokens from `first` on, whose sums lack only what they owe to one another.
INLINE void substitute_block(const Chunk *chunk, Operand weights, float *sums, float *scaled,
                             int64_t width, int64_t first, int64_t count, int64_t direction) {
    for (int64_t at = 0; at < width; at += LANES) {
        Vector done[SOLVED_TOGETHER] = {0};
        UNROLLED for (int64_t turn = 0; turn < SOLVED_TOGETHER; turn++) {
            if (turn < count) {
                const int64_t token = first + turn * direction;
                const float *own = weights.data + token * weights.row_stride;
                Vector sum = load(sums + token * width + at);
                UNROLLED for (int64_t other = 0; other < turn; other++) {
                    sum += own[(first + other * direction) * weights.step_stride] * done[other];
                }
                done[turn] = sum * chunk->gates[token].rate;
                store(sums + token * width + at, sum);
                store(scaled + token * width + at, done[turn]);
            }
        }
    }
}

void substitute(const Delta *delta, const Chunk *chunk, Operand weights, float *sums, float *scaled,
                int64_t direction) {
    const int64_t width = delta->row_floats;
    for (int64_t n_done = 0; n_done < chunk->count; n_done += SOLVED_TOGETHER) {
        const int64_t count = smaller(SOLVED_TOGETHER, chunk->count - n_done);
        const int64_t lowest = direction > 0 ? n_done : chunk->count - n_done - count;
        const int64_t lowest_done = direction > 0 ? 0 : lowest + count;
        Operand owed = weights;
        owed.data += lowest * weights.row_stride + lowest_done * weights.step_stride;
        multiply_rows(sums + lowest * width, owed, scaled + lowest_done * width, count, n_done,
                      width, true);
        const int64_t first = direction > 0 ? lowest : lowest + count - 1;
        substitute_block(chunk, weights, sums, scaled, width, first, count, direction);
    }
}

Chunk chunk_in(const Delta *delta, float **scratch, int64_t head) {
    Chunk chunk = {.head = head};
    float **squares[] = {&chunk.between, &chunk.scores, &chunk.overlaps};
    float **keys[] = {&chunk.q, &chunk.k, &chunk.k_at_end, &chunk.k_transposed};
    float **values[] = {&chunk.q_state, &chunk.k_state, &chunk.errors, &chunk.updates, &chunk.read};
    CARVE_EACH(squares, scratch, CHUNK * CHUNK);
    CARVE_EACH(keys, scratch, CHUNK * delta->key_floats);
    CARVE_EACH(values, scratch, CHUNK * delta->row_floats);
    return chunk;
}

static void find_decays(const Delta *delta, Chunk *chunk) {
    float from_start = 1;
    Vector between[CHUNK / LANES] = {0};
    for (int32_t token = 0; token < chunk->count; token++) {
        chunk->gates[token] = gates_of(delta, chunk->start + token, chunk->head);
        const float decay = chunk->gates[token].decay;
        chunk->from_start[token] = from_start *= decay;
        UNROLLED for (int32_t part = 0; part < CHUNK / LANES; part++) {
            const Integers is_own = lane_numbers() + part * LANES == token;
            between[part] = choose(is_own, splat(1), between[part] * decay);
            store(chunk->between + token * CHUNK + part * LANES, between[part]);
        }
    }
}

// Multiplies `x`, which is Q or K, by the keys and by the state.
static void meet(const Delta *delta, const Chunk *chunk, const float *x, float *with_keys,
                 float *with_state) {
    const Operand rows = {x, delta->key_floats, 1};
    multiply_rows(with_keys, rows, chunk->k_transposed, chunk->count, delta->key_width, CHUNK,
                  false);
    if (chunk->state) {
        multiply_rows(with_state, rows, chunk->state, chunk->count, delta->key_width,
                      delta->row_floats, false);
    } else {
        memset(with_state, 0, chunk->count * delta->row_floats * sizeof(float));
    }
}

void find_updates(const Delta *delta, Chunk *chunk, int64_t start, int64_t end,
                  const float *state) {
    const int64_t count = smaller(CHUNK, end - start);
    const int64_t width = delta->row_floats;
    chunk->start = start;
    chunk->count = count;
    chunk->state = state;
    find_decays(delta, chunk);
    for (int64_t token = 0; token < count; token++) {
        float *k = chunk->k + token * delta->key_floats;
        chunk->k_factors[token] = load_unit(delta, k, delta->k, start + token, chunk->head, 1);
        scale_row(chunk->k_at_end + token * delta->key_floats, k,
                  chunk->between[(count - 1) * CHUNK + token], delta->key_floats);
    }
    transpose_rows(chunk->k_transposed, CHUNK, chunk->k, count, delta->key_floats);
    meet(delta, chunk, chunk->k, chunk->overlaps, chunk->k_state);
    apply_decays(chunk, chunk->overlaps, -1, false);
    for (int64_t token = 0; token < count; token++) {
        float *error = chunk->errors + token * width;
        load_row(error, offset(delta->v, value_index(delta, start + token, chunk->head)),
                 delta->width, value_index(delta, TOKENS_AHEAD, 0));
        for (int64_t at = 0; at < width; at += LANES) {
            const Vector held = load(chunk->k_state + token * width + at);
            store(error + at, load(error + at) - held * chunk->from_start[token]);
        }
    }
    substitute(delta, chunk, (Operand){chunk->overlaps, CHUNK, 1}, chunk->errors, chunk->updates,
               1);
}

void find_reads(const Delta *delta, Chunk *chunk) {
    const int64_t width = delta->row_floats;
    for (int64_t token = 0; token < chunk->count; token++) {
        chunk->q_factors[token] = load_unit(delta, chunk->q + token * delta->key_floats, delta->q,
                                            chunk->start + token, chunk->head, delta->query_scale);
    }
    meet(delta, chunk, chunk->q, chunk->scores, chunk->q_state);
    apply_decays(chunk, chunk->scores, 1, true);
    for (int64_t token = 0; token < chunk->count; token++) {
        scale_row(chunk->read + token * width, chunk->q_state + token * width,
                  chunk->from_start[token], width);
    }
    multiply_rows(chunk->read, (Operand){chunk->scores, CHUNK, 1}, chunk->updates, chunk->count,
                  chunk->count, width, true);
}

void find_next_state(const Delta *delta, const Chunk *chunk, float *next) {
    if (chunk->state) {
        scale_row(next, chunk->state, chunk->from_start[chunk->count - 1], delta->state_floats);
    }
    multiply_rows(next, (Operand){chunk->k_at_end, 1, delta->key_floats}, chunk->updates,
                  delta->key_width, chunk->count, delta->row_floats, chunk->state != NULL);
}
