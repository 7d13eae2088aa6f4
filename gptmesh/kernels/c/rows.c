#include "rows.h"

enum { ELEMENTS_PER_TASK = 8192, FEWEST_ROWS_PER_SUM = 32, MOST_PARTIAL_SUMS = 128 };

typedef struct {
    RowFunction function;
    const void *job;
    int64_t rows, rows_per_task;
    float *sums;
    int64_t sums_per_task;
} Rows;

static void run_rows(const void *untyped, int64_t index, float *scratch) {
    (void)scratch;
    const Rows *rows = untyped;
    float *sums = NULL;
    if (rows->sums) {
        sums = rows->sums + index * rows->sums_per_task;
        memset(sums, 0, rows->sums_per_task * sizeof(float));
    }
    int64_t end = smaller((index + 1) * rows->rows_per_task, rows->rows);
    for (int64_t row = index * rows->rows_per_task; row < end; row++) {
        rows->function(rows->job, row, sums);
    }
}

void for_each_row(Call *call, RowFunction function, const void *job, int64_t rows, int64_t width,
                  int n_sums, float *const *totals) {
    Rows all = {function, job, rows, divide_up(ELEMENTS_PER_TASK, width), NULL, 0};
    if (n_sums > 0) {
        int64_t fewest = larger(FEWEST_ROWS_PER_SUM, divide_up(rows, MOST_PARTIAL_SUMS));
        all.rows_per_task = larger(all.rows_per_task, fewest);
        all.sums_per_task = n_sums * padded(width);
        all.sums = temporary(call, divide_up(rows, all.rows_per_task) * all.sums_per_task);
    }
    const int64_t n_tasks = divide_up(rows, all.rows_per_task);
    run_tasks(call, run_rows, &all, n_tasks, 0);
    if (!all.sums) {
        return;
    }
    for (int64_t task = 1; task < n_tasks; task++) {
        for (int64_t at = 0; at < all.sums_per_task; at += LANES) {
            accumulate(all.sums + at, load(all.sums + task * all.sums_per_task + at));
        }
    }
    for (int index = 0; index < n_sums; index++) {
        if (totals[index]) {
            memcpy(totals[index], all.sums + index * padded(width), width * sizeof(float));
        }
    }
}

int64_t row_width(Call *call, Tensor tensor) {
    int rank = tensor.shape.rank;
    return axes_size(tensor.shape, rank - (int)integer_setting(call, "row_axes", 0, rank), rank);
}
