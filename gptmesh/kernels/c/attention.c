// The parts that both passes of attention are made of.
#include "attention.h"

enum { TILE_ROWS = REGISTERS == 32 ? 8 : 6, ROWS_AHEAD = 8 };

// The first of a tensor of consecutive indices.
static int64_t first_index(Call *call, const char *name, int64_t count) {
    const int32_t *indices = input_of_size(call, name, INT32, count).data;
    for (int64_t index = 0; index < count; index++) {
        REQUIRE(call, indices[index] >= 0 && indices[index] == indices[0] + index,
                "%s are not consecutive", name);
    }
    return indices[0];
}

Attention read_attention(Call *call) {
    Tensor q = input_of_rank(call, "q", ACTIVATIONS, 4);
    Tensor k = input_of_rank(call, "k", q.type, 4);
    Attention job = {.batch = q.shape.axes[0],
                     .n_queries = q.shape.axes[1],
                     .n_keys = k.shape.axes[1],
                     .heads = q.shape.axes[2],
                     .key_heads = k.shape.axes[2],
                     .features = q.shape.axes[3],
                     .row_floats = round_up(q.shape.axes[3], BAND),
                     .q = floats(q),
                     .k = floats(k),
                     .v = floats(input_of_shape(call, "v", q.type, k.shape)),
                     .query_shape = q.shape,
                     .key_shape = k.shape,
                     .type = q.type,
                     .scale = (float)setting(call, "scale"),
                     .soft_cap = read_soft_cap(call),
                     .dropout = read_dropout(call)};
    REQUIRE(call, k.shape.axes[0] == job.batch && k.shape.axes[3] == job.features,
            "q and k differ in batch or features");
    REQUIRE(call, job.heads % job.key_heads == 0, "the heads of k do not divide those of q");
    job.first_query = first_index(call, "query_indices", job.n_queries);
    job.first_key = first_index(call, "key_indices", job.n_keys);
    int64_t window = integer_setting(call, "window", 0, INT64_C(1) << 53);
    job.farthest = window > 0 ? window - 1 : INT64_C(1) << 53;
    job.causal = integer_setting(call, "causal", 0, 1);
    job.nearest = job.causal ? 0 : -job.farthest;
    if (has_input(call, "query_documents")) {
        Shape shape = SHAPE(job.batch, job.n_queries);
        job.query_documents = input_of_shape(call, "query_documents", INT32, shape).data;
        shape.axes[1] = job.n_keys;
        job.key_documents = input_of_shape(call, "key_documents", INT32, shape).data;
    }
    if (job.dropout.threshold > 0) {
        job.row_numbers = input_of_size(call, "row_numbers", INT32, job.batch).data;
        job.head_numbers = input_of_size(call, "head_numbers", INT32, job.heads).data;
    }
    return job;
}

// Leaves out the keys at either end that none of the band's documents sees.
static void keep_to_documents(const Attention *attention, int64_t row, Band *band) {
    const int32_t *own = attention->query_documents + row * attention->n_queries + band->start;
    const int32_t *keys = attention->key_documents + row * attention->n_keys;
    int64_t lowest = own[0];
    int64_t highest = own[0];
    for (int64_t query = 0; query < BAND; query++) {
        int32_t document = own[smaller(query, band->count - 1)];
        band->documents[query / LANES][query % LANES] = document;
        lowest = smaller(lowest, document);
        highest = larger(highest, document);
    }
    while (band->first_key < band->end_key && keys[band->first_key] < lowest) {
        band->first_key++;
    }
    while (!attention->causal && band->first_key < band->end_key &&
           keys[band->end_key - 1] > highest) {
        band->end_key--;
    }
    band->lowest_document = lowest;
    band->end_masked = band->first_unmasked;
}

Band make_band(const Attention *attention, int64_t row, int64_t head, int64_t start) {
    Band band = {.start = start, .count = larger(0, smaller(BAND, attention->n_queries - start))};
    if (band.count == 0) {
        return band;
    }
    const int64_t level = attention->first_query + start - attention->first_key;
    band.first_key = larger(0, level - attention->farthest);
    band.end_key = smaller(attention->n_keys, level + band.count - attention->nearest);
    band.first_unmasked = level + BAND - 1 - attention->farthest;
    band.end_masked = level + 1 - attention->nearest;
    if (attention->query_documents) {
        keep_to_documents(attention, row, &band);
    }
    if (attention->row_numbers) {
        uint32_t state = absorb(attention->dropout.state, attention->row_numbers[row]);
        state = absorb(state, attention->head_numbers[head]);
        for (int64_t query = 0; query < BAND; query++) {
            int32_t place = (int32_t)(attention->first_query + start + query);
            band.noise[query / LANES][query % LANES] = absorb(state, place);
        }
    }
    return band;
}

KeyRange keys_in_block(const Attention *attention, int64_t row, const Band *band, int64_t block) {
    int64_t start = larger(block, band->first_key);
    int64_t end = smaller(block + KEY_BLOCK, band->end_key);
    if (attention->key_documents) {
        // Other documents may lie between a shared beginning and the band's own keys.
        const int32_t *keys = attention->key_documents + row * attention->n_keys;
        while (start < end && keys[start] < band->lowest_document) {
            start++;
        }
        while (start < end && keys[end - 1] < band->lowest_document) {
            end--;
        }
    }
    return (KeyRange){start, end - start};
}

