// What a kernel sees of one call: named inputs and settings, outputs to fill, and threads.
//
// A kernel checks everything before it starts work. A failed check ends the call with an error
// and does not return, so these functions are for the calling thread alone, never for a task.
#pragma once

#include "tensorflow.h"
#include "threads.h"
#include "vector.h"

enum { MOST_AXES = 8 };
// Finite, so that a softmax over nothing gives no NaN. The TensorFlow versions use the same.
#define HIDDEN (-1e30F)

// Sets of element types.
enum {
    FLOAT32 = 1 << TF_FLOAT,
    BFLOAT16 = 1 << TF_BFLOAT16,
    INT32 = 1 << TF_INT32,
    INT64 = 1 << TF_INT64,
    UINT8 = 1 << TF_UINT8,
    BOOLEAN = 1 << TF_BOOL,
    ACTIVATIONS = FLOAT32 | BFLOAT16,
    ANY_TYPE = ACTIVATIONS | INT32 | INT64 | UINT8 | BOOLEAN,
};

typedef struct {
    int rank;
    int64_t axes[MOST_AXES];
} Shape;

#define SHAPE(...) ((Shape){sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), {__VA_ARGS__}})
#define SCALAR ((Shape){0})

// An input that was left out is all zeros, so its `data` is null.
typedef struct {
    void *data;
    int type;
    Shape shape;
    int64_t size;
    int value; // Its number in the program.
    bool is_variable;
} Tensor;

typedef struct Call Call;

__attribute__((noreturn, format(printf, 2, 3))) void refuse(Call *call, const char *format, ...);

#define REQUIRE(call, condition, ...) ((condition) ? (void)0 : refuse(call, __VA_ARGS__))

double setting(Call *call, const char *name);
// A setting that must be a whole number within the bounds.
int64_t integer_setting(Call *call, const char *name, int64_t least, int64_t most);
// Appends `n_axes` axes, of the sizes `axis_0`, `axis_1` and so on. The caller checks those.
Shape with_axes_of_settings(Call *call, Shape shape);

Tensor input(Call *call, const char *name, int types);
Tensor input_of_rank(Call *call, const char *name, int types, int rank);
Tensor input_of_shape(Call *call, const char *name, int types, Shape shape);
// Of `size` elements in any shape.
Tensor input_of_size(Call *call, const char *name, int types, int64_t size);
Tensor optional_input(Call *call, const char *name, int types, int64_t size);
bool has_input(Call *call, const char *name);
// For a kernel that takes any number of inputs.
int input_count(Call *call);
Tensor input_at(Call *call, int index, int types);

// Outputs are made in order. Each has the type that the graph gave it, which must be in `types`.
Tensor output(Call *call, int types, Shape shape);
// Takes over the memory of `spent` if nothing else reads it. A kernel that asks for this must read
// each element of `spent` before it writes the same one.
Tensor output_over(Call *call, Tensor spent, int types, Shape shape);
// An output that starts as a copy of `source`. It is made without copying where it can be.
Tensor output_from(Call *call, Tensor source);
// An output that is the elements of `source` from `first` on, which must all be there.
void output_part(Call *call, Tensor source, int64_t first, Shape shape);
bool wants_output(Call *call);

// Memory that lasts until the call ends.
float *temporary(Call *call, int64_t floats);

int thread_count(Call *call);
void run_tasks(Call *call, Task task, const void *job, int64_t count, int64_t scratch_floats);

INLINE const void *scalar(Call *call, const char *name, int types) {
    return input_of_size(call, name, types, 1).data;
}

// The product of the sizes of axes `first` to `end` - 1.
INLINE int64_t axes_size(Shape shape, int first, int end) {
    int64_t size = 1;
    for (int axis = first; axis < end; axis++) {
        size *= shape.axes[axis];
    }
    return size;
}

// It cannot overflow, whatever the sizes.
INLINE double shape_size(Shape shape) {
    double size = 1;
    for (int axis = 0; axis < shape.rank; axis++) {
        size *= (double)shape.axes[axis];
    }
    return size;
}

INLINE int64_t element_bytes(int type) {
    return type == INT64 ? 8 : type & (FLOAT32 | INT32) ? 4 : type == BFLOAT16 ? 2 : 1;
}

INLINE Shape leading_axes(Shape shape, int rank) {
    shape.rank = rank;
    return shape;
}

INLINE Floats floats(Tensor tensor) { return (Floats){tensor.data, tensor.type == BFLOAT16}; }

// Every kernel, by the name that Python calls it.
// clang-format off
#define KERNELS(X)                                                                                 \
    X(matmul) X(unpack) X(lookup) X(lookup_gradient)                                               \
    X(attention) X(attention_gradient) X(cached_attention) X(rotate)                               \
    X(convolution) X(convolution_gradient) X(delta_rule) X(delta_rule_gradient) X(delta_step)      \
    X(norm) X(norm_gradient) X(activate) X(activate_gradient)                                      \
    X(add) X(sum_rows) X(dropout) X(score_logits) X(cross_entropy) X(reverse_kl)                   \
    X(reshape) X(split) X(concat) X(multiply) X(sample)                                            \
    X(total) X(sum_squares) X(clip) X(adamw) X(nesterov) X(orthogonalize) X(descend)
// clang-format on
#define DECLARE(name) void name##_kernel(Call *call);
KERNELS(DECLARE)
#undef DECLARE
