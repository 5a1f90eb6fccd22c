/* Cuts a plan into pieces of about equal cost, for ops that reduce each segment to one result.
 *
 * A piece is either a run of whole segments or one part of a long segment. A part writes a partial
 * result to a slot of its own, and a segment's slots are added in order afterwards. The cuts depend
 * on the sizes alone, so neither timing nor the number of threads can change the bits. */
#pragma once

#include "convert.h"
#include "memory.h"

enum { WHOLE = -1 };

struct piece {
    int64_t first_segment, end_segment;
    int64_t start, end; /* positions */
    int64_t slot;       /* WHOLE, or where a part's result goes */
};

struct long_segment {
    int64_t segment, first_slot, slots;
};

struct pieces {
    struct piece *list; /* the only allocation, for the caller to free */
    struct long_segment *long_segments;
    int64_t count, long_count, slots;
};

/* Costs are in rows: a piece has about `piece_cost`, and any segment adds `segment_cost`. */
static enum status cut_into_pieces(struct pieces *pieces, const int64_t *ptr, int64_t segments,
                                   int64_t piece_cost, int64_t segment_cost) {
    /* A share of the cost brings at most two parts and the short run that they interrupt. */
    int64_t shares = (ptr[segments] + segments * segment_cost) / piece_cost + 1;
    struct piece *list = allocate(shares, 3 * sizeof *list + sizeof(struct long_segment));
    if (!list) return OUT_OF_MEMORY;
    *pieces = (struct pieces){.list = list, .long_segments = (void *)(list + 3 * shares)};

    int64_t segment = 0;
    while (segment < segments) {
        int64_t first = segment, start = ptr[first], rows = ptr[first + 1] - start;
        if (rows > piece_cost) {
            int64_t size = block_size(rows, piece_cost, 1), parts = divide_up(rows, size);
            pieces->long_segments[pieces->long_count++] =
                (struct long_segment){first, pieces->slots, parts};
            for (int64_t done = 0; done < rows; done += size)
                list[pieces->count++] =
                    (struct piece){first, first + 1, start + done, start + min(rows, done + size),
                                   pieces->slots++};
            segment++;
            continue;
        }
        while (segment < segments && ptr[segment + 1] - ptr[segment] <= piece_cost &&
               ptr[segment] - start + (segment - first) * segment_cost < piece_cost)
            segment++;
        list[pieces->count++] = (struct piece){first, segment, start, ptr[segment], WHOLE};
    }
    return DONE;
}

/* Adds up, in double, `parts` rows of `count` partial results that are `stride` elements apart. */
static void add_parts(enum dtype dtype, char *out, const real *partials, int64_t parts,
                      int64_t stride, int64_t count) {
    typedef double wide_vec __attribute__((vector_size(LANES * sizeof(double))));
    for (int64_t column = 0; column < count; column += LANES) {
        int64_t lanes = min(LANES, count - column);
        wide_vec total = {0};
        for (int64_t part = 0; part < parts; part++) {
            vec terms = load_as(REAL_DTYPE, (const char *)partials, part * stride + column, lanes);
            total += __builtin_convertvector(terms, wide_vec);
        }
        store_as(dtype, out, column, __builtin_convertvector(total, vec), lanes);
    }
}
