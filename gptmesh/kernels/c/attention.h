// What the two passes of attention share. They follow FlashAttention, and never hold a whole row
// of scores.
//
// A task has one head. It takes the queries in bands, with a query in each lane, so a softmax
// needs no sums across lanes. Scores are [keys, band], and what belongs to queries is
// [features, band]. Several bands meet each block of keys while that is in the cache.
#pragma once

#include "random.h"
#include "soft_cap.h"
#include "tile.h"

enum {
    BAND_VECTORS = 2,
    BAND = BAND_VECTORS * LANES,
    BANDS_TOGETHER = 128 / BAND,
    KEY_BLOCK = 96,
};

// q is [batch, queries, heads, features], and k and v are [batch, keys, key_heads, features].
typedef struct {
    int64_t batch, n_queries, n_keys, heads, key_heads, features;
    int64_t row_floats; // A head's features in scratch memory, padded with zeros to whole bands.
    Floats q, k, v;
    Shape query_shape, key_shape;
    int type;
    float scale, soft_cap;
    // A query sees the keys that are from `nearest` to `farthest` positions before it.
    int64_t first_query, first_key, nearest, farthest;
    // Or null. In causal attention a key's number is that of the last document that sees it, so
    // those may fall along a row. Otherwise only the document of that number sees it.
    const int32_t *query_documents, *key_documents;
    bool causal;
    Dropout dropout;
    const int32_t *row_numbers, *head_numbers; // For dropout alone.
} Attention;

Attention read_attention(Call *call);

typedef struct {
    int64_t start, count;               // Its queries.
    int64_t first_key, end_key;         // It sees no key outside these.
    int64_t first_unmasked, end_masked; // Every query sees every key from the one to the other.
    int64_t lowest_document;
    Integers documents[BAND_VECTORS];
    Bits noise[BAND_VECTORS];
} Band;

Band make_band(const Attention *attention, int64_t row, int64_t head, int64_t start);

typedef struct {
    int64_t start, count;
} KeyRange;

// The part of the block of keys from `block` that the band may see. The count may be negative.
KeyRange keys_in_block(const Attention *attention, int64_t row, const Band *band, int64_t block);

// One head of a tensor that is shaped like q, or like k.
typedef struct {
    Floats first;
    int64_t stride;
} Head;

INLINE Head query_head(const Attention *attention, Floats x, int64_t row, int64_t head) {
    int64_t stride = attention->heads * attention->features;
    return (Head){offset(x, row * attention->n_queries * stride + head * attention->features),
                  stride};
}

INLINE Head key_head(const Attention *attention, Floats x, int64_t row, int64_t query_head) {
    int64_t stride = attention->key_heads * attention->features;
    int64_t head = query_head / (attention->heads / attention->key_heads);
    return (Head){offset(x, row * attention->n_keys * stride + head * attention->features), stride};
}

// Copies `count` positions from `start`, times `scale`, to [count, row_floats].
void gather_rows(const Attention *attention, Head from, int64_t start, int64_t count, float scale,
                 float *to);
// [BAND, row_floats], of which only `count` rows are there, gives [row_floats, BAND].
void rows_to_lanes(const Attention *attention, const float *from, int64_t count, float *to);
// Writes [row_floats, BAND] to the band's positions.
void scatter_lanes(const Attention *attention, const float *from, const Band *band, Head to);

typedef struct {
    const float *data;
    int64_t row_stride, step_stride;
} Operand;

// c [rows, BAND] = a [rows, depth] times b [depth, BAND], plus c if `adds`. The rows of b and c
// are `stride` apart.
void multiply_band(float *c, Operand a, const float *b, int64_t stride, int64_t rows, int64_t depth,
                   bool adds);

// Writes the capped scores [count, BAND] of the keys from `start`, and HIDDEN for masked ones.
void score_keys(const Attention *attention, int64_t row, const Band *band, const float *queries,
                const float *keys, int64_t start, int64_t count, float *scores);

INLINE Vector kept_weights(const Attention *attention, const Band *band, int vector, int64_t key) {
    uint32_t place = hashed((int32_t)(attention->first_key + key));
    return dropout_mask(attention->dropout, band->noise[vector] + place);
}
