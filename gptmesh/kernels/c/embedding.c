// Looking up rows of a table, of which this device may hold only a range.
#include "matrix.h"
#include "rows.h"

enum { MOST_BANDS = 16 };

typedef struct {
    const int32_t *ids;
    int64_t n_ids, first_row, n_rows, width;
    Matrix table;
    const float *dy, *addend;
    float *result;
} Lookup;

// `rows` numbers the rows that are here. An id must lie below `n_rows`, those of the whole table.
static Lookup read_ids(Call *call, Tensor ids) {
    Tensor rows = input_of_rank(call, "rows", INT32, 1);
    Lookup job = {.ids = ids.data,
                  .n_ids = ids.size,
                  .first_row = *(const int32_t *)rows.data,
                  .n_rows = rows.size};
    const int64_t limit = integer_setting(call, "n_rows", 1, INT32_MAX);
    for (int64_t index = 0; index < job.n_ids; index++) {
        REQUIRE(call, job.ids[index] >= 0 && job.ids[index] < limit,
                "id %d is outside a table of %lld rows", job.ids[index], (long long)limit);
    }
    return job;
}

static void look_up_row(const void *untyped, int64_t index, float *sums) {
    (void)sums;
    const Lookup *job = untyped;
    float *result = job->result + index * job->width;
    int64_t row = job->ids[index] - job->first_row;
    if (row >= 0 && row < job->n_rows) {
        copy_rows(float32s(result), job->table, row, 1);
    } else {
        memset(result, 0, job->width * sizeof(float));
    }
}

// Gives zeros for the ids whose rows lie on other devices.
void lookup_kernel(Call *call) {
    Tensor ids = input(call, "ids", INT32);
    Lookup job = read_ids(call, ids);
    job.table = matrix_input(call, "table");
    job.width = job.table.columns;
    REQUIRE(call, job.table.rows == job.n_rows, "rows does not number the table's rows");
    REQUIRE(call, ids.shape.rank < MOST_AXES, "ids has too many axes");
    Shape shape = ids.shape;
    shape.axes[shape.rank++] = job.width;
    job.result = output(call, FLOAT32, shape).data;
    for_each_row(call, look_up_row, &job, job.n_ids, job.width, 0, NULL);
}

// Each task owns a band of the table, so each row gets its terms in order.
static void add_to_band(const void *untyped, int64_t band, float *scratch) {
    (void)scratch;
    const Lookup job = *(const Lookup *)untyped;
    const int64_t start = job.n_rows * band / MOST_BANDS;
    const int64_t end = job.n_rows * (band + 1) / MOST_BANDS;
    const size_t bytes = (end - start) * job.width * sizeof(float);
    if (!job.addend) {
        memset(job.result + start * job.width, 0, bytes);
    } else if (job.addend != job.result) {
        memcpy(job.result + start * job.width, job.addend + start * job.width, bytes);
    }
    for (int64_t index = 0; index < job.n_ids; index++) {
        int64_t row = job.ids[index] - job.first_row;
        if (row >= start && row < end) {
            float *sum = job.result + row * job.width;
            const float *dy = job.dy + index * job.width;
            FOR_VECTORS(i, n, job.width,
                        { store_some(sum + i, load_some(sum + i, n) + load_some(dy + i, n), n); });
        }
    }
}

// The table's gradient, plus any addend.
void lookup_gradient_kernel(Call *call) {
    Tensor ids = input(call, "ids", INT32);
    Lookup job = read_ids(call, ids);
    Tensor dy = input_of_rank(call, "dy", FLOAT32, ids.shape.rank + 1);
    job.dy = dy.data;
    job.width = dy.shape.axes[ids.shape.rank];
    REQUIRE(call, dy.size / job.width == job.n_ids, "dy does not have a row for each id");
    Tensor addend = optional_input(call, "addend", FLOAT32, job.n_rows * job.width);
    job.addend = addend.data;
    job.result = output_over(call, addend, FLOAT32, SHAPE(job.n_rows, job.width)).data;
    run_tasks(call, add_to_band, &job, MOST_BANDS, 0);
}
