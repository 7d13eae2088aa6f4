// The gradients' norm, and AdamW with clipping in one pass.
#include "optimizer.h"

#include <math.h>

typedef struct {
    const float *x;
    int64_t size;
    float *parts;
} Squares;

float squares_of(const float *x, int64_t count) {
    Vector sums[2] = {0};
    FOR_VECTORS(i, n, count, {
        prefetch_far(x + i + FLOATS_AHEAD);
        // Two sums take turns, so that neither waits for the one before.
        const Vector sum = sums[0] + load_some(x + i, n) * load_some(x + i, n);
        sums[0] = sums[1];
        sums[1] = sum;
    });
    return sum_lanes(sums[0] + sums[1]);
}

static void sum_some_squares(const void *untyped, int64_t index, float *scratch) {
    (void)scratch;
    const Squares *job = untyped;
    const int64_t start = index * ELEMENTS_PER_TASK;
    job->parts[index] = squares_of(job->x + start, smaller(ELEMENTS_PER_TASK, job->size - start));
}

static double total_of(const float *x, int64_t count) {
    double total = 0;
    for (int64_t index = 0; index < count; index++) {
        total += x[index];
    }
    return total;
}

// The sum of all elements, for a small tensor such as the tokens' losses.
void total_kernel(Call *call) {
    Tensor x = input(call, "x", FLOAT32);
    *(float *)output(call, FLOAT32, SCALAR).data = (float)total_of(x.data, x.size);
}

void sum_squares_kernel(Call *call) {
    Tensor x = input(call, "x", FLOAT32);
    float *result = output(call, FLOAT32, SCALAR).data;
    const int64_t n_parts = divide_up(x.size, ELEMENTS_PER_TASK);
    Squares job = {x.data, x.size, temporary(call, n_parts)};
    run_tasks(call, sum_some_squares, &job, n_parts, 0);
    *result = (float)total_of(job.parts, n_parts);
}

// Takes the gradients' `squares`, which are `scale` squared times too large. Gives their norm,
// whether that and the loss are finite, and the factor that unscales and clips them. A `limit` of
// zero clips nothing.
void clip_kernel(Call *call) {
    Tensor squares = input_of_rank(call, "squares", FLOAT32, 1);
    const float loss = *(const float *)scalar(call, "loss", FLOAT32);
    const float scale = *(const float *)scalar(call, "scale", FLOAT32);
    const float limit = (float)setting(call, "limit");
    const float norm = sqrtf((float)total_of(squares.data, squares.size)) / scale;
    *(float *)output(call, FLOAT32, SCALAR).data = norm;
    *(bool *)output(call, BOOLEAN, SCALAR).data = isfinite(norm) && isfinite(loss);
    *(float *)output(call, FLOAT32, SCALAR).data =
        (limit > 0 && norm > limit ? limit / norm : 1) / scale;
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
    const bool apply = read_apply(call);
    *(bool *)output(call, BOOLEAN, SCALAR).data = apply;
    job.weight = to_update(call, "weight", gradient.shape);
    job.m = to_update(call, "m", gradient.shape);
    job.v = to_update(call, "v", gradient.shape);
    if (apply) {
        run_tasks(call, update_some, &job, divide_up(job.size, ELEMENTS_PER_TASK), 0);
    }
}
