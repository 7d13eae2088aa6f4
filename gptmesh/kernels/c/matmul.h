// c = a b + bias + addend, in float32. Each element is summed in an order that its depth alone
// decides, whatever the threads and caches.
#pragma once

#include "matrix.h"

typedef struct {
    int64_t rows, columns, depth;
    const float *a; // [rows, depth], or its transpose.
    Matrix b;       // [depth, columns], or its transpose.
    bool transpose_a, transpose_b;
    const float *bias;   // [columns], or null.
    const float *addend; // [rows, columns], or null. It may be `c` itself.
    float *c;
} Matmul;

// For many rows, where arithmetic is the limit.
void multiply_blocks(Call *call, const Matmul *matmul);
// For few rows and a transposed `b`, where reading `b` is the limit.
void multiply_few_rows(Call *call, const Matmul *matmul);
