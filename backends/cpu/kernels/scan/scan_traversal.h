/* The order in which a scan meets rows and segments, and its division into stretches.
 *
 * The batches are laid end to end, and a *step* counts rows from where the scan begins: in reverse,
 * from the last row of the last batch. Segments are counted likewise, within their batch. */
#pragma once

#include "rows.h"
#include "runtime/memory.h"

struct traversal {
    const int64_t *ptr;
    int64_t segments, batches, length;
    bool reverse;
};

struct place {
    int64_t batch, segment;
};

INLINE int64_t total_steps(const struct traversal *traversal) {
    return traversal->batches * traversal->length;
}

INLINE int64_t first_step(const struct traversal *traversal, int64_t batch, int64_t segment) {
    return traversal->reverse
               ? (batch + 1) * traversal->length - traversal->ptr[traversal->segments - segment]
               : batch * traversal->length + traversal->ptr[segment];
}

static struct place place_of(const struct traversal *traversal, int64_t step) {
    int64_t batch = step / traversal->length, position = step % traversal->length;
    if (traversal->reverse) position = traversal->length - 1 - position;
    int64_t segment = segment_at(traversal->ptr, traversal->segments, position);
    return (struct place){batch, traversal->reverse ? traversal->segments - 1 - segment : segment};
}

static struct span segment_around(const struct traversal *traversal, int64_t step) {
    struct place place = place_of(traversal, step);
    int64_t start = first_step(traversal, place.batch, place.segment);
    return (struct span){start, first_step(traversal, place.batch, place.segment + 1) - start};
}

INLINE struct place next_place(const struct traversal *traversal, struct place place) {
    return place.segment + 1 < traversal->segments ? (struct place){place.batch, place.segment + 1}
                                                   : (struct place){place.batch + 1, 0};
}

/* The first segment to start at `step` or later, leaving out empty ones at `step`. */
static struct place place_from(const struct traversal *traversal, int64_t step) {
    if (step == total_steps(traversal)) return (struct place){traversal->batches, 0};
    struct place place = place_of(traversal, step);
    bool has_begun = first_step(traversal, place.batch, place.segment) < step;
    return has_begun ? next_place(traversal, place) : place;
}

/* Where a segment that is not empty starts, and its row in a tensor of [segments][batches]. */
struct start {
    int64_t step, state_row;
};

enum { SEGMENT_RUN = 256 }; /* after so many that are all empty, a search beats a walk */

/* Lists the starts from `*next` on that come before the step `end`, and moves `*next` past them.
 * Returns their number. The list needs room for one more. */
INLINE int64_t list_starts(const bool reverse, struct traversal traversal, struct place *next,
                           int64_t end, struct start *starts) {
    traversal.reverse = reverse;
    struct place place = *next;
    struct start *start = starts;
    const int64_t last_row = traversal.segments * traversal.batches - 1;
    int64_t step = first_step(&traversal, place.batch, place.segment);
    while (step < end) {
        int64_t run_step = step, run_end = min(place.segment + SEGMENT_RUN, traversal.segments);
        for (; place.segment < run_end && step < end; place.segment++) {
            int64_t following = first_step(&traversal, place.batch, place.segment + 1);
            int64_t row = place.segment * traversal.batches + place.batch;
            *start = (struct start){step, reverse ? last_row - row : row};
            start += following > step;
            step = following;
        }
        if (place.segment == traversal.segments)
            place = (struct place){place.batch + 1, 0};
        else if (step == run_step)
            place = place_from(&traversal, step);
    }
    *next = place;
    return start - starts;
}

enum { UNCHAINED = -1 };

/* Either a run of whole segments or one link in the chain that a long segment is cut into. */
struct stretch {
    struct span steps;
    int64_t chain, link;
    bool is_last;
};

struct stretches {
    struct stretch *list; /* for the caller to free */
    int64_t count, chains;
};

/* A stretch has about `size` steps, but only segments longer than `longest_whole` are cut. */
static enum status cut_into_stretches(struct stretches *stretches,
                                      const struct traversal *traversal, int64_t size,
                                      int64_t longest_whole) {
    int64_t total = total_steps(traversal);
    longest_whole = max(longest_whole, size);
    /* A long segment adds at most a short link and the short run that it interrupts. */
    struct stretch *list = allocate(3 * (total / size + 1), sizeof *list);
    if (!list) return OUT_OF_MEMORY;
    int64_t count = 0, chains = 0;
    for (int64_t step = 0; step < total;) {
        struct span last = segment_around(traversal, min(step + size, total) - 1);
        bool is_long = last.count > longest_whole;
        int64_t end = last.start + last.count, whole_end = is_long ? last.start : end;
        if (whole_end > step) list[count++] = (struct stretch){{step, whole_end - step}, UNCHAINED};
        if (is_long) {
            for (int64_t at = last.start, link = 0; at < end; at += size, link++)
                list[count++] =
                    (struct stretch){{at, min(size, end - at)}, chains, link, at + size >= end};
            chains++;
        }
        step = end;
    }
    *stretches = (struct stretches){list, count, chains};
    return DONE;
}
