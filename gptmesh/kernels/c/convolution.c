// A short causal convolution of each channel: post * f(conv(pre * x) + bias), where f is SiLU or
// nothing. gptmesh/ops/convolution.py has the shapes.
#include "examples.h"
#include "rows.h"

enum { MOST_TAPS = 64 };

typedef struct {
    Examples examples;
    int64_t n_taps, width;
    bool silu;
    Floats x, pre, post, y, dy, dx, d_pre, d_post;
    const float *taps, *bias;
    float *state, *d_sums;
} Job;

// What a token sees: itself and `n_own` - 1 tokens before it, and then the state, up to `n_seen`.
typedef struct {
    int64_t start, n_own, n_seen;
    const float *state; // Its end.
} Window;

// How many tokens of one example there are from this one on, in a direction. At most `n_taps`.
static int64_t run_length(const Job *job, int64_t token, int64_t direction) {
    const int64_t at = token % job->examples.length;
    const int64_t most = smaller(job->n_taps, direction < 0 ? at + 1 : job->examples.length - at);
    int64_t count = 1;
    while (count < most && in_one_example(&job->examples, token, token + direction * count)) {
        count++;
    }
    return count;
}

static Window window_of(const Job *job, int64_t token) {
    const int64_t row = token / job->examples.length;
    const int64_t n_own = run_length(job, token, -1);
    if (job->state && !starts_afresh(&job->examples, row)) {
        const float *end = job->state + (row + 1) * job->n_taps * job->width;
        return (Window){token * job->width, n_own, job->n_taps, end};
    }
    return (Window){token * job->width, n_own, n_own, NULL};
}

INLINE Vector gated_input(const Job *job, int64_t at, int64_t n) {
    return job->pre.data ? get(job->x, at, n) * get(job->pre, at, n) : get(job->x, at, n);
}

INLINE Vector tap(const Job *job, int64_t back, int64_t i, int64_t n) {
    return load_some(job->taps + (job->n_taps - 1 - back) * job->width + i, n);
}

INLINE Vector convolved(const Job *job, Window window, int64_t i, int64_t n) {
    Vector sum = job->bias ? load_some(job->bias + i, n) : splat(0);
    for (int64_t back = 0; back < window.n_own; back++) {
        sum += tap(job, back, i, n) * gated_input(job, window.start - back * job->width + i, n);
    }
    for (int64_t back = window.n_own; back < window.n_seen; back++) {
        const float *earlier = window.state - (back - window.n_own + 1) * job->width;
        sum += tap(job, back, i, n) * load_some(earlier + i, n);
    }
    return sum;
}

static void convolve_token(const void *untyped, int64_t token, float *sums) {
    (void)sums;
    const Job job = *(const Job *)untyped;
    const Window window = window_of(&job, token);
    FOR_VECTORS(i, n, job.width, {
        Vector y = convolved(&job, window, i, n);
        y = job.silu ? y * sigmoid(y) : y;
        put(job.y, window.start + i, job.post.data ? y * get(job.post, window.start + i, n) : y, n);
    });
}

static void advance_state(const void *untyped, int64_t row, float *sums) {
    (void)sums;
    const Job job = *(const Job *)untyped;
    const int64_t count = real_length(&job.examples, row);
    float *to = job.state + row * job.n_taps * job.width;
    for (int64_t token = count - job.n_taps; token < count; token++, to += job.width) {
        if (token >= 0) {
            const int64_t start = (row * job.examples.length + token) * job.width;
            FOR_VECTORS(i, n, job.width,
                        { store_some(to + i, gated_input(&job, start + i, n), n); });
        } else if (starts_afresh(&job.examples, row)) {
            memset(to, 0, job.width * sizeof(float));
        } else {
            memmove(to, to + count * job.width, job.width * sizeof(float));
        }
    }
}

static Job read_job(Call *call, Tensor x, bool has_state) {
    REQUIRE(call, x.shape.rank > 2, "x has no channels");
    Tensor taps = input_of_rank(call, "taps", FLOAT32, x.shape.rank - 1);
    Job job = {.examples = read_examples(call, x.shape, has_state),
               .n_taps = taps.shape.axes[0],
               .width = axes_size(x.shape, 2, x.shape.rank),
               .silu = integer_setting(call, "silu", 0, 1),
               .x = floats(x),
               .pre = floats(optional_input(call, "pre", x.type, x.size)),
               .post = floats(optional_input(call, "post", x.type, x.size)),
               .taps = taps.data};
    REQUIRE(call, job.n_taps <= MOST_TAPS, "there are more than %d taps", MOST_TAPS);
    REQUIRE(call, taps.size == job.n_taps * job.width, "x and taps differ in channels");
    job.bias = optional_input(call, "bias", FLOAT32, job.width).data;
    return job;
}

