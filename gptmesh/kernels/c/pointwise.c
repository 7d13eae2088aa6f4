// Biases, sums, scaling, dropout and rotary positions.
#include "random.h"
#include "rows.h"

typedef struct {
    int64_t width;
    Floats x, addend, y;
    const float *bias;
} Sum;

static void add_row(const void *untyped, int64_t row, float *sums) {
    (void)sums;
    const Sum job = *(const Sum *)untyped;
    const int64_t start = row * job.width;
    FOR_VECTORS(i, n, job.width, {
        Vector y = get(job.x, start + i, n);
        y = job.bias ? y + load_some(job.bias + i, n) : y;
        put(job.y, start + i, job.addend.data ? y + get(job.addend, start + i, n) : y, n);
    });
}

// x + bias + addend, in the type that is asked for. Either term may be left out.
void add_kernel(Call *call) {
    Tensor x = input(call, "x", ACTIVATIONS);
    Sum job = {.width = row_width(call, x), .x = floats(x)};
    job.bias = optional_input(call, "bias", FLOAT32, job.width).data;
    job.addend = floats(optional_input(call, "addend", ACTIVATIONS, x.size));
    job.y = floats(output_over(call, x, ACTIVATIONS, x.shape));
    for_each_row(call, add_row, &job, x.size / job.width, job.width, 0, NULL);
}

typedef struct {
    int64_t width, rows_per_factor;
    Floats x, addend, y;
    const float *factors;
} Scaling;

static void multiply_row(const void *untyped, int64_t row, float *sums) {
    (void)sums;
    const Scaling job = *(const Scaling *)untyped;
    const int64_t start = row * job.width;
    const float factor = job.factors[row / job.rows_per_factor];
    FOR_VECTORS(i, n, job.width, {
        Vector y = get(job.x, start + i, n) * factor;
        put(job.y, start + i, job.addend.data ? y + get(job.addend, start + i, n) : y, n);
    });
}

// Cuts x into as many parts as there are factors, multiplies each by its own, and adds any addend.
void multiply_kernel(Call *call) {
    Tensor x = input(call, "x", ACTIVATIONS);
    Tensor factors = input(call, "factors", FLOAT32);
    REQUIRE(call, x.size % factors.size == 0, "factors do not divide x");
    // One factor's part is cut into rows, so that the threads can share it.
    const int64_t rows = factors.size > 1 ? factors.size : axes_size(x.shape, 0, x.shape.rank - 1);
    Scaling job = {x.size / rows, rows / factors.size, floats(x), .factors = factors.data};
    job.addend = floats(optional_input(call, "addend", ACTIVATIONS, x.size));
    job.y = floats(output_over(call, x, x.type, x.shape));
    for_each_row(call, multiply_row, &job, rows, job.width, 0, NULL);
}

static void sum_row(const void *untyped, int64_t row, float *sums) {
    const Sum job = *(const Sum *)untyped;
    FOR_VECTORS(i, n, job.width, { accumulate(sums + i, get(job.x, row * job.width + i, n)); });
}

// The gradient of a bias.
void sum_rows_kernel(Call *call) {
    Tensor x = input(call, "x", ACTIVATIONS);
    Sum job = {.width = row_width(call, x), .x = floats(x)};
    Shape shape = {.rank = (int)setting(call, "row_axes")};
    memcpy(shape.axes, x.shape.axes + x.shape.rank - shape.rank, shape.rank * sizeof(int64_t));
    float *total = output(call, FLOAT32, shape).data;
    for_each_row(call, sum_row, &job, x.size / job.width, job.width, 1, &total);
}

typedef struct {
    int64_t length, width;
    const float *x, *addend;
    float *y;
    Dropout dropout;
    float weight;
    const int32_t *rows, *indices, *features; // Each element's coordinates in the whole tensor.
} Dropping;

static void drop_row(const void *untyped, int64_t row, float *sums) {
    (void)sums;
    const Dropping job = *(const Dropping *)untyped;
    const int64_t start = row * job.width;
    uint32_t state = absorb(job.dropout.state, job.rows[row / job.length]);
    state = absorb(state, job.indices[row % job.length]);
    FOR_VECTORS(i, n, job.width, {
        Bits features = (Bits)load_some((const float *)job.features + i, n);
        Vector mask = dropout_mask(job.dropout, mix_lanes(features + GOLDEN_RATIO) + state);
        Vector y = load_some(job.x + start + i, n) * (mask * job.weight);
        store_some(job.y + start + i, job.addend ? y + load_some(job.addend + start + i, n) : y, n);
    });
}

// weight * dropout(x) + addend, for x [batch, sequence, features].
void dropout_kernel(Call *call) {
    Tensor x = input_of_rank(call, "x", FLOAT32, 3);
    Dropping job = {.length = x.shape.axes[1], .width = x.shape.axes[2], .x = x.data};
    job.dropout = read_dropout(call);
    job.weight = (float)setting(call, "weight");
    job.rows = input_of_size(call, "rows", INT32, x.shape.axes[0]).data;
    job.indices = input_of_size(call, "indices", INT32, job.length).data;
    job.features = input_of_size(call, "features", INT32, job.width).data;
    job.addend = optional_input(call, "addend", FLOAT32, x.size).data;
    job.y = output_over(call, x, FLOAT32, x.shape).data;
    for_each_row(call, drop_row, &job, x.size / job.width, job.width, 0, NULL);
}

typedef struct {
    int64_t heads, features, pairs;
    Floats x, y;
    const float *cos, *sin;
    float direction;
} Rotation;

static void rotate_row(const void *untyped, int64_t row, float *sums) {
    (void)sums;
    const Rotation job = *(const Rotation *)untyped;
    FOR_VECTORS(i, n, job.pairs, {
        Vector cos = load_some(job.cos + row * job.pairs + i, n);
        Vector sin = load_some(job.sin + row * job.pairs + i, n) * job.direction;
        for (int64_t head = 0; head < job.heads; head++) {
            int64_t at = (row * job.heads + head) * job.features + i;
            Vector first = get(job.x, at, n);
            Vector second = get(job.x, at + job.pairs, n);
            put(job.y, at, first * cos - second * sin, n);
            put(job.y, at + job.pairs, second * cos + first * sin, n);
        }
    });
    const int64_t unturned = job.features - 2 * job.pairs;
    for (int64_t head = 0; unturned && head < job.heads; head++) {
        int64_t at = (row * job.heads + head + 1) * job.features - unturned;
        FOR_VECTORS(i, n, unturned, { put(job.y, at + i, get(job.x, at + i, n), n); });
    }
}

// RoPE on [batch, sequence, heads, features]. With n pairs, feature i turns with feature i + n, and
// those from 2n on stay as they are.
void rotate_kernel(Call *call) {
    Tensor x = input_of_rank(call, "x", ACTIVATIONS, 4);
    const int64_t *axes = x.shape.axes;
    Rotation job = {.heads = axes[2], .features = axes[3], .x = floats(x)};
    job.pairs = integer_setting(call, "pairs", 1, axes[3] / 2);
    job.cos = input_of_shape(call, "cos", FLOAT32, SHAPE(axes[0], axes[1], job.pairs)).data;
    job.sin = input_of_shape(call, "sin", FLOAT32, SHAPE(axes[0], axes[1], job.pairs)).data;
    job.direction = (float)integer_setting(call, "direction", -1, 1);
    job.y = floats(output_over(call, x, x.type, x.shape));
    for_each_row(call, rotate_row, &job, axes[0] * axes[1], axes[2] * axes[3], 0, NULL);
}
