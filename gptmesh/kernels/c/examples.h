// Where the examples of a tensor [batch, sequence, ...] start and end, for layers with state.
#pragma once

#include "call.h"

// Training may have `documents` [batch, sequence]. With a state, a prefill has `lengths` [batch],
// and a step has `positions` [batch]. The others are null.
typedef struct {
    int64_t batch, length;
    const int32_t *documents, *lengths, *positions;
} Examples;

INLINE Examples read_examples(Call *call, Shape shape, bool has_state) {
    Examples examples = {.batch = shape.axes[0], .length = shape.axes[1]};
    if (!has_state) {
        examples.documents = optional_input(call, "documents", INT32, axes_size(shape, 0, 2)).data;
    } else if (has_input(call, "positions")) {
        REQUIRE(call, examples.length == 1, "a step has more than one position");
        examples.positions = input_of_size(call, "positions", INT32, examples.batch).data;
    } else {
        examples.lengths = input_of_size(call, "lengths", INT32, examples.batch).data;
        for (int64_t row = 0; row < examples.batch; row++) {
            REQUIRE(call, examples.lengths[row] >= 0 && examples.lengths[row] <= examples.length,
                    "a length is outside its row");
        }
    }
    return examples;
}

// Of two tokens of one row, which are counted through all the rows.
INLINE bool in_one_example(const Examples *examples, int64_t token, int64_t other) {
    return !examples->documents || examples->documents[token] == examples->documents[other];
}

// Whether a row's state is another sample's, and is to be read as zeros.
INLINE bool starts_afresh(const Examples *examples, int64_t row) {
    return examples->positions && examples->positions[row] <= 0;
}

// Without the padding.
INLINE int64_t real_length(const Examples *examples, int64_t row) {
    return examples->lengths ? examples->lengths[row] : examples->length;
}

// The token after the last of the example that `token` is in.
INLINE int64_t end_of_example(const Examples *examples, int64_t token) {
    const int64_t row = token / examples->length;
    const int64_t most = row * examples->length + real_length(examples, row);
    int64_t end = token + 1;
    while (end < most && in_one_example(examples, token, end)) {
        end++;
    }
    return end;
}
