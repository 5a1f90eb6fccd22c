/* An int32 index. Each task widens the stretch that it reads into its scratch, which costs little
 * beside the rows that it gathers, and leaves the loops over them with one kind of index. */
#pragma once

#include "rows.h"

/* `rows` in the order of `index32`, for the positions from `start` up to `end` alone. Without an
 * `index32` they keep their own order. */
static struct rows widen_index(struct rows rows, const int32_t *index32, int64_t start, int64_t end,
                               int64_t *scratch) {
    if (!index32) return rows;
    for (int64_t position = start; position < end; position++)
        scratch[position - start] = index32[position];
    rows.order = address((intptr_t)scratch - start * sizeof *scratch);
    return rows;
}
