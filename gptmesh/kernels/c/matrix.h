// A matrix that is stored by rows, as float32, as bfloat16, or as int8 in blocks.
#pragma once

#include "call.h"

enum { INT8_BLOCK = 64 };

typedef struct {
    float scale;
    int8_t values[INT8_BLOCK];
} Int8Block;

// Each is the number of bytes in one unit of a row: an element, or a block.
typedef enum { AS_FLOAT32 = 4, AS_BFLOAT16 = 2, AS_INT8 = sizeof(Int8Block) } Format;

typedef struct {
    const char *data;
    Format format;
    int64_t rows, columns, row_bytes;
} Matrix;

// The input is a float tensor whose first `row_axes` axes are the rows. Or it is packed:
// bytes [rows, units, bytes in a unit], with `columns` elements in a row.
Matrix matrix_input(Call *call, const char *name);

INLINE int64_t bytes_before(Format format, int64_t column) {
    return (format == AS_INT8 ? column / INT8_BLOCK : column) * format;
}

// `column` is a multiple of LANES. With a constant `format`, only its own case is compiled.
INLINE Vector read_row(const char *row, Format format, int64_t column, int64_t count) {
    const void *start = row + bytes_before(format, column);
    if (format == AS_FLOAT32) {
        return load_some(start, count);
    }
    if (format == AS_BFLOAT16) {
        return load_bfloat16(start, count);
    }
    const Int8Block *block = start;
    return first_lanes(load_int8(block->values + column % INT8_BLOCK) * block->scale, count, 0);
}

INLINE void copy_row(Floats to, Matrix matrix, int64_t row) {
    const char *start = matrix.data + row * matrix.row_bytes;
    FOR_VECTORS(i, n, matrix.columns, { put(to, i, read_row(start, matrix.format, i, n), n); });
}

// Calls `function(format, ...)` with the format as a constant.
#define WITH_FORMAT(format, function, ...)                                                         \
    ((format) == AS_FLOAT32    ? function(AS_FLOAT32, __VA_ARGS__)                                 \
     : (format) == AS_BFLOAT16 ? function(AS_BFLOAT16, __VA_ARGS__)                                \
                               : function(AS_INT8, __VA_ARGS__))
