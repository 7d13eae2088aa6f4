// Muon: Nesterov momentum, Newton-Schulz iterations, and the step along their result.
#include <math.h>

#include "matmul.h"
#include "optimizer.h"

typedef struct {
    int64_t size;
    const float *x;
    float *state, *result;
    float factor, rate, scale;
} Update;

static void look_ahead(const void *untyped, int64_t index, float *scratch) {
    (void)scratch;
    const Update job = *(const Update *)untyped;
    const int64_t start = index * ELEMENTS_PER_TASK;
    FOR_VECTORS(i, n, smaller(ELEMENTS_PER_TASK, job.size - start), {
        const Vector gradient = load_some(job.x + start + i, n) * job.scale;
        const Vector m = job.factor * load_some(job.state + start + i, n) + gradient;
        store_some(job.state + start + i, m, n);
        store_some(job.result + start + i, job.factor * m + gradient, n);
    });
}

// Gives the momentum as it would be after one more such gradient. Unless `apply` is true, that is
// zero and `m` does not change.
void nesterov_kernel(Call *call) {
    Tensor gradient = input(call, "gradient", FLOAT32);
    const float *numbers = input_of_size(call, "numbers", FLOAT32, 2).data;
    const double beta = setting(call, "beta");
    Update job = {gradient.size, gradient.data, .factor = (float)beta,
                  .scale = (float)(1 - beta) * numbers[0]};
    const bool apply = read_apply(call);
    job.result = output_over(call, gradient, FLOAT32, gradient.shape).data;
    job.state = to_update(call, "m", gradient.shape);
    if (apply) {
        run_tasks(call, look_ahead, &job, divide_up(job.size, ELEMENTS_PER_TASK), 0);
    } else {
        memset(job.result, 0, job.size * sizeof(float));
    }
}

static void descend_some(const void *untyped, int64_t index, float *scratch) {
    (void)scratch;
    const Update job = *(const Update *)untyped;
    const int64_t start = index * ELEMENTS_PER_TASK;
    FOR_VECTORS(i, n, smaller(ELEMENTS_PER_TASK, job.size - start), {
        const Vector weight = load_some(job.state + start + i, n);
        const Vector change = job.scale * load_some(job.x + start + i, n) + job.factor * weight;
        store_some(job.state + start + i, weight - job.rate * change, n);
    });
}

// Gives `apply` again, as something to wait for. Unless that is true, nothing changes.
void descend_kernel(Call *call) {
    Tensor direction = input(call, "direction", FLOAT32);
    const float *numbers = input_of_size(call, "numbers", FLOAT32, 2).data;
    Update job = {direction.size, direction.data, .factor = (float)setting(call, "decay"),
                  .rate = numbers[1], .scale = (float)setting(call, "scale")};
    const bool apply = read_apply(call);
    *(bool *)output(call, BOOLEAN, SCALAR).data = apply;
    job.state = to_update(call, "weight", direction.shape);
    if (apply) {
        run_tasks(call, descend_some, &job, divide_up(job.size, ELEMENTS_PER_TASK), 0);
    }
}

typedef struct {
    const float *from;
    float *to;
} Pair;

typedef struct {
    const Pair *matrices;
    int64_t rows, columns, steps;
    Matmul gram, square, product; // Without their operands' addresses.
    float a, b, c, smallest_norm;
} Iteration;

// Copies what is below the diagonal to above it.
static void mirror(float *x, int64_t side) {
    for (int64_t left = 0; left < side; left += LANES) {
        for (int64_t top = left; top < side; top += LANES) {
            Vector square[LANES];
            UNROLLED for (int64_t lane = 0; lane < LANES; lane++) {
                const int64_t row = smaller(top + lane, side - 1);
                square[lane] = load_some(x + row * side + left, lanes_at(left, side));
            }
            transpose(square);
            const int64_t count = lanes_at(top, side);
            for (int64_t lane = 0; lane < lanes_at(left, side); lane++) {
                float *to = x + (left + lane) * side + top;
                const Integers is_above = lane_numbers() > (int32_t)(left + lane - top);
                store_some(to, choose(is_above, square[lane], load_some(to, count)), count);
            }
        }
    }
}

static void multiply(Call *call, Matmul matmul, const float *a, const float *b, float *c,
                     float *workspace) {
    matmul.a.matrix.data = (const char *)a;
    matmul.b.matrix.data = (const char *)b;
    matmul.c = c;
    multiply_blocks(call, &matmul, workspace);
    if (matmul.is_symmetric) {
        mirror(c, matmul.rows);
    }
}

static int64_t own_floats(const Iteration *job) {
    return round_up(job->rows * job->columns + 2 * job->gram.rows * job->gram.rows,
                    CACHE_LINE / sizeof(float));
}

