/* Prefetches coming rows of two tensors, a few cache lines at each step. A burst would stall until
 * most of it had arrived, whereas a share for each tile arrives while that tile is multiplied. */
#pragma once

#include "rows.h"

enum { LOOKAHEAD_MIN_ROWS = 8, LOOKAHEAD_BYTES = 6 << 10 };

struct lookahead {
    const struct rows *rows[2];
    struct span columns[2];
    int64_t position, end; /* the rows still to prefetch */
    int64_t lines_per_step;
    int tensor;           /* whose row comes next */
    uintptr_t line, stop; /* what is left of the row before it */
};

INLINE int64_t row_bytes(const struct lookahead *ahead, int tensor) {
    return ahead->columns[tensor].count * ahead->rows[tensor]->element_size;
}

/* The most lines that one position's two rows can lie on. */
INLINE int64_t lines_per_position(const struct lookahead *ahead) {
    int64_t lines = 0;
    for (int tensor = 0; tensor < 2; tensor++) {
        bool straddles = ahead->rows[tensor]->stride % CACHE_LINE != 0;
        lines += max(1, divide_up(row_bytes(ahead, tensor), CACHE_LINE) + straddles);
    }
    return lines;
}

/* Sets the pace at which `steps` steps cover `positions` positions. */
INLINE void pace(struct lookahead *ahead, int64_t positions, int64_t steps) {
    ahead->lines_per_step = divide_up(positions * lines_per_position(ahead), steps);
}

/* How many positions ahead to stay, to cover the time that memory takes to answer. */
INLINE int64_t lookahead_distance(const struct lookahead *ahead) {
    return max(LOOKAHEAD_MIN_ROWS, LOOKAHEAD_BYTES / CACHE_LINE / lines_per_position(ahead));
}

INLINE void look_ahead(struct lookahead *ahead) {
    uintptr_t line = ahead->line, stop = ahead->stop;
    for (int64_t left = ahead->lines_per_step; left > 0; left--, line += CACHE_LINE) {
        if (line >= stop) {
            if (ahead->position >= ahead->end) break;
            int tensor = ahead->tensor;
            line = (uintptr_t)row_at(ahead->rows[tensor], ahead->position,
                                     ahead->columns[tensor].start);
            stop = line + row_bytes(ahead, tensor);
            line -= line % CACHE_LINE;
            ahead->position += tensor;
            ahead->tensor = !tensor;
        }
        prefetch_line(line);
    }
    ahead->line = line;
    ahead->stop = stop;
}

/* The same for one position's rows at once, for loops that do little work on each. */
INLINE void prefetch_position(const struct lookahead *ahead, int64_t position) {
    if (position >= ahead->end) return;
    UNROLLED for (int tensor = 0; tensor < 2; tensor++)
        prefetch(row_at(ahead->rows[tensor], position, ahead->columns[tensor].start),
                 row_bytes(ahead, tensor));
}
