/* Cuts a plan into splits of about equal cost, for ops that reduce each segment to one result.
 *
 * A split is either a run of whole segments or one part of a long segment. A part writes a partial
 * result to a slot of its own, and a segment's slots are added in order afterwards: first each
 * group of parts, then the groups in double. Where there are few threads, a split may be a whole
 * group and add it up as it goes, which saves most of the slots. The cuts and the order depend on
 * the sizes alone, so neither timing nor the number of threads can change the bits. */
#pragma once

#include "convert.h"
#include "runtime/memory.h"

enum { WHOLE = -1, PART_GROUP = 8, ADDED_COLUMNS = 256 };

struct split {
    int64_t first_segment, end_segment;
    int64_t start, end; /* positions */
    int64_t slot;       /* WHOLE, or where a part's result goes */
    int64_t part_rows;  /* at most */
};

struct long_segment {
    int64_t segment, first_slot, slots;
};

struct splits {
    struct split *list; /* the only allocation, for the caller to free */
    struct long_segment *long_segments;
    int64_t count, long_count, slots;
    bool whole_groups;
};

/* Costs are in rows: a split has about `split_cost`, and any segment adds `segment_cost`. */
static enum status cut_into_splits(struct splits *splits, const int64_t *ptr, int64_t segments,
                                   int64_t split_cost, int64_t segment_cost, bool whole_groups) {
    /* A share of the cost brings at most two parts and the short run that they interrupt. */
    int64_t shares = (ptr[segments] + segments * segment_cost) / split_cost + 1;
    struct split *list = allocate(shares, 3 * sizeof *list + sizeof(struct long_segment));
    if (!list) return OUT_OF_MEMORY;
    *splits = (struct splits){.list = list, .long_segments = (void *)(list + 3 * shares)};
    splits->whole_groups = whole_groups;

    int64_t segment = 0;
    while (segment < segments) {
        int64_t first = segment, start = ptr[first], rows = ptr[first + 1] - start;
        if (rows > split_cost) {
            int64_t part_rows = block_size(rows, split_cost, 1);
            int64_t size = whole_groups ? PART_GROUP * part_rows : part_rows;
            splits->long_segments[splits->long_count++] =
                (struct long_segment){first, splits->slots, divide_up(rows, size)};
            for (int64_t done = 0; done < rows; done += size)
                list[splits->count++] =
                    (struct split){first, first + 1, start + done, start + min(rows, done + size),
                                   splits->slots++, part_rows};
            segment++;
            continue;
        }
        while (segment < segments && ptr[segment + 1] - ptr[segment] <= split_cost &&
               ptr[segment] - start + (segment - first) * segment_cost < split_cost)
            segment++;
        list[splits->count++] =
            (struct split){first, segment, start, ptr[segment], WHOLE, split_cost};
    }
    return DONE;
}

/* Adds up `count` columns of a segment's slots. Slots are `stride` elements apart. */
static void add_parts(const struct splits *splits, const struct long_segment *whole,
                      enum dtype dtype, char *out, const real *partials, int64_t stride,
                      int64_t count) {
    int64_t group = splits->whole_groups ? 1 : PART_GROUP;
    partials += whole->first_slot * stride;
    for (int64_t column = 0; column < count; column += ADDED_COLUMNS) {
        int64_t width = min(ADDED_COLUMNS, count - column);
        double totals[ADDED_COLUMNS];
        real sums[ADDED_COLUMNS];
        for (int64_t j = 0; j < width; j++) totals[j] = 0;
        for (int64_t first = 0; first < whole->slots; first += group) {
            for (int64_t j = 0; j < width; j++) sums[j] = 0;
            for (int64_t slot = first; slot < min(first + group, whole->slots); slot++)
                for (int64_t j = 0; j < width; j++) sums[j] += partials[slot * stride + column + j];
            for (int64_t j = 0; j < width; j++) totals[j] += sums[j];
        }
        for (int64_t j = 0; j < width; j++) sums[j] = totals[j];
        narrow(dtype, out + column * element_size(dtype), sums, width);
    }
}