// Each step is x = (a + b g + c g g) x, where g is the smaller of x's two Gram matrices.
static void orthogonalize(Call *call, const Iteration *job, Pair matrix, float *scratch) {
    const int64_t size = job->rows * job->columns;
    const int64_t side = job->gram.rows;
    float *gram = scratch + size;
    float *factor = gram + side * side;
    float *workspace = scratch + own_floats(job);
    float *x = job->steps % 2 ? scratch : matrix.to;
    float *next = job->steps % 2 ? matrix.to : scratch;
    double squares = 0;
    for (int64_t start = 0; start < size; start += ELEMENTS_PER_TASK) {
        squares += squares_of(matrix.from + start, smaller(ELEMENTS_PER_TASK, size - start));
    }
    const float norm = fmaxf((float)sqrt(squares), job->smallest_norm);
    FOR_VECTORS(i, n, size, { store_some(x + i, load_some(matrix.from + i, n) / norm, n); });
    for (int64_t step = 0; step < job->steps; step++) {
        multiply(call, job->gram, x, x, gram, workspace);
        multiply(call, job->square, gram, gram, factor, workspace);
        FOR_VECTORS(i, n, side * side, {
            store_some(factor + i,
                       job->b * load_some(gram + i, n) + job->c * load_some(factor + i, n), n);
        });
        for (int64_t at = 0; at < side * side; at += side + 1) {
            factor[at] += job->a;
        }
        const bool is_tall = job->rows > job->columns;
        multiply(call, job->product, is_tall ? x : factor, is_tall ? factor : x, next, workspace);
        float *spent = x;
        x = next;
        next = spent;
    }
}

static void orthogonalize_alone(const void *untyped, int64_t index, float *scratch) {
    const Iteration *job = untyped;
    orthogonalize(NULL, job, job->matrices[index], scratch);
}

static int64_t scratch_floats(Call *call, const Iteration *job) {
    const int64_t most =
        larger(workspace_floats(call, &job->gram), workspace_floats(call, &job->square));
    return own_floats(job) + larger(most, workspace_floats(call, &job->product));
}

// Each input holds matrices of `rows` and `columns`. Gives them made nearly orthogonal.
void orthogonalize_kernel(Call *call) {
    const int64_t rows = integer_setting(call, "rows", 1, INT32_MAX);
    const int64_t columns = integer_setting(call, "columns", 1, INT32_MAX);
    const int64_t side = smaller(rows, columns);
    const bool in_integers = integer_setting(call, "int16", 0, 1);
    const Side small = {plain_matrix(NULL, side, side), false};
    const Side small_b = {small.matrix, true};
    const Side x = {plain_matrix(NULL, rows, columns), rows > columns};
    Iteration job = {
        .rows = rows,
        .columns = columns,
        .steps = integer_setting(call, "steps", 0, INT32_MAX),
        .gram = {side, side, larger(rows, columns), x, x, in_integers, .is_symmetric = true},
        .square = {side, side, side, small, small_b, in_integers, .is_symmetric = true},
        .product = {rows, columns, side, rows > columns ? (Side){x.matrix, false} : small,
                    rows > columns ? small_b : (Side){x.matrix, true}, .in_integers = in_integers},
        .a = (float)setting(call, "a"),
        .b = (float)setting(call, "b"),
        .c = (float)setting(call, "c"),
        .smallest_norm = (float)setting(call, "smallest_norm"),
    };
    int64_t count = 0;
    for (int index = 0; index < input_count(call); index++) {
        const int64_t size = input_at(call, index, FLOAT32).size;
        REQUIRE(call, size % (rows * columns) == 0, "input %d holds no whole matrices", index);
        count += size / (rows * columns);
    }
    Pair *matrices = (Pair *)temporary(call, count * (int64_t)(sizeof(Pair) / sizeof(float)));
    job.matrices = matrices;
    for (int index = 0; index < input_count(call); index++) {
        const Tensor from = input_at(call, index, FLOAT32);
        float *to = output_over(call, from, FLOAT32, from.shape).data;
        for (int64_t at = 0; at < from.size; at += rows * columns) {
            *matrices++ = (Pair){(const float *)from.data + at, to + at};
        }
    }
    // A thread that has a matrix to itself waits for no other. The bits are the same either way.
    const int64_t n_alone = count - count % thread_count(call);
    if (n_alone > 0) {
        run_tasks(call, orthogonalize_alone, &job, n_alone, scratch_floats(NULL, &job));
    }
    float *scratch = n_alone < count ? temporary(call, scratch_floats(call, &job)) : NULL;
    for (int64_t index = n_alone; index < count; index++) {
        orthogonalize(call, &job, job.matrices[index], scratch);
    }
}
