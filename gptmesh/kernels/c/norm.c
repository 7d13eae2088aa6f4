// Layer norm and RMSNorm over the last axis.
#include <math.h>

#include "rows.h"

typedef struct {
    int64_t width;
    Floats x, y, dy, dx, addend;
    const float *gain, *bias;
    float *inverse_std, *mean; // RMSNorm has no mean.
    float epsilon;
} Norm;

static void norm_row(const void *untyped, int64_t row, float *sums) {
    (void)sums;
    const Norm job = *(const Norm *)untyped;
    const Floats x = offset(job.x, row * job.width);
    const Floats y = offset(job.y, row * job.width);
    float mean = 0;
    if (job.mean) {
        Vector total = splat(0);
        FOR_VECTORS(i, n, job.width, { total += get(x, i, n); });
        mean = job.mean[row] = sum_lanes(total) / (float)job.width;
    }
    Vector squares = splat(0);
    FOR_VECTORS(i, n, job.width, {
        Vector centred = first_lanes(get(x, i, n) - mean, n, 0);
        squares += centred * centred;
    });
    const float inverse_std = 1 / sqrtf(sum_lanes(squares) / (float)job.width + job.epsilon);
    job.inverse_std[row] = inverse_std;
    FOR_VECTORS(i, n, job.width, {
        Vector scaled = (get(x, i, n) - mean) * inverse_std * load_some(job.gain + i, n);
        put(y, i, job.bias ? scaled + load_some(job.bias + i, n) : scaled, n);
    });
}

static int64_t last_axis(Call *call, Tensor x) {
    REQUIRE(call, x.shape.rank > 0, "x has no axis");
    return x.shape.axes[x.shape.rank - 1];
}

// Gives y, then each row's inverse deviation and, if it is `centred`, its mean.
void norm_kernel(Call *call) {
    Tensor x = input(call, "x", ACTIVATIONS);
    Norm job = {.width = last_axis(call, x), .x = floats(x)};
    Shape rows = leading_axes(x.shape, x.shape.rank - 1);
    job.gain = input_of_size(call, "gain", FLOAT32, job.width).data;
    job.bias = optional_input(call, "bias", FLOAT32, job.width).data;
    job.epsilon = (float)setting(call, "epsilon");
    job.y = floats(output(call, ACTIVATIONS, x.shape));
    job.inverse_std = output(call, FLOAT32, rows).data;
    job.mean = integer_setting(call, "centred", 0, 1) ? output(call, FLOAT32, rows).data : NULL;
    for_each_row(call, norm_row, &job, x.size / job.width, job.width, 0, NULL);
}

static void norm_gradient_row(const void *untyped, int64_t row, float *sums) {
    const Norm job = *(const Norm *)untyped;
    const int64_t start = row * job.width;
    const float mean = job.mean ? job.mean[row] : 0;
    const float inverse_std = job.inverse_std[row];
    float *d_bias = sums + padded(job.width);
    Vector along_normal = splat(0);
    Vector along_ones = splat(0);
    FOR_VECTORS(i, n, job.width, {
        Vector dy = get(job.dy, start + i, n);
        Vector normal = (get(job.x, start + i, n) - mean) * inverse_std;
        Vector d_normal = dy * load_some(job.gain + i, n);
        along_normal += d_normal * normal;
        along_ones += d_normal;
        accumulate(sums + i, dy * normal);
        accumulate(d_bias + i, dy);
    });
    const float slope = sum_lanes(along_normal) / (float)job.width;
    const float shift = job.mean ? sum_lanes(along_ones) / (float)job.width : 0;
    FOR_VECTORS(i, n, job.width, {
        Vector normal = (get(job.x, start + i, n) - mean) * inverse_std;
        Vector d_normal = get(job.dy, start + i, n) * load_some(job.gain + i, n);
        Vector dx = (d_normal - normal * slope - shift) * inverse_std;
        put(job.dx, start + i, job.addend.data ? dx + get(job.addend, start + i, n) : dx, n);
    });
}

// Gives the gradients of x, plus any addend, of the gain and, if it is asked for, of the bias.
void norm_gradient_kernel(Call *call) {
    Tensor x = input(call, "x", ACTIVATIONS);
    Tensor dy = input_of_shape(call, "dy", ACTIVATIONS, x.shape);
    Norm job = {.width = last_axis(call, x), .x = floats(x), .dy = floats(dy)};
    const int64_t rows = x.size / job.width;
    job.gain = input_of_size(call, "gain", FLOAT32, job.width).data;
    job.inverse_std = input_of_size(call, "inverse_std", FLOAT32, rows).data;
    job.mean = optional_input(call, "mean", FLOAT32, rows).data;
    job.addend = floats(optional_input(call, "addend", ACTIVATIONS, x.size));
    job.dx = floats(output_over(call, dy, ACTIVATIONS, x.shape));
    float *totals[2] = {output(call, FLOAT32, SHAPE(job.width)).data};
    totals[1] = wants_output(call) ? output(call, FLOAT32, SHAPE(job.width)).data : NULL;
    for_each_row(call, norm_gradient_row, &job, rows, job.width, 2, totals);
}
