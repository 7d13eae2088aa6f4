// Products of a few rows with weights [columns, depth], as in decoding. Each result is the dot
// product of two rows, so the weights are read once, in order, and widened in registers.
#include "matmul.h"
#include "tile.h"

enum {
    WEIGHT_ROWS = 4,
    INPUT_ROWS = REGISTERS / 8,
    BYTES_PER_TASK = 32 << 10,
    BYTES_AHEAD = 4 << 10,
};

typedef struct {
    const Matmul *matmul;
    const float *a; // Aligned, and padded with zeros to whole blocks.
    int64_t a_stride, columns_per_task;
} Job;

typedef struct {
    const char *weights[WEIGHT_ROWS];
    const float *a;
    int64_t a_stride;
} Rows;

INLINE void add_products(Format format, Tile *tile, const Rows *rows, int n_inputs, int64_t at,
                         int64_t count) {
    UNROLLED for (int row = 0; row < WEIGHT_ROWS; row++) {
        Vector weights = read_row(rows->weights[row], format, at, count);
        UNROLLED for (int64_t index = 0; index < n_inputs; index++) {
            tile->sums[row][index] += weights * load(rows->a + index * rows->a_stride + at);
        }
    }
}

// A block's scale multiplies its sum, which is cheaper than scaling each weight.
INLINE void add_int8_block(Tile *tile, const Rows *rows, int n_inputs, int64_t number) {
    const float *a = rows->a + number * INT8_BLOCK;
    UNROLLED for (int row = 0; row < WEIGHT_ROWS; row++) {
        const Int8Block *block = (const Int8Block *)rows->weights[row] + number;
        Vector sums[INPUT_ROWS];
        UNROLLED for (int at = 0; at < INT8_BLOCK; at += LANES) {
            Vector weights = load_int8(block->values + at);
            UNROLLED for (int64_t index = 0; index < n_inputs; index++) {
                Vector products = weights * load(a + index * rows->a_stride + at);
                sums[index] = at == 0 ? products : sums[index] + products;
            }
        }
        UNROLLED for (int index = 0; index < n_inputs; index++) {
            tile->sums[row][index] += sums[index] * block->scale;
        }
    }
}

INLINE void multiply_tile(Format format, const Job *job, int64_t first_row, int n_inputs,
                          int64_t column) {
    const Matmul *matmul = job->matmul;
    const int64_t depth = matmul->depth;
    const int64_t n_columns = smaller(WEIGHT_ROWS, matmul->columns - column);
    Rows rows = {.a = job->a + first_row * job->a_stride, .a_stride = job->a_stride};
    UNROLLED for (int row = 0; row < WEIGHT_ROWS; row++) {
        int64_t number = column + smaller(row, n_columns - 1);
        rows.weights[row] = matmul->b.data + number * matmul->b.row_bytes;
    }
    // The hardware stops fetching ahead at the end of each page, so this does it instead.
    const char *ahead = rows.weights[0] + larger(BYTES_AHEAD, WEIGHT_ROWS * matmul->b.row_bytes);
    const int64_t unit = format == AS_INT8 ? INT8_BLOCK : CACHE_LINE / format;
    const int64_t whole = format == AS_INT8 ? round_up(depth, unit) : depth / unit * unit;
    Tile tile;
    clear_tile(&tile, WEIGHT_ROWS, n_inputs);
    for (int64_t at = 0; at < whole; at += unit) {
        UNROLLED for (int row = 0; row < WEIGHT_ROWS; row++) {
            prefetch_far(ahead);
            ahead += format == AS_INT8 ? AS_INT8 : CACHE_LINE;
        }
        if (format == AS_INT8) {
            prefetch_far(ahead - CACHE_LINE / 2); // Blocks are a little longer than lines.
            add_int8_block(&tile, &rows, n_inputs, at / INT8_BLOCK);
            continue;
        }
        UNROLLED for (int64_t lane = 0; lane < unit; lane += LANES) {
            add_products(format, &tile, &rows, n_inputs, at + lane, LANES);
        }
    }
    for (int64_t at = whole; at < depth; at += LANES) {
        add_products(format, &tile, &rows, n_inputs, at, lanes_at(at, depth));
    }
    FOR_TILE (row, WEIGHT_ROWS, index, n_inputs) {
        if (row < n_columns) {
            int64_t place = (first_row + index) * matmul->columns + column + row;
            float sum = sum_lanes(tile.sums[row][index]);
            sum += matmul->bias ? matmul->bias[column + row] : 0;
            matmul->c[place] = matmul->addend ? sum + matmul->addend[place] : sum;
        }
    }
}

INLINE void multiply_columns(Format format, const Job *job, int64_t start, int64_t end) {
    const int64_t rows = job->matmul->rows;
    for (int64_t column = start; column < end; column += WEIGHT_ROWS) {
        int64_t row = 0;
        for (; row + INPUT_ROWS <= rows; row += INPUT_ROWS) {
            multiply_tile(format, job, row, INPUT_ROWS, column);
        }
        for (; row < rows; row++) {
            multiply_tile(format, job, row, 1, column);
        }
    }
}

static void multiply_part(const void *untyped, int64_t index, float *scratch) {
    (void)scratch;
    const Job *job = untyped;
    int64_t start = index * job->columns_per_task;
    int64_t end = smaller(start + job->columns_per_task, job->matmul->columns);
    WITH_FORMAT(job->matmul->b.format, multiply_columns, job, start, end);
}

void multiply_few_rows(Call *call, const Matmul *matmul) {
    const int64_t depth = matmul->depth;
    const int64_t stride = round_up(depth, INT8_BLOCK);
    float *a = temporary(call, matmul->rows * stride);
    for (int64_t row = 0; row < matmul->rows; row++) {
        memcpy(a + row * stride, matmul->a + row * depth, depth * sizeof(float));
        memset(a + row * stride + depth, 0, (stride - depth) * sizeof(float));
    }
    // Whole cache lines of results, so that threads do not write to the same one.
    int64_t columns = round_up(divide_up(BYTES_PER_TASK, matmul->b.row_bytes), CACHE_LINE / 4);
    Job job = {matmul, a, stride, columns};
    run_tasks(call, multiply_part, &job, divide_up(matmul->columns, columns), 0);
}
