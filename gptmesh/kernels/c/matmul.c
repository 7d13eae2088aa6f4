// The kernel that multiplies by a matrix.
#include "matmul.h"

// Up to here, packing the weights again would cost more than it saves.
enum { FEW_ROWS = 32 };

// The result has the axes of `a` that are not summed over, then those of the settings. So the graph
// needs no reshaping, even where it does not know the sizes.
static Shape result_shape(Call *call, Shape a, int first, int end, int64_t columns) {
    Shape shape = {0};
    for (int axis = first; axis < end; axis++) {
        shape.axes[shape.rank++] = a.axes[axis];
    }
    shape = with_axes_of_settings(call, shape);
    for (int axis = end - first; axis < shape.rank; axis++) {
        REQUIRE(call, shape.axes[axis] > 0 && columns % shape.axes[axis] == 0,
                "the result's axes do not fit b");
        columns /= shape.axes[axis];
    }
    REQUIRE(call, columns == 1, "the result's axes do not fit b");
    return shape;
}

// Sums over the last `summed_axes` of `a` or, with `transpose_a`, over its first.
void matmul_kernel(Call *call) {
    Tensor a = input(call, "a", FLOAT32);
    const Matrix b = matrix_input(call, "b");
    const bool transpose_a = integer_setting(call, "transpose_a", 0, 1);
    const bool transpose_b = integer_setting(call, "transpose_b", 0, 1);
    const int summed = (int)integer_setting(call, "summed_axes", 1, a.shape.rank);
    const int first = transpose_a ? summed : 0;
    const int end = first + a.shape.rank - summed;
    const int64_t rows = axes_size(a.shape, first, end);
    const int64_t depth = a.size / rows;
    Matmul matmul = {
        .rows = rows,
        .columns = transpose_b ? b.rows : b.columns,
        .depth = depth,
        .a = {transpose_a ? plain_matrix(a.data, depth, rows) : plain_matrix(a.data, rows, depth),
              transpose_a},
        .b = {b, transpose_b == (b.format != PLAIN)},
        .in_integers = integer_setting(call, "int16", 0, 1)};
    REQUIRE(call, depth == (transpose_b ? b.columns : b.rows),
            "a and b differ in the size that is summed over");
    Shape shape = result_shape(call, a.shape, first, end, matmul.columns);
    Tensor addend = has_input(call, "addend") ? input(call, "addend", FLOAT32) : (Tensor){0};
    Tensor c = output_over(call, addend, FLOAT32, shape);
    REQUIRE(call, !addend.data || addend.size == c.size, "addend does not fit the result");
    matmul.bias = optional_input(call, "bias", FLOAT32, matmul.columns).data;
    matmul.addend = addend.data;
    matmul.c = c.data;
    // The two ways round differently, so a decoded row takes the same one in any batch. In integers
    // the difference is larger, and every other row does so too.
    const bool is_decoding = integer_setting(call, "decoding", 0, 1);
    const bool in_floats = !matmul.in_integers && !holds_integers(b.format);
    const bool is_few = is_decoding || (in_floats && rows <= FEW_ROWS);
    const bool reads_as_packed = is_few && b.format != PLAIN && transpose_b && !transpose_a;
    if (!reads_as_packed || rows > 1) {
        stop_looking_ahead();
    }
    if (reads_as_packed) {
        multiply_few_rows(call, &matmul);
    } else if (is_deep(call, &matmul)) {
        multiply_deep(call, &matmul);
    } else {
        multiply_blocks(call, &matmul, temporary(call, workspace_floats(call, &matmul)));
    }
}
