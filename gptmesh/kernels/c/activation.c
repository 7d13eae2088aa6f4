// An MLP's activation: f(x + bias), times (linear + linear_bias) if it is gated.
//
// If `linear` has one more axis than x, each element of x gates a whole row of it, without biases.
#include "rows.h"

// `ACTIVATIONS` in operation.py has the same order.
typedef enum { GELU, GELU_EXACT, QUICK_GELU, SILU, RELU, SQUARED_RELU, SIGMOID, N_KINDS } Kind;

typedef struct {
    Vector value, slope;
} Activated;

INLINE Activated activated_sigmoid(Vector x) {
    Vector value = sigmoid(x);
    return (Activated){value, value * (1 - value)};
}

// x sigmoid(u), where `du` is the slope of u.
INLINE Activated times_sigmoid(Vector x, Vector u, Vector du) {
    Vector share = sigmoid(u);
    Vector value = x * share;
    return (Activated){value, share + value * (1 - share) * du};
}

// The normal distribution's tail is from Abramowitz and Stegun, 7.1.26, and within 1e-7.
INLINE Activated exact_gelu(Vector x) {
    Vector bell = exponential(-0.5F * x * x);
    Vector t = 1 / (1 + 0.2316419F * at_least(x, -x));
    Vector series = (((1.061405429F * t - 1.453152027F) * t + 1.421413741F) * t - 0.284496736F) * t;
    Vector tail = 0.5F * (series + 0.254829592F) * t * bell;
    Vector share = choose(x < 0, tail, 1 - tail);
    return (Activated){x * share, share + x * bell * 0.39894228F};
}

INLINE Activated activated(Kind kind, Vector x) {
    // With tanh(u) = 2 sigmoid(2u) - 1, GELU's usual approximation is x sigmoid(ax + bx^3).
    const float a = 1.59576912F;
    const float b = 1.59576912F * 0.044715F;
    Vector positive = at_least(x, splat(0));
    switch (kind) {
    case GELU:
        return times_sigmoid(x, x * (a + b * (x * x)), a + 3 * b * (x * x));
    case GELU_EXACT:
        return exact_gelu(x);
    case QUICK_GELU:
        return times_sigmoid(x, 1.702F * x, splat(1.702F));
    case SILU:
        return times_sigmoid(x, x, splat(1));
    case RELU:
        return (Activated){positive, choose(x > 0, splat(1), splat(0))};
    case SIGMOID:
        return activated_sigmoid(x);
    default:
        return (Activated){positive * positive, 2 * positive};
    }
}

typedef struct {
    Kind kind;
    RowFunction function;
    Shape shape; // Of the result.
    int64_t width;
    Floats x, linear, y, dy, dx, d_linear;
    const float *bias, *linear_bias;
} Job;

INLINE Vector plus_bias(Floats x, const float *bias, int64_t start, int64_t i, int64_t n) {
    return bias ? get(x, start + i, n) + load_some(bias + i, n) : get(x, start + i, n);
}

INLINE void activate_row_as(Kind kind, Job job, int64_t start) {
    FOR_VECTORS(i, n, job.width, {
        Vector y = activated(kind, plus_bias(job.x, job.bias, start, i, n)).value;
        if (job.linear.data) {
            y *= plus_bias(job.linear, job.linear_bias, start, i, n);
        }
        put(job.y, start + i, y, n);
    });
}

INLINE void gradient_row_as(Kind kind, Job job, int64_t start, float *sums) {
    FOR_VECTORS(i, n, job.width, {
        Activated f = activated(kind, plus_bias(job.x, job.bias, start, i, n));
        Vector dy = get(job.dy, start + i, n);
        Vector dx = dy * f.slope;
        if (job.linear.data) {
            dx *= plus_bias(job.linear, job.linear_bias, start, i, n);
            put(job.d_linear, start + i, dy * f.value, n);
        }
        put(job.dx, start + i, dx, n);
        if (job.bias) {
            accumulate(sums + i, dx);
        }
        if (job.linear_bias) {
            accumulate(sums + padded(job.width) + i, dy * f.value);
        }
    });
}

