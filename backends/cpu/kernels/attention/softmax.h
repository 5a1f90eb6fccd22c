/* The steps of a softmax over each row's entries, and of its derivative. */
#pragma once

#include <math.h>

#include "attention/entries.h"

/* Each row's largest score. It is never -inf, so that scores of -inf get powers of 0, not NaN.
 * A NaN may be passed over here, since its power spoils the row's total anyway. */
static void find_peaks(real *peaks, const struct entries entries, const real *scores) {
    const head_vec lowest = for_all_heads(LOWEST_REAL);
    head_vec peak = lowest;
    FOR_ENTRY_HEADS(entries) {
        /* The cap restarts the peak at a row's first entry, and is quicker than a choice. */
        head_mask is_later = (head_mask){0} + entries.is_later[entry];
        head_vec score = larger_heads(load_heads(scores + at), lowest);
        head_vec cap = pick_heads(is_later, for_all_heads(INFINITY), lowest);
        peak = larger_heads(smaller_heads(peak, cap), score);
        store_heads(peaks + entries.owners[entry] * step + head, peak);
    }
}

/* Turns each score into e^(score - peak). */
static void raise_scores(real *scores, const struct entries entries, const real *peaks) {
    FOR_ENTRY_HEADS(entries) {
        head_vec peak = load_heads(peaks + entries.owners[entry] * step + head);
        store_heads(scores + at, load_heads(scores + at) - peak);
    }
    for (int64_t at = 0; at < entries.count * entries.padded_heads; at += LANES)
        store(scores + at, exp_of_negative(load(scores + at)));
}

/* Turns the powers into weights, and each total into its inverse. A total is at least 1, the power
 * of the peak, unless all the powers are 0. */
static void divide_powers(real *powers, const struct entries entries, real *totals) {
    for (int64_t at = 0; at < entries.rows * entries.padded_heads; at += HEAD_LANES)
        store_heads(totals + at, 1 / larger_heads(for_all_heads(1), load_heads(totals + at)));
    FOR_ENTRY_HEADS(entries) {
        head_vec inverse = load_heads(totals + entries.owners[entry] * step + head);
        store_heads(powers + at, load_heads(powers + at) * inverse);
    }
}

/* Turns the gradients of the weights into those of the scores, given their weighted means. */
static void through_softmax(real *grads, const struct entries entries, const real *weights,
                            const real *means) {
    FOR_ENTRY_HEADS(entries) {
        head_vec mean = load_heads(means + entries.owners[entry] * step + head);
        store_heads(grads + at, load_heads(weights + at) * (load_heads(grads + at) - mean));
    }
}

/* What a hub's softmax needs to know of all its entries, or of a part's: three numbers a head. */
struct summary {
    real *peaks, *totals;
    real *means; /* of the weights' gradients; a part's are not yet divided by its totals */
};

INLINE struct summary summary_at(real *numbers, int64_t padded_heads) {
    return (struct summary){numbers, numbers + padded_heads, numbers + 2 * padded_heads};
}

/* The summaries of the parts are `step` numbers apart. */
static void merge_summaries(struct summary whole, struct summary first, int64_t parts, int64_t step,
                            int64_t padded_heads) {
    for (int64_t head = 0; head < padded_heads; head++) {
        double peak = LOWEST_REAL, total = 0, weighted = 0;
        for (int64_t at = head; at < parts * step; at += step)
            if (first.peaks[at] > peak) peak = first.peaks[at];
        for (int64_t at = head; at < parts * step; at += step) {
            double share = exp(first.peaks[at] - peak);
            total += share * first.totals[at], weighted += share * first.means[at];
        }
        whole.peaks[head] = peak, whole.totals[head] = total;
        whole.means[head] = total == 0 ? weighted : weighted / total;
    }
}
