// Kernels that compute nothing. They let a program go on where TensorFlow would move a tensor.
#include "call.h"

// One of the axes may be -1, and then takes what is left.
void reshape_kernel(Call *call) {
    Tensor x = input(call, "x", ANY_TYPE);
    Shape shape = with_axes_of_settings(call, SCALAR);
    const double size = shape_size(shape);
    for (int axis = 0; axis < shape.rank; axis++) {
        if (shape.axes[axis] < 0 && size < 0) {
            shape.axes[axis] = (int64_t)((double)x.size / -size);
        }
        REQUIRE(call, shape.axes[axis] > 0, "axis %d has no size", axis);
    }
    REQUIRE(call, shape_size(shape) == (double)x.size, "the axes do not fit x");
    output_part(call, x, 0, shape);
}

// Along the first axis, into parts of `rows` each. The last may have fewer.
void split_kernel(Call *call) {
    Tensor x = input(call, "x", ANY_TYPE);
    REQUIRE(call, x.shape.rank > 0, "x has no axis");
    const int64_t all_rows = x.shape.axes[0];
    const int64_t rows = integer_setting(call, "rows", 1, all_rows);
    for (int64_t row = 0; row < all_rows; row += rows) {
        Shape shape = x.shape;
        shape.axes[0] = smaller(rows, all_rows - row);
        output_part(call, x, x.size / all_rows * row, shape);
    }
}

// Joins all its inputs along their first axis. A scalar counts as one row.
void concat_kernel(Call *call) {
    REQUIRE(call, input_count(call) > 0, "it has no input");
    const Tensor first = input_at(call, 0, ANY_TYPE);
    Shape shape = first.shape.rank ? first.shape : SHAPE(1);
    shape.axes[0] = 0;
    for (int index = 0; index < input_count(call); index++) {
        const Shape own = input_at(call, index, first.type).shape;
        REQUIRE(call, own.rank == first.shape.rank, "input %d has other axes", index);
        for (int axis = 1; axis < own.rank; axis++) {
            REQUIRE(call, own.axes[axis] == shape.axes[axis], "input %d has other rows", index);
        }
        shape.axes[0] += own.rank ? own.axes[0] : 1;
    }
    char *to = output(call, first.type, shape).data;
    for (int index = 0; index < input_count(call); index++) {
        const Tensor x = input_at(call, index, first.type);
        memcpy(to, x.data, x.size * element_bytes(x.type));
        to += x.size * element_bytes(x.type);
    }
}
