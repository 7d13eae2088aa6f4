// A gradient's squared norm, and AdamW with clipping in one pass.
#include "call.h"

enum { ELEMENTS_PER_TASK = 8192, FLOATS_AHEAD = 512 };

typedef struct {
    const float *x;
    int64_t size;
    float *parts;
} Squares;

static void sum_some_squares(const void *untyped, int64_t index, float *scratch) {
    (void)scratch;
    const Squares *job = untyped;
    const float *x = job->x + index * ELEMENTS_PER_TASK;
    Vector sum = splat(0);
    FOR_VECTORS(i, n, smaller(ELEMENTS_PER_TASK, job->size - index * ELEMENTS_PER_TASK), {
        prefetch_far(x + i + FLOATS_AHEAD);
        sum += load_some(x + i, n) * load_some(x + i, n);
    });
    job->parts[index] = sum_lanes(sum);
}

void sum_squares_kernel(Call *call) {
    Tensor x = input(call, "x", FLOAT32);
    float *result = output(call, FLOAT32, SCALAR).data;
    const int64_t n_parts = divide_up(x.size, ELEMENTS_PER_TASK);
    Squares job = {x.data, x.size, temporary(call, n_parts)};
    run_tasks(call, sum_some_squares, &job, n_parts, 0);
    double total = 0;
    for (int64_t index = 0; index < n_parts; index++) {
        total += job.parts[index];
    }
    *result = (float)total;
}

typedef struct {
    float gradient_factor, rate, m_correction, v_correction;
} StepNumbers;

typedef struct {
    int64_t size;
    const float *gradient;
    float *weight, *m, *v;
    StepNumbers step;
    float beta1, beta2, rest1, rest2; // Each rest is 1 - beta, rounded only once.
    float epsilon, decay;
} AdamW;

static void update_some(const void *untyped, int64_t index, float *scratch) {
    (void)scratch;
    const AdamW job = *(const AdamW *)untyped;
    const int64_t start = index * ELEMENTS_PER_TASK;
    FOR_VECTORS(i, n, smaller(ELEMENTS_PER_TASK, job.size - start), {
        const int64_t at = start + i;
        prefetch_far(job.gradient + at + FLOATS_AHEAD);
        prefetch_far(job.weight + at + FLOATS_AHEAD);
        prefetch_far(job.m + at + FLOATS_AHEAD);
        prefetch_far(job.v + at + FLOATS_AHEAD);
        Vector gradient = load_some(job.gradient + at, n) * job.step.gradient_factor;
        Vector m = job.beta1 * load_some(job.m + at, n) + job.rest1 * gradient;
        Vector v = job.beta2 * load_some(job.v + at, n) + job.rest2 * (gradient * gradient);
        Vector weight = load_some(job.weight + at, n);
        Vector direction =
            m * job.step.m_correction / (square_root(v * job.step.v_correction) + job.epsilon);
        store_some(job.weight + at, weight - job.step.rate * (direction + job.decay * weight), n);
        store_some(job.m + at, m, n);
        store_some(job.v + at, v, n);
    });
}

// A variable is updated where it lies. Any other tensor gets an output.
static float *to_update(Call *call, const char *name, Shape shape) {
    Tensor tensor = input_of_shape(call, name, FLOAT32, shape);
    return tensor.is_variable ? tensor.data : output_from(call, tensor).data;
}

// Gives `apply` again, as something to wait for. Unless that is true, nothing changes.
void adamw_kernel(Call *call) {
    Tensor gradient = input(call, "gradient", FLOAT32);
    AdamW job = {
        .size = gradient.size,
        .gradient = gradient.data,
        .step = *(const StepNumbers *)input_of_size(call, "numbers", FLOAT32, 4).data,
        .beta1 = (float)setting(call, "beta1"),
        .beta2 = (float)setting(call, "beta2"),
        .rest1 = (float)(1 - setting(call, "beta1")),
        .rest2 = (float)(1 - setting(call, "beta2")),
        .epsilon = (float)setting(call, "epsilon"),
        .decay = (float)setting(call, "decay"),
    };
    const bool apply = *(const uint8_t *)input_of_size(call, "apply", BOOLEAN, 1).data;
    *(bool *)output(call, BOOLEAN, SCALAR).data = apply;
    job.weight = to_update(call, "weight", gradient.shape);
    job.m = to_update(call, "m", gradient.shape);
    job.v = to_update(call, "v", gradient.shape);
    if (apply) {
        run_tasks(call, update_some, &job, divide_up(job.size, ELEMENTS_PER_TASK), 0);
    }
}
