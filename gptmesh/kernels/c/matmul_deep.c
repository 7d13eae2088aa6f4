// The gradient of a small weight: a long sum over tokens, with a small result.
//
// Threads share out the blocks of the depth here. Each then reads only the tokens that its core
// has just written, and nothing is packed twice. The blocks' products are added in their usual
// order, so the bits are those of `multiply_blocks`.
#include "matmul_tiles.h"

enum { SUMS_PER_TASK = 8192 };

typedef struct {
    const Matmul *matmul;
    float *products; // Of each block but the first, which goes to the result.
} Job;

bool is_deep(Call *call, const Matmul *matmul) {
    const int64_t threads = threads_worth_using(call, matmul);
    const double rows = (double)matmul->rows;
    const double columns = (double)matmul->columns;
    // Otherwise a block's product is more to move than half of its operands.
    const bool is_small = 2 * rows * columns < (rows + columns) * MOST_STEPS;
    return matmul->a.steps_are_lines && matmul->b.steps_are_lines &&
           matmul->b.matrix.format == PLAIN && is_small && threads > 1 &&
           count_blocks(matmul) % threads == 0;
}

static Matrix some_lines(Matrix matrix, Range lines) {
    return plain_matrix((const float *)address_in(PLAIN, matrix, lines.start, 0), length(lines),
                        matrix.columns);
}

static Matmul block_of(const Job *job, int64_t block) {
    Matmul own = *job->matmul;
    const Range steps = steps_of_block(job->matmul, block);
    own.depth = length(steps);
    own.a.matrix = some_lines(own.a.matrix, steps);
    own.b.matrix = some_lines(own.b.matrix, steps);
    if (block > 0) {
        own.bias = own.addend = NULL;
        own.c = job->products + (block - 1) * own.rows * own.columns;
    }
    return own;
}

static void multiply_block(const void *job, int64_t block, float *scratch) {
    const Matmul own = block_of(job, block);
    multiply_blocks(NULL, &own, scratch);
}

static void add_products(const void *untyped, int64_t index, float *scratch) {
    (void)scratch;
    const Job *job = untyped;
    const int64_t size = job->matmul->rows * job->matmul->columns;
    const int64_t start = index * SUMS_PER_TASK;
    float *c = job->matmul->c + start;
    for (int64_t block = 1; block < count_blocks(job->matmul); block++) {
        const float *product = job->products + (block - 1) * size + start;
        FOR_VECTORS(i, n, smaller(SUMS_PER_TASK, size - start),
                    { store_some(c + i, load_some(product + i, n) + load_some(c + i, n), n); });
    }
}

void multiply_deep(Call *call, const Matmul *matmul) {
    const int64_t n_blocks = count_blocks(matmul);
    const int64_t size = matmul->rows * matmul->columns;
    const Job job = {matmul, temporary(call, (n_blocks - 1) * size)};
    int64_t scratch_floats = 0;
    for (int64_t block = 0; block < n_blocks; block++) {
        const Matmul own = block_of(&job, block);
        scratch_floats = larger(scratch_floats, workspace_floats(NULL, &own));
    }
    run_tasks(call, multiply_block, &job, n_blocks, scratch_floats);
    run_tasks(call, add_products, &job, divide_up(size, SUMS_PER_TASK), 0);
}
