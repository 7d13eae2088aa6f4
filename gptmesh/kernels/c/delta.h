// What the kernels of the gated delta rule share. gptmesh/ops/delta_rule.py has the rule itself.
//
// An example is read in chunks. With S the state before a chunk, and decays left out:
//
//     updates = rate * (V - K S - earlier(K K^T) updates)
//     read    = Q S + visible(Q K^T) updates
//     next S  = S + K^T updates
//
// In scratch memory, rows are padded with zeros to whole bands. Tokens are counted through all the
// rows of the batch.
#pragma once

#include "attention.h"
#include "examples.h"

enum { CHUNK = 32, TOKENS_AHEAD = 8 };

typedef struct {
    Examples examples;
    int64_t heads, key_heads, width, key_width;
    int64_t row_floats, key_floats, state_floats; // In scratch memory.
    Floats q, k, v, z, a, b, y;
    const float *a_log, *dt_bias, *gain;
    float epsilon, query_scale;
    float *state; // [batch, heads, key_width, width], or null.
} Delta;

// Reads all the inputs but the state.
Delta read_delta(Call *call, bool has_state);
// Makes the outputs: y and, if it has a state, the new one.
void add_delta_outputs(Call *call, Delta *delta, bool has_state);

// Where a token's head starts in q and k.
INLINE int64_t key_index(const Delta *delta, int64_t token, int64_t head) {
    return (token * delta->key_heads + head / (delta->heads / delta->key_heads)) * delta->key_width;
}

// The same in v, z and y.
INLINE int64_t value_index(const Delta *delta, int64_t token, int64_t head) {
    return (token * delta->heads + head) * delta->width;
}

// Of two padded rows.
INLINE float dot(const float *x, const float *y, int64_t size) {
    Vector sums[2] = {0};
    for (int64_t at = 0; at < size; at += BAND) {
        sums[0] += load(x + at) * load(y + at);
        sums[1] += load(x + at + LANES) * load(y + at + LANES);
    }
    return sum_lanes(sums[0] + sums[1]);
}

INLINE void scale_row(float *to, const float *from, float factor, int64_t size) {
    for (int64_t at = 0; at < size; at += LANES) {
        store(to + at, load(from + at) * factor);
    }
}

// Copies `width` features to a padded row, and asks for those that lie `ahead` elements further on.
INLINE void load_row(float *to, Floats from, int64_t width, int64_t ahead) {
    store(to + round_up(width, BAND) - LANES, splat(0));
    FOR_VECTORS(i, n, width, {
        prefetch_far(offset(from, ahead + i).data);
        store(to + i, get(from, i, n));
    });
}

// Copies a head of q or k at length `scale`. Gives the factor that this took.
float load_unit(const Delta *delta, float *to, Floats x, int64_t token, int64_t head, float scale);

typedef struct {
    float log_decay, decay, rate;
    float slope; // Of the log of the decay, in a.
} Gates;

Gates gates_of(const Delta *delta, int64_t token, int64_t head);

float inverse_rms(const Delta *delta, const float *read);
// Writes the gated norm of what a token read to y.
void write_result(const Delta *delta, const float *read, int64_t token, int64_t head);

// The decays of a chunk are products, never quotients, so none can overflow.
typedef struct {
    int64_t head, start, count;
    const float *state; // Before it. Null for zeros.
    Gates gates[CHUNK];
    float from_start[CHUNK], q_factors[CHUNK], k_factors[CHUNK];
    // [CHUNK, CHUNK], for a token and one that it sees. `between` is the decay from that one on.
    // It is a factor of `scores`, Q K^T, and of `overlaps`, -K K^T without the diagonal.
    float *between, *scores, *overlaps;
    float *q, *k, *k_at_end, *k_transposed;             // Rows of `key_floats`, but for the last.
    float *q_state, *k_state, *errors, *updates, *read; // Rows of `row_floats`.
} Chunk;

// Takes `size` floats from the front of some scratch memory.
INLINE float *carve(float **scratch, int64_t size) {
    *scratch += size;
    return *scratch - size;
}

// The same for each of an array of pointers' addresses.
#define CARVE_EACH(addresses, scratch, size)                                                       \
    for (size_t index = 0; index < sizeof(addresses) / sizeof *(addresses); index++) {             \
        *(addresses)[index] = carve(scratch, size);                                                \
    }

INLINE int64_t chunk_floats(const Delta *delta) {
    return CHUNK * (3 * CHUNK + 4 * delta->key_floats + 5 * delta->row_floats);
}

Chunk chunk_in(const Delta *delta, float **scratch, int64_t head);
// Finds the updates of the chunk at `start`, in an example that ends at `end`.
void find_updates(const Delta *delta, Chunk *chunk, int64_t start, int64_t end, const float *state);
// After that: what each token reads, and the next state, which may overwrite the chunk's own.
void find_reads(const Delta *delta, Chunk *chunk);
void find_next_state(const Delta *delta, const Chunk *chunk, float *next);

// Multiplies [CHUNK, CHUNK] by `sign` and the decays, and clears what a token does not see.
INLINE void apply_decays(const Chunk *chunk, float *pairs, float sign, bool sees_itself) {
    for (int32_t token = 0; token < chunk->count; token++) {
        UNROLLED for (int32_t first = 0; first < CHUNK; first += LANES) {
            const int64_t at = token * CHUNK + first;
            const Vector decayed = load(pairs + at) * load(chunk->between + at) * sign;
            store(pairs + at,
                  choose(lane_numbers() + first < token + sees_itself, decayed, splat(0)));
        }
    }
}

// c [rows, columns] = a [rows, depth] times b [depth, columns], plus c if `adds`.
void multiply_rows(float *c, Operand a, const float *b, int64_t rows, int64_t depth,
                   int64_t columns, bool adds);
// [rows, columns] gives [columns, stride], with zeros after `rows`.
void transpose_rows(float *to, int64_t stride, const float *from, int64_t rows, int64_t columns);
// Substitution, a token at a time in a `direction` of 1 or -1. A token's row of `sums` gains
// `weights` times the rows of `scaled` so far, and its row of `scaled` is that times its rate.
void substitute(const Delta *delta, const Chunk *chunk, Operand weights, float *sums, float *scaled,
                int64_t direction);
