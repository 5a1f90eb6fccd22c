/* The rows of a tensor, taken in the order of a plan. */
#pragma once

#include "vector.h"

struct rows {
    char *data;
    const int64_t *order; /* NULL when position and row are the same */
    int64_t stride;       /* in bytes */
    int64_t element_size;
};

INLINE struct rows rows_of(int64_t data, const int64_t *order, int64_t width, enum dtype dtype) {
    return (struct rows){address(data), order, width * element_size(dtype), element_size(dtype)};
}

INLINE char *row_at(const struct rows *rows, int64_t position, int64_t column) {
    int64_t row = rows->order ? rows->order[position] : position;
    return rows->data + row * rows->stride + column * rows->element_size;
}

/* The same rows without their first columns. */
INLINE struct rows from_column(const struct rows *rows, int64_t column) {
    struct rows rest = *rows;
    rest.data += column * rest.element_size;
    return rest;
}

/* A run of columns or of positions. */
struct span {
    int64_t start, count;
};

INLINE struct span nth_block(int64_t index, int64_t size, int64_t total) {
    return (struct span){index * size, min(size, total - index * size)};
}

/* The segment that holds `position`, which must be below `ptr[segments]`. */
INLINE int64_t segment_at(const int64_t *ptr, int64_t segments, int64_t position) {
    int64_t low = 0, high = segments;
    while (high - low > 1) {
        int64_t middle = low + (high - low) / 2;
        if (ptr[middle] <= position)
            low = middle;
        else
            high = middle;
    }
    return low;
}
