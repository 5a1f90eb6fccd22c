/* Prefetches the coming rows of two tensors while a tile is multiplied. A burst would stall until
 * most of it had arrived, so each tile lists its share of the cache lines, and asks for one at each
 * turn of its loop. */
#pragma once

#include "rows.h"

enum {
    LOOKAHEAD_MIN_ROWS = 8,
    LOOKAHEAD_BYTES = 6 << 10,
    LISTED_LINES = 256, /* for one tile, at most */
    LIST_STEP = VECTOR_BYTES / sizeof(uintptr_t),
};

struct lookahead {
    const struct rows *rows[2];
    struct span columns[2];
    int64_t position, end; /* the rows still to prefetch */
    int64_t positions_per_tile;
};

typedef uintptr_t line_list[LISTED_LINES + LIST_STEP];

INLINE int64_t row_bytes(const struct lookahead *ahead, int tensor) {
    return ahead->columns[tensor].count * ahead->rows[tensor]->element_size;
}

/* About how many lines one position's two rows lie on. They may straddle two more. */
INLINE int64_t lines_per_position(const struct lookahead *ahead) {
    return max(1, divide_up(row_bytes(ahead, 0), CACHE_LINE)) +
           max(1, divide_up(row_bytes(ahead, 1), CACHE_LINE));
}

/* Sets the pace at which `tiles` tiles cover `positions` positions. */
INLINE void pace(struct lookahead *ahead, int64_t positions, int64_t tiles) {
    ahead->positions_per_tile =
        min(divide_up(positions, tiles), LISTED_LINES / (lines_per_position(ahead) + 2));
}

/* How many positions ahead to stay, to cover the time that memory takes to answer. */
INLINE int64_t lookahead_distance(const struct lookahead *ahead) {
    return max(LOOKAHEAD_MIN_ROWS, LOOKAHEAD_BYTES / CACHE_LINE / lines_per_position(ahead));
}

/* Returns the new end of the list, past which it may write less than LIST_STEP entries. */
INLINE uintptr_t *list_range(uintptr_t *list, const char *start, int64_t bytes) {
    typedef uintptr_t entries __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));
    entries lines;
    UNROLLED for (int i = 0; i < LIST_STEP; i++) lines[i] = i * CACHE_LINE;
    lines += (uintptr_t)start;
    int64_t count = ((uintptr_t)start % CACHE_LINE + bytes + CACHE_LINE - 1) / CACHE_LINE;
    for (int64_t i = 0; i < count; i += LIST_STEP, lines += LIST_STEP * CACHE_LINE)
        *(entries *)(list + i) = lines;
    return list + count;
}

/* Lists an address in each line of the next tile's share, and returns their number. */
INLINE int64_t list_lines(struct lookahead *ahead, line_list list) {
    int64_t first = ahead->position, count = min(ahead->positions_per_tile, ahead->end - first);
    if (count <= 0) return 0;
    ahead->position += count;
    uintptr_t *end = list;
    UNROLLED for (int tensor = 0; tensor < 2; tensor++) {
        const struct rows rows = *ahead->rows[tensor];
        int64_t bytes = row_bytes(ahead, tensor), column = ahead->columns[tensor].start;
        if (!rows.order && bytes == rows.stride)
            end = list_range(end, row_at(&rows, first, 0), count * bytes);
        else
            for (int64_t i = 0; i < count; i++)
                end = list_range(end, row_at(&rows, first + i, column), bytes);
    }
    return end - list;
}

/* Prefetches one position's rows at once, for loops that do little work on each. */
INLINE void prefetch_position(const struct lookahead *ahead, int64_t position) {
    if (position >= ahead->end) return;
    UNROLLED for (int tensor = 0; tensor < 2; tensor++)
        prefetch(row_at(ahead->rows[tensor], position, ahead->columns[tensor].start),
                 row_bytes(ahead, tensor));
}
