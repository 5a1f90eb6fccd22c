/* The inner product loop, shared by every op that multiplies matrices.
 *
 * A strip is up to TILE_ROWS rows of the left operand. It stays in the first-level cache while
 * the panels stream past, and each pair of strip and panel is a tile, summed in registers. Every
 * row has its own pointer, which is how a permutation costs no copy. */
#pragma once

#include "lookahead.h"
#include "panels.h"

/* out[i][j] = addend[i][j] + the sum over d of left[i][d * step] * right[d][j] */
struct strip {
    int64_t rows, step;
    const real *left[TILE_ROWS];
    const real *addend[TILE_ROWS]; /* all NULL for none; may be `out` */
    real *out[TILE_ROWS];
};

INLINE void multiply_tile(const int rows, const int vectors, const struct strip *strip,
                          const real *panel, int64_t depth, int64_t column, int64_t last_lanes) {
    vec sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = (vec){0};

    const real *end = panel + depth * PANEL_WIDTH;
    for (int64_t at = 0; panel < end; panel += PANEL_WIDTH, at += strip->step) {
        vec right[TILE_VECTORS];
        UNROLLED for (int j = 0; j < vectors; j++) right[j] = load(panel + j * LANES);
        UNROLLED for (int i = 0; i < rows; i++) {
            real left = strip->left[i][at];
            UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] += left * right[j];
        }
    }

    /* Added last, so that the terms are not rounded at the size of a larger running total. */
    if (strip->addend[0])
        UNROLLED for (int i = 0; i < rows; i++)
            UNROLLED for (int j = 0; j < vectors; j++)
                sums[i][j] += load_as(REAL_DTYPE, (const char *)strip->addend[i],
                                      column + j * LANES, j < vectors - 1 ? LANES : last_lanes);
    UNROLLED for (int i = 0; i < rows; i++) {
        char *out = (char *)strip->out[i];
        UNROLLED for (int j = 0; j < vectors; j++)
            store_as(REAL_DTYPE, out, column + j * LANES, sums[i][j],
                     j < vectors - 1 ? LANES : last_lanes);
    }
}

INLINE void multiply_rows(const int rows, const struct strip *strip, struct panels right,
                          struct lookahead *ahead) {
    const real *panel = right.data;
    int64_t column = 0;
    for (; column + PANEL_WIDTH <= right.width; column += PANEL_WIDTH) {
        look_ahead(ahead);
        multiply_tile(rows, TILE_VECTORS, strip, panel, right.depth, column, LANES);
        panel += panel_stride(right.depth);
    }
    if (column == right.width) return;
    look_ahead(ahead);
    int64_t needed = divide_up(right.width - column, LANES);
    int64_t last_lanes = right.width - column - (needed - 1) * LANES;
    UNROLLED for (int vectors = 1; vectors <= TILE_VECTORS; vectors++)
        if (vectors == needed)
            multiply_tile(rows, vectors, strip, panel, right.depth, column, last_lanes);
}

/* One function for each number of rows, so that each has the registers to itself. */
#define STRIP_OF(rows)                                                                    \
    static void multiply_##rows##_rows(const struct strip *strip, struct panels right,    \
                                       struct lookahead *ahead) {                         \
        if (rows <= TILE_ROWS) multiply_rows(rows, strip, right, ahead);                  \
    }
STRIP_OF(1) STRIP_OF(2) STRIP_OF(3) STRIP_OF(4) STRIP_OF(5) STRIP_OF(6)

/* Takes one step of `ahead` for each tile. */
INLINE void multiply_strip(const struct strip *strip, struct panels right,
                           struct lookahead *ahead) {
    _Static_assert(TILE_ROWS <= 6, "a strip this tall needs its function");
    static void (*const by_rows[])(const struct strip *, struct panels, struct lookahead *) = {
        multiply_1_rows, multiply_2_rows, multiply_3_rows,
        multiply_4_rows, multiply_5_rows, multiply_6_rows,
    };
    by_rows[strip->rows - 1](strip, right, ahead);
}
