// What the update rules share.
#pragma once

#include "call.h"

enum { ELEMENTS_PER_TASK = 8192, FLOATS_AHEAD = 512 };

// For at most ELEMENTS_PER_TASK, beyond which a float32 sum would lose digits.
float squares_of(const float *x, int64_t count);

// A variable is updated where it lies. Any other tensor gets an output.
INLINE float *to_update(Call *call, const char *name, Shape shape) {
    Tensor tensor = input_of_shape(call, name, FLOAT32, shape);
    return tensor.is_variable ? tensor.data : output_from(call, tensor).data;
}

INLINE bool read_apply(Call *call) {
    return *(const uint8_t *)input_of_size(call, "apply", BOOLEAN, 1).data;
}
