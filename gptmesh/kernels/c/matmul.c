// The kernels that multiply by a matrix, or read one out.
#include "matmul.h"

// Up to here, packing the weights would cost more than it saves.
enum { FEW_ROWS = 24, ROWS_PER_TASK = 64 };

Matrix matrix_input(Call *call, const char *name) {
    Tensor tensor = input(call, name, FLOAT32 | UINT8);
    Shape shape = tensor.shape;
    if (tensor.type == FLOAT32) {
        int64_t rows = axes_size(shape, 0, (int)integer_setting(call, "row_axes", 1, shape.rank));
        int64_t columns = tensor.size / rows;
        return (Matrix){tensor.data, AS_FLOAT32, rows, columns, columns * AS_FLOAT32};
    }
    REQUIRE(call, shape.rank == 3, "%s is not packed as [rows, units, bytes]", name);
    int64_t columns = integer_setting(call, "columns", 1, INT32_MAX);
    int64_t unit = shape.axes[2];
    REQUIRE(call, unit == AS_FLOAT32 || unit == AS_BFLOAT16 || unit == AS_INT8,
            "%s is packed in no known format", name);
    REQUIRE(call, shape.axes[1] == (unit == AS_INT8 ? divide_up(columns, INT8_BLOCK) : columns),
            "the rows of %s do not hold %lld elements", name, (long long)columns);
    return (Matrix){tensor.data, (Format)unit, shape.axes[0], columns, shape.axes[1] * unit};
}

// The result has the axes of `a` that are not summed over, then axes of the sizes `axis_0`,
// `axis_1` and so on. So the graph needs no reshaping, even where it does not know the sizes.
static Shape result_shape(Call *call, Shape a, int first, int end, int64_t columns) {
    Shape shape = {0};
    for (int axis = first; axis < end; axis++) {
        shape.axes[shape.rank++] = a.axes[axis];
    }
    int64_t n_axes = integer_setting(call, "n_axes", 1, MOST_AXES - shape.rank);
    char name[] = "axis_0";
    for (int axis = 0; axis < n_axes; axis++) {
        name[sizeof name - 2] = (char)('0' + axis);
        int64_t size = integer_setting(call, name, 1, columns);
        REQUIRE(call, columns % size == 0, "the result's axes do not fit b");
        columns /= size;
        shape.axes[shape.rank++] = size;
    }
    REQUIRE(call, columns == 1, "the result's axes do not fit b");
    return shape;
}

// Sums over the last `summed_axes` of `a` or, with `transpose_a`, over its first.
void matmul_kernel(Call *call) {
    Tensor a = input(call, "a", FLOAT32);
    Matmul matmul = {.a = a.data,
                     .b = matrix_input(call, "b"),
                     .transpose_a = integer_setting(call, "transpose_a", 0, 1),
                     .transpose_b = integer_setting(call, "transpose_b", 0, 1)};
    int summed = (int)integer_setting(call, "summed_axes", 1, a.shape.rank);
    int first = matmul.transpose_a ? summed : 0;
    int end = first + a.shape.rank - summed;
    matmul.rows = axes_size(a.shape, first, end);
    matmul.depth = a.size / matmul.rows;
    matmul.columns = matmul.transpose_b ? matmul.b.rows : matmul.b.columns;
    REQUIRE(call, matmul.depth == (matmul.transpose_b ? matmul.b.columns : matmul.b.rows),
            "a and b differ in the size that is summed over");
    Shape shape = result_shape(call, a.shape, first, end, matmul.columns);
    Tensor addend = has_input(call, "addend") ? input(call, "addend", FLOAT32) : (Tensor){0};
    Tensor c = output_over(call, addend, FLOAT32, shape);
    REQUIRE(call, !addend.data || addend.size == c.size, "addend does not fit the result");
    matmul.bias = optional_input(call, "bias", FLOAT32, matmul.columns).data;
    matmul.addend = addend.data;
    matmul.c = c.data;
    if (matmul.rows <= FEW_ROWS && matmul.transpose_b && !matmul.transpose_a) {
        multiply_few_rows(call, &matmul);
    } else {
        multiply_blocks(call, &matmul);
    }
}

typedef struct {
    Matrix matrix;
    Floats result;
} Unpacking;

static void unpack_rows(const void *untyped, int64_t index, float *scratch) {
    (void)scratch;
    const Unpacking *job = untyped;
    int64_t end = smaller((index + 1) * ROWS_PER_TASK, job->matrix.rows);
    for (int64_t row = index * ROWS_PER_TASK; row < end; row++) {
        copy_row(offset(job->result, row * job->matrix.columns), job->matrix, row);
    }
}

// Gives a packed matrix as a plain one, for operations that have no native kernel.
void unpack_kernel(Call *call) {
    Matrix matrix = matrix_input(call, "matrix");
    Unpacking job = {matrix, floats(output(call, ACTIVATIONS, SHAPE(matrix.rows, matrix.columns)))};
    run_tasks(call, unpack_rows, &job, divide_up(matrix.rows, ROWS_PER_TASK), 0);
}