void gather_rows(const Attention *attention, Head from, int64_t start, int64_t count, float scale,
                 float *to) {
    const int64_t features = attention->features;
    const int64_t width = attention->row_floats;
    for (int64_t position = start; position < start + count; position++, to += width) {
        const Floats row = offset(from.first, position * from.stride);
        FOR_VECTORS(i, n, features, {
            prefetch_far(offset(row, ROWS_AHEAD * from.stride + i).data);
            store(to + i, get(row, i, n) * scale);
        });
        for (int64_t at = round_up(features, LANES); at < width; at += LANES) {
            store(to + at, splat(0));
        }
    }
}

void rows_to_lanes(const Attention *attention, const float *from, int64_t count, float *to) {
    const int64_t width = attention->row_floats;
    for (int64_t query = 0; query < BAND; query += LANES) {
        for (int64_t feature = 0; feature < width; feature += LANES) {
            Vector square[LANES];
            UNROLLED for (int64_t lane = 0; lane < LANES; lane++) {
                int64_t row = query + lane;
                square[lane] = row < count ? load(from + row * width + feature) : splat(0);
            }
            transpose(square);
            UNROLLED for (int64_t lane = 0; lane < LANES; lane++) {
                store(to + (feature + lane) * BAND + query, square[lane]);
            }
        }
    }
}

void scatter_lanes(const Attention *attention, const float *from, const Band *band, Head to) {
    const int64_t count = band->count;
    for (int64_t query = 0; query < count; query += LANES) {
        const Floats first = offset(to.first, (band->start + query) * to.stride);
        FOR_VECTORS(i, n, attention->features, {
            Vector square[LANES];
            UNROLLED for (int64_t lane = 0; lane < LANES; lane++) {
                square[lane] = load(from + (i + lane) * BAND + query);
            }
            transpose(square);
            UNROLLED for (int64_t lane = 0; lane < LANES; lane++) {
                if (query + lane < count) {
                    put(first, lane * to.stride + i, square[lane], n);
                }
            }
        });
    }
}

INLINE void multiply_tile(float *c, Operand a, const float *b, int64_t stride, int rows,
                          int64_t depth, bool adds) {
    Tile tile;
    clear_tile(&tile, rows, BAND_VECTORS);
    _Pragma("GCC unroll 2") for (int64_t step = 0; step < depth; step++) {
        add_outer_product(&tile, rows, BAND_VECTORS, a.data, a.row_stride, b);
        a.data += a.step_stride;
        b += stride;
    }
    if (adds) {
        FOR_TILE (row, rows, vector, BAND_VECTORS) {
            tile.sums[row][vector] += load(c + row * stride + vector * LANES);
        }
    }
    FOR_TILE (row, rows, vector, BAND_VECTORS) {
        store(c + row * stride + vector * LANES, tile.sums[row][vector]);
    }
}

INLINE void multiply_tiles(float *c, Operand a, const float *b, int64_t stride, int64_t rows,
                           int64_t depth, bool adds) {
    const int sizes[] = {TILE_ROWS, 4, 1};
    UNROLLED for (int index = 0; index < 3; index++) {
        for (; rows >= sizes[index]; rows -= sizes[index]) {
            multiply_tile(c, a, b, stride, sizes[index], depth, adds);
            c += sizes[index] * stride;
            a.data += sizes[index] * a.row_stride;
        }
    }
}

// A constant stride between the rows of `a` frees registers and instructions, so the usual ones
// have their own copies.
void multiply_band(float *c, Operand a, const float *b, int64_t stride, int64_t rows, int64_t depth,
                   bool adds) {
    const int64_t usual[] = {1, BAND, 64, 128};
    UNROLLED for (int index = 0; index < 4; index++) {
        if (a.row_stride == usual[index]) {
            Operand known = {a.data, usual[index], a.step_stride};
            multiply_tiles(c, known, b, stride, rows, depth, adds);
            return;
        }
    }
    multiply_tiles(c, a, b, stride, rows, depth, adds);
}

void score_keys(const Attention *attention, int64_t row, const Band *band, const float *queries,
                const float *keys, int64_t start, int64_t count, float *scores) {
    const int64_t width = attention->row_floats;
    multiply_band(scores, (Operand){keys + start * width, width, 1}, queries, BAND, count,
                  attention->features, false);
    const float cap = attention->soft_cap;
    for (int64_t at = 0; cap > 0 && at < count * BAND; at += LANES) {
        store(scores + at, soft_capped(load(scores + at), cap));
    }
    if (start >= band->first_unmasked && start + count <= band->end_masked) {
        return;
    }
    const int64_t level = attention->first_query + band->start - attention->first_key;
    for (int64_t key = start; key < start + count; key++, scores += BAND) {
        if (key >= band->first_unmasked && key < band->end_masked) {
            continue;
        }
        // The band's queries that are near enough to see this key.
        int32_t first = (int32_t)smaller(BAND, larger(0, key - level + attention->nearest));
        int32_t last = (int32_t)smaller(BAND, larger(-1, key - level + attention->farthest));
        UNROLLED for (int64_t vector = 0; vector < BAND_VECTORS; vector++) {
            Integers query = lane_numbers() + (int32_t)(vector * LANES);
            Integers visible = (query >= first) & (query <= last);
            if (attention->key_documents) {
                int32_t document = attention->key_documents[row * attention->n_keys + key];
                const Integers own = band->documents[vector];
                visible &= attention->causal ? own <= document : own == document;
            }
            float *at = scores + vector * LANES;
            store(at, choose(visible, load(at), splat(HIDDEN)));
        }
    }
}
