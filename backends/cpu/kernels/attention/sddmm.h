/* A number for each entry and head, from the entry's own row and the row that it gathers. */
#pragma once

#include "attention/entries.h"

enum pairing {
    PAIR_DOT,        /* <own, other> */
    PAIR_SHARED_DOT, /* the same, where all heads read one head of `other` */
    PAIR_GATV2,      /* <vector, leaky(own + other)> */
};

struct sddmm {
    struct dense own;
    struct gathered other;
    int64_t width; /* of a head, padded */
    const real *vector;
    real slope;
};

INLINE void pair_heads(const enum pairing pairing, const int heads, vec *sums,
                       const struct sddmm *job, const real *own, const real *other, int64_t head) {
    const int64_t other_step = pairing == PAIR_SHARED_DOT ? 0 : job->other.head_step;
    UNROLLED for (int h = 0; h < heads; h++) sums[h] = (vec){0};
    int64_t column = 0;
    do {
        UNROLLED for (int h = 0; h < heads; h++) {
            vec left = load(own + (head + h) * job->own.head_step + column);
            vec right = load(other + (head + h) * other_step + column);
            if (pairing == PAIR_GATV2)
                sums[h] += load(job->vector + (head + h) * job->width + column) *
                           leaky(left + right, job->slope);
            else
                sums[h] += left * right;
        }
    } while ((column += LANES) < job->width);
}

INLINE void pair_entries(const enum pairing pairing, real *out, const struct entries entries,
                         const struct sddmm job) {
    for (int64_t entry = 0; entry < entries.count; entry++, out += entries.padded_heads) {
        prefetch_near(job.other.rows[entry + GATHER_LOOKAHEAD], job.other.prefetched_bytes);
        prefetch_aside(&entries, entry);
        const real *own = job.own.data + entries.owners[entry] * job.own.row_step;
        const real *other = job.other.rows[entry];
        vec sums[HEAD_LANES];
        int64_t head = 0;
        for (; head + HEAD_LANES <= entries.heads; head += HEAD_LANES) {
            pair_heads(pairing, HEAD_LANES, sums, &job, own, other, head);
            store_heads(out + head, sum_lanes_of_each(sums));
        }
        if (head < entries.heads) store_heads(out + head, (head_vec){0});
        for (; head < entries.heads; head++) {
            pair_heads(pairing, 1, sums, &job, own, other, head);
            out[head] = sum_lanes(sums[0]);
        }
    }
}

static real *dot_products(struct entries *entries, struct dense own, struct gathered other,
                          int64_t width) {
    real *out = take_by_head(entries, entries->count);
    if (other.head_step == 0)
        pair_entries(PAIR_SHARED_DOT, out, *entries, (struct sddmm){own, other, width});
    else
        pair_entries(PAIR_DOT, out, *entries, (struct sddmm){own, other, width});
    return out;
}

static real *gatv2_scores(struct entries *entries, const struct sddmm *job) {
    real *out = take_by_head(entries, entries->count);
    pair_entries(PAIR_GATV2, out, *entries, *job);
    return out;
}