// Gives y and, if it has a state, the new one.
void convolution_kernel(Call *call) {
    Tensor x = input(call, "x", ACTIVATIONS);
    const bool has_state = has_input(call, "state");
    Job job = read_job(call, x, has_state);
    job.y = floats(output(call, x.type, x.shape));
    if (has_state) {
        Shape shape = x.shape;
        shape.axes[1] = job.n_taps;
        job.state = output_from(call, input_of_shape(call, "state", FLOAT32, shape)).data;
    }
    for_each_row(call, convolve_token, &job, x.size / job.width, job.width, 0, NULL);
    if (has_state) {
        for_each_row(call, advance_state, &job, job.examples.batch, job.width, 0, NULL);
    }
}

// Goes back to the convolution's result. `sums` are the gradients of each tap, and of the bias.
static void gradient_of_sum(const void *untyped, int64_t token, float *sums) {
    const Job job = *(const Job *)untyped;
    const Window window = window_of(&job, token);
    FOR_VECTORS(i, n, job.width, {
        const int64_t at = window.start + i;
        const Vector dy = get(job.dy, at, n);
        Vector y = convolved(&job, window, i, n);
        Vector d_sum = dy;
        if (job.silu) {
            const Vector share = sigmoid(y);
            y *= share;
            d_sum *= share + y * (1 - share);
        }
        if (job.post.data) {
            d_sum *= get(job.post, at, n);
            put(job.d_post, at, dy * y, n);
        }
        store_some(job.d_sums + at, d_sum, n);
        if (sums) {
            for (int64_t back = 0; back < window.n_own; back++) {
                accumulate(sums + (job.n_taps - 1 - back) * padded(job.width) + i,
                           d_sum * gated_input(&job, at - back * job.width, n));
            }
            accumulate(sums + job.n_taps * padded(job.width) + i, d_sum);
        }
    });
}

static void gradient_of_inputs(const void *untyped, int64_t token, float *sums) {
    (void)sums;
    const Job job = *(const Job *)untyped;
    const int64_t n_readers = run_length(&job, token, 1);
    FOR_VECTORS(i, n, job.width, {
        const int64_t at = token * job.width + i;
        Vector dx = splat(0);
        for (int64_t ahead = 0; ahead < n_readers; ahead++) {
            dx += tap(&job, ahead, i, n) * load_some(job.d_sums + at + ahead * job.width, n);
        }
        if (job.pre.data) {
            put(job.d_pre, at, dx * get(job.x, at, n), n);
            dx *= get(job.pre, at, n);
        }
        put(job.dx, at, dx, n);
    });
}

// Gives the gradient of each of x, pre and post that it has. Those of the taps and any bias follow,
// if they are asked for.
void convolution_gradient_kernel(Call *call) {
    Tensor x = input(call, "x", ACTIVATIONS);
    Tensor dy = input_of_shape(call, "dy", x.type, x.shape);
    Job job = read_job(call, x, false);
    job.dy = floats(dy);
    job.dx = floats(output_over(call, x, x.type, x.shape));
    if (job.pre.data) {
        job.d_pre = floats(output(call, x.type, x.shape));
    }
    if (job.post.data) {
        job.d_post = floats(output(call, x.type, x.shape));
    }
    job.d_sums = temporary(call, x.size);
    float *totals[MOST_TAPS + 1] = {0};
    const int n_sums = wants_output(call) ? (int)job.n_taps + 1 : 0;
    if (n_sums > 0) {
        float *d_taps = output(call, FLOAT32, input(call, "taps", FLOAT32).shape).data;
        for (int64_t index = 0; index < job.n_taps; index++) {
            totals[index] = d_taps + index * job.width;
        }
        if (job.bias) {
            totals[job.n_taps] = output(call, FLOAT32, input(call, "bias", FLOAT32).shape).data;
        }
    }
    for_each_row(call, gradient_of_sum, &job, x.size / job.width, job.width, n_sums, totals);
    for_each_row(call, gradient_of_inputs, &job, x.size / job.width, job.width, 0, NULL);
}
