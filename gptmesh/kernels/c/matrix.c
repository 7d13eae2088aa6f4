// Reading a matrix in, and reading its rows out.
#include "matrix.h"

Matrix matrix_input(Call *call, const char *name) {
    Tensor tensor = input(call, name, FLOAT32 | UINT8);
    Shape shape = tensor.shape;
    if (tensor.type == FLOAT32) {
        int64_t rows = axes_size(shape, 0, (int)integer_setting(call, "row_axes", 1, shape.rank));
        return plain_matrix(tensor.data, rows, tensor.size / rows);
    }
    REQUIRE(call, shape.rank == 3, "%s is not packed as [panels, units, bytes]", name);
    const int64_t rows = integer_setting(call, "n_matrix_rows", 1, INT32_MAX);
    const int64_t columns = integer_setting(call, "n_matrix_columns", 1, INT32_MAX);
    const int64_t unit = shape.axes[2];
    REQUIRE(call, unit == AS_FLOAT32 || unit == AS_BFLOAT16 || unit == AS_INT8 || unit == AS_INT4,
            "%s is packed in no known format", name);
    REQUIRE(call,
            shape.axes[0] == divide_up(rows, PANEL_ROWS) &&
                shape.axes[1] == divide_up(columns, unit_columns((Format)unit)),
            "the panels of %s do not hold %lld rows of %lld elements", name, (long long)rows,
            (long long)columns);
    return (Matrix){tensor.data, (Format)unit, rows, columns, shape.axes[1] * unit};
}

INLINE void copy_packed_rows(Format format, Floats to, Matrix matrix, int64_t first,
                             int64_t count) {
    for (int64_t column = 0; column < matrix.columns; column += LANES) {
        const int64_t n_columns = lanes_at(column, matrix.columns);
        Vector square[LANES];
        UNROLLED for (int64_t lane = 0; lane < LANES; lane++) {
            const int64_t line = column + smaller(lane, n_columns - 1);
            square[lane] = read_line(format, matrix, line, first - first % LANES, LANES);
        }
        transpose(square);
        for (int64_t row = 0; row < count; row++) {
            put(to, row * matrix.columns + column, square[first % LANES + row], n_columns);
        }
    }
}

void copy_rows(Floats to, Matrix matrix, int64_t first, int64_t count) {
    if (matrix.format == PLAIN) {
        float *from = (float *)address_in(PLAIN, matrix, first, 0);
        copy_floats(to, float32s(from), count * matrix.columns);
    } else {
        WITH_PACKED_FORMAT(matrix.format, copy_packed_rows, to, matrix, first, count);
    }
}

typedef struct {
    Matrix matrix;
    Floats result;
} Unpacking;

static void unpack_rows(const void *untyped, int64_t index, float *scratch) {
    (void)scratch;
    const Unpacking *job = untyped;
    const int64_t first = index * LANES;
    copy_rows(offset(job->result, first * job->matrix.columns), job->matrix, first,
              lanes_at(first, job->matrix.rows));
}

// Gives a packed matrix as a plain one, for operations that have no native kernel.
void unpack_kernel(Call *call) {
    Matrix matrix = matrix_input(call, "matrix");
    Unpacking job = {matrix, floats(output(call, ACTIVATIONS, SHAPE(matrix.rows, matrix.columns)))};
    run_tasks(call, unpack_rows, &job, divide_up(matrix.rows, LANES), 0);
}
