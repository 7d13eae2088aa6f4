// c = a b + bias + addend. Each function sums an element in an order that its depth alone decides,
// whatever the threads and caches.
#pragma once

#include "matrix.h"

// Memory is fastest with several streams, so a single row reads this many panels together.
enum { ROW_STREAMS = LANES == 16 ? 2 : 4 };

// One side of a product, with an entry for each row or column of the result and each step of a sum.
typedef struct {
    Matrix matrix;
    bool steps_are_lines; // Otherwise the steps go along a line.
} Side;

typedef struct {
    int64_t rows, columns, depth;
    Side a, b;           // `a` is plain.
    bool in_integers;    // Whether `multiply_blocks` rounds both sides to 16-bit integers.
    bool is_symmetric;   // Then `multiply_blocks` leaves out most of what is above the diagonal.
    const float *bias;   // [columns], or null.
    const float *addend; // [rows, columns], or null. It may be `c` itself.
    float *c;
} Matmul;

// For many rows, where arithmetic is the limit. With a null `call`, this thread does it alone, as
// a task may. `workspace` is aligned to a cache line.
void multiply_blocks(Call *call, const Matmul *matmul, float *workspace);
int64_t workspace_floats(Call *call, const Matmul *matmul);
// For a long sum with a small result, where `is_deep` says that this is faster.
bool is_deep(Call *call, const Matmul *matmul);
void multiply_deep(Call *call, const Matmul *matmul);
// For few rows and a packed `b` whose rows are the result's columns, where reading `b` is the
// limit. If that holds integers, `a` is rounded to 16-bit ones.
void multiply_few_rows(Call *call, const Matmul *matmul);
// Notes that a single row is about to read these streams. Helpers that wait then fetch what
// follows.
void look_beyond(const char *start, int64_t stream_bytes);
void stop_looking_ahead(void);
