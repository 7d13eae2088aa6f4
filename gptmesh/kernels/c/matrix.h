// A matrix as the kernels read it: plain float32 rows, or packed as kernels/packing.py describes.
//
// A vector lies along a line. A plain matrix's lines are its rows. A packed one is in panels of 16
// interleaved rows, so its lines are its columns.
#pragma once

#include "call.h"
#include "integers.h"

enum { PANEL_ROWS = 16, GROUP_BYTES = 4 * PANEL_ROWS };

// A packed format is named by the bytes of its unit, which is some columns of one panel.
typedef enum {
    PLAIN = 0,
    AS_FLOAT32 = 2 * GROUP_BYTES,
    AS_BFLOAT16 = GROUP_BYTES,
    AS_INT8 = 4 * PANEL_ROWS + 16 * GROUP_BYTES,
    AS_INT4 = 2 * PANEL_ROWS + 4 * GROUP_BYTES,
} Format;

typedef struct {
    const char *data;
    Format format;
    int64_t rows, columns;
    int64_t stride; // The bytes of a row, or of a panel.
} Matrix;

// The input is a float tensor whose first `row_axes` axes are the rows. Or it is packed: bytes
// [panels, units, bytes in a unit], with `n_matrix_rows` and `n_matrix_columns`.
Matrix matrix_input(Call *call, const char *name);

INLINE Matrix plain_matrix(const float *data, int64_t rows, int64_t columns) {
    return (Matrix){(const char *)data, PLAIN, rows, columns, columns * (int64_t)sizeof(float)};
}

// With a constant `format`, only its own case of each of these is compiled.
INLINE bool holds_integers(Format format) { return format == AS_INT8 || format == AS_INT4; }

INLINE int unit_columns(Format format) {
    return format == AS_INT8 ? 64 : format == AS_INT4 ? 32 : 2;
}

INLINE int element_bits(Format format) {
    return format == AS_INT8 ? 8 : format == AS_INT4 ? 4 : format == AS_BFLOAT16 ? 16 : 32;
}

INLINE int64_t scale_bytes(Format format) {
    return format == AS_INT8 ? 4 * PANEL_ROWS : format == AS_INT4 ? 2 * PANEL_ROWS : 0;
}

// Of a unit's rows from `row` on.
INLINE Vector read_scales(Format format, const char *unit, int64_t row) {
    return format == AS_INT8 ? load((const float *)unit + row)
                             : load_bfloat16((const uint16_t *)unit + row, LANES);
}

INLINE const char *unit_at(Format format, Matrix matrix, uint64_t column, uint64_t row) {
    return matrix.data + row / PANEL_ROWS * matrix.stride + column / unit_columns(format) * format;
}

// Where the vector from `at` along a line lies.
INLINE const char *address_in(Format format, Matrix matrix, uint64_t line, uint64_t at) {
    if (format == PLAIN) {
        return matrix.data + line * matrix.stride + at * sizeof(float);
    }
    const uint64_t group = line % unit_columns(format) / (32 / element_bits(format));
    return unit_at(format, matrix, line, at) + scale_bytes(format) + group * GROUP_BYTES +
           at % PANEL_ROWS * 4;
}

// `at` is a multiple of LANES. The lanes from `count` on are zero.
INLINE Vector read_line(Format format, Matrix matrix, uint64_t line, uint64_t at, int64_t count) {
    const float *address = (const float *)address_in(format, matrix, line, at);
    if (format == PLAIN) {
        return load_some(address, count);
    }
    Vector x = load(address);
    if (format != AS_FLOAT32) {
        const int bits = element_bits(format);
        const int lowest_bit = (int)(line % 2 * 16 + line % (32 / bits) / 2 * bits);
        const Integers field = (Integers)((Bits)x << (32 - bits - lowest_bit));
        x = format == AS_BFLOAT16 ? (Vector)(field & ~0xFFFF)
                                  : to_floats(field >> (32 - bits)) *
                                        read_scales(format, unit_at(format, matrix, line, at),
                                                    (int)(at % PANEL_ROWS));
    }
    return first_lanes(x, count, 0);
}

// Calls `function(format, ...)` with the format as a constant.
#define WITH_PACKED_FORMAT(format, function, ...)                                                  \
    ((format) == AS_FLOAT32    ? function(AS_FLOAT32, __VA_ARGS__)                                 \
     : (format) == AS_BFLOAT16 ? function(AS_BFLOAT16, __VA_ARGS__)                                \
     : (format) == AS_INT8     ? function(AS_INT8, __VA_ARGS__)                                    \
                               : function(AS_INT4, __VA_ARGS__))
#define WITH_FORMAT(format, function, ...)                                                         \
    ((format) == PLAIN ? function(PLAIN, __VA_ARGS__)                                              \
                       : WITH_PACKED_FORMAT(format, function, __VA_ARGS__))

// Copies rows that lie within one vector of a packed matrix, or any rows of a plain one.
void copy_rows(Floats to, Matrix matrix, int64_t first, int64_t count);
