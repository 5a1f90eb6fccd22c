/* Products with only a few columns, such as a scoring head's. A tile would leave most lanes idle,
 * so these loops lay their vectors along the long side instead. */
#pragma once

#include "matmul/tile.h"

enum {
    THIN_WIDTH = LANES / 2, /* at most */
    LANE_SUM_COST = 8,      /* in multiply-adds of whole vectors */
    THIN_GROUP = 4,         /* rows that `add_thin_outer` takes at once */
};

INLINE bool is_thin(int64_t depth, int64_t width) {
    return width <= THIN_WIDTH && width * (depth / LANES + LANE_SUM_COST) < depth / 2;
}

/* Stores each column contiguously, padded with zeros to whole vectors. Steps are in elements. */
static void pack_thin(struct panels columns, enum dtype dtype, const char *from, int64_t row_step,
                      int64_t column_step) {
    int64_t padded = round_up(columns.depth, LANES);
    for (int64_t j = 0; j < columns.width; j++) {
        real *to = columns.data + j * padded;
        const char *column = from + j * column_step * element_size(dtype);
        if (row_step == 1)
            widen(to, dtype, column, columns.depth);
        else
            for (int64_t d = 0; d < padded; d++)
                to[d] = d < columns.depth ? load_one(dtype, column, d * row_step) : 0;
    }
}

/* As `multiply_strip` with a step of 1, for what `pack_thin` has packed. */
static void multiply_thin_strip(const struct strip *strip, struct right columns,
                                struct lookahead *ahead) {
    int64_t whole = columns.depth / LANES * LANES, rest = columns.depth - whole;
    for (int64_t i = 0; i < strip->rows; i++) {
        prefetch_position(ahead, ahead->position + i);
        const real *left = strip->left[i];
        for (int64_t j = 0; j < columns.width; j++) {
            const real *right = columns.data + j * round_up(columns.depth, LANES);
            vec sum = rest ? load_first(left + whole, rest) * load(right + whole) : (vec){0};
            for (int64_t d = 0; d < whole; d += LANES) sum += load(left + d) * load(right + d);
            strip->out[i][j] = sum_lanes(sum) + (strip->addend[i] ? strip->addend[i][j] : 0);
        }
    }
}

INLINE void add_scaled_rows(const int rows, real *total, enum dtype dtype, const char *const *left,
                            const real *scales, int64_t start, int64_t lanes) {
    vec sum = load(total + start);
    UNROLLED for (int i = 0; i < rows; i++)
        sum += scales[i] * load_as(dtype, left[i], start, lanes);
    store(total + start, sum);
}

/* totals[j][d] += the sum over i of right[i][j] * left[i][d], for d below `length`.
 * totals[j][length] takes the sum of right[i][j] alone. Rows of `totals` are `stride` apart. */
INLINE void add_thin_outer(const int rows, real *totals, int64_t stride, enum dtype dtype,
                           const char *const *left, int64_t length, const char *const *right,
                           int64_t width) {
    for (int64_t j = 0; j < width; j++, totals += stride) {
        real scales[THIN_GROUP], plain_sum = totals[length];
        UNROLLED for (int i = 0; i < rows; i++) {
            scales[i] = load_one(dtype, right[i], j);
            plain_sum += scales[i];
        }
        int64_t d = 0;
        for (; d + LANES <= length; d += LANES)
            add_scaled_rows(rows, totals, dtype, left, scales, d, LANES);
        if (d < length) add_scaled_rows(rows, totals, dtype, left, scales, d, length - d);
        totals[length] = plain_sum;
    }
}