// The unrolled loop gives each kind a copy of the row's loop, with no choice left inside it.
static void run_row(const void *untyped, int64_t row, float *sums) {
    const Job *job = untyped;
    UNROLLED for (Kind kind = 0; kind < N_KINDS; kind++) {
        if (kind == job->kind && job->dy.data) {
            gradient_row_as(kind, *job, row * job->width, sums);
        } else if (kind == job->kind) {
            activate_row_as(kind, *job, row * job->width);
        }
    }
}

static void run_row_with_one_gate(const void *untyped, int64_t row, float *sums) {
    (void)sums;
    const Job job = *(const Job *)untyped;
    const int64_t start = row * job.width;
    const Activated f = activated(job.kind, splat(get(job.x, row, 1)[0]));
    if (!job.dy.data) {
        FOR_VECTORS(i, n, job.width,
                    { put(job.y, start + i, get(job.linear, start + i, n) * f.value, n); });
        return;
    }
    Vector d_value = splat(0);
    FOR_VECTORS(i, n, job.width, {
        Vector dy = get(job.dy, start + i, n);
        d_value += dy * get(job.linear, start + i, n);
        put(job.d_linear, start + i, dy * f.value, n);
    });
    put(job.dx, row, sum_lanes(d_value) * f.slope, 1);
}

static Job read_job(Call *call, Tensor x, Tensor *linear) {
    REQUIRE(call, x.shape.rank > 0, "x has no axis");
    Job job = {.kind = (Kind)integer_setting(call, "kind", 0, N_KINDS - 1),
               .function = run_row,
               .shape = x.shape,
               .width = x.shape.axes[x.shape.rank - 1],
               .x = floats(x)};
    *linear = has_input(call, "linear") ? input(call, "linear", x.type) : (Tensor){0};
    job.linear = floats(*linear);
    if (linear->shape.rank == x.shape.rank + 1) {
        REQUIRE(call, !has_input(call, "bias") && !has_input(call, "linear_bias"),
                "one gate for each row takes no bias");
        job.function = run_row_with_one_gate;
        job.width = job.shape.axes[job.shape.rank++] = linear->shape.axes[x.shape.rank];
        input_of_shape(call, "linear", x.type, job.shape);
        return job;
    }
    optional_input(call, "linear", x.type, x.size);
    job.bias = optional_input(call, "bias", FLOAT32, job.width).data;
    if (linear->data && job.bias) {
        job.linear_bias = input_of_size(call, "linear_bias", FLOAT32, job.width).data;
    }
    return job;
}

void activate_kernel(Call *call) {
    Tensor linear;
    Tensor x = input(call, "x", ACTIVATIONS);
    Job job = read_job(call, x, &linear);
    job.y = floats(output_over(call, x, x.type, job.shape));
    for_each_row(call, job.function, &job, axes_size(job.shape, 0, job.shape.rank - 1), job.width,
                 0, NULL);
}

// Gives the gradient of each input that it has: linear, x, linear_bias, bias.
void activate_gradient_kernel(Call *call) {
    Tensor linear;
    Tensor x = input(call, "x", ACTIVATIONS);
    Job job = read_job(call, x, &linear);
    Tensor dy = input_of_shape(call, "dy", x.type, job.shape);
    job.dy = floats(dy);
    if (linear.data) {
        job.d_linear = floats(output_over(call, linear, x.type, job.shape));
    }
    job.dx = floats(output_over(call, dy, x.type, x.shape));
    float *totals[2] = {NULL, NULL};
    const int n_sums = (job.bias != NULL) + (job.linear_bias != NULL);
    for (int index = n_sums - 1; index >= 0; index--) {
        totals[index] = output(call, FLOAT32, SHAPE(job.width)).data;
    }
    for_each_row(call, job.function, &job, dy.size / job.width, job.width, n_sums, totals);
}
