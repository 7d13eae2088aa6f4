// Kernels that go through a tensor row by row, and may sum something over all the rows.
#pragma once

#include "call.h"

// `sums` is where the row adds to the sums over rows: arrays of `padded(width)`, one after another.
typedef void (*RowFunction)(const void *job, int64_t row, float *sums);

INLINE int64_t padded(int64_t width) { return round_up(width, CACHE_LINE / sizeof(float)); }

INLINE void accumulate(float *sums, Vector x) { store(sums, load(sums) + x); }

// Runs `function` on each row, and writes `n_sums` totals of `width` floats. A null one is skipped.
// The rows are grouped by their number and width alone, so the sums do not depend on the threads.
void for_each_row(Call *call, RowFunction function, const void *job, int64_t rows, int64_t width,
                  int n_sums, float *const *totals);

// The number of elements in the axes of a row, which are the last `row_axes`.
int64_t row_width(Call *call, Tensor tensor);
