/* The derivatives of GATv2's score, <vector, leaky(x)> with x = own + other, summed for each row.
 * The score is symmetric in its two ends, so this serves both targets and sources. */
#pragma once

#include "attention/sddmm.h"

enum { GATV2_VECTORS = 4 }; /* in a tile, at most */

struct gatv2_sums {
    struct sddmm score;
    const real *d_scores;
    struct dense out; /* gets the gradient of `own` */
    bool adds;        /* to what `out` holds */
    real *d_vector;   /* NULL, or a presented row to add to */
};

INLINE void gatv2_tile(const bool has_d_vector, const int vectors, const struct entries *entries,
                       const struct gatv2_sums *job, int64_t row, int64_t head, int64_t column) {
    const struct sddmm *score = &job->score;
    const real *own = score->own.data + row * score->own.row_step;
    const int64_t first = head * score->width + column, end = entries->starts[row + 1];
    vec sums[GATV2_VECTORS], by_vector[GATV2_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) sums[v] = by_vector[v] = (vec){0};
    for (int64_t entry = entries->starts[row]; entry < end; entry++) {
        const real *other = score->other.rows[entry];
        const real *coming = score->other.rows[entry + GATHER_LOOKAHEAD];
        vec d_score = repeated(job->d_scores[entry * entries->padded_heads + head]);
        vec sloped = d_score * score->slope;
        UNROLLED for (int v = 0; v < vectors; v++) {
            int64_t at = first + v * LANES;
            if (v * VECTOR_BYTES % CACHE_LINE == 0) __builtin_prefetch(coming + at);
            vec x = load(own + at) + load(other + at), gated = if_positive(x, d_score, sloped);
            sums[v] += gated;
            if (has_d_vector) by_vector[v] += gated * x;
        }
    }
    real *out = job->out.data + row * job->out.row_step;
    /* A row without entries gets zeros, even from a vector that is not finite. */
    const real_bits is_used = -(real_bits)(entries->starts[row] < end);
    UNROLLED for (int v = 0; v < vectors; v++) {
        int64_t at = first + v * LANES;
        vec grad = (vec)((vec_mask)(sums[v] * load(score->vector + at)) & is_used);
        store(out + at, job->adds ? load(out + at) + grad : grad);
        if (has_d_vector) store(job->d_vector + at, load(job->d_vector + at) + by_vector[v]);
    }
}

INLINE void gatv2_tiles(const bool has_d_vector, const struct entries entries,
                        const struct gatv2_sums job) {
    const int64_t width = job.score.width;
    for (int64_t row = 0; row < entries.rows; row++)
        for (int64_t head = 0; head < entries.heads; head++) {
            int64_t column = 0;
            UNROLLED for (int halvings = 0; halvings < 3; halvings++) {
                const int vectors = GATV2_VECTORS >> halvings;
                for (; column + vectors * LANES <= width; column += vectors * LANES)
                    gatv2_tile(has_d_vector, vectors, &entries, &job, row, head, column);
            }
        }
}

static void sum_gatv2_gradients(const struct entries *entries, const struct gatv2_sums *job) {
    if (job->d_vector)
        gatv2_tiles(true, *entries, *job);
    else
        gatv2_tiles(false, *entries, *job);
}
