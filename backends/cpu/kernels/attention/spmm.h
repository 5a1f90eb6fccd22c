/* For each row of a task, a weighted sum over the rows that its entries gather.
 *
 * A tile is some vectors of some heads, whose sums stay in registers while a row's entries pass. */
#pragma once

#include "attention/entries.h"

enum { SPMM_VECTORS = 8 }; /* in a tile, at most */

enum summing {
    SUM_EACH_HEAD,
    SUM_SHARED,   /* all heads read one head of the gathered rows */
    SUM_ALL_HEADS /* the transpose of that: all heads add to one head of the output */
};

struct spmm {
    struct dense out;
    struct gathered other;
    const real *weights;
    int64_t width; /* of a head, padded */
    bool adds;     /* to what `out` holds */
};

INLINE void spmm_tile(const enum summing summing, const int heads, const int vectors,
                      const struct entries *entries, const struct spmm *job, int64_t row,
                      int64_t head, int64_t column) {
    const int64_t head_step = summing == SUM_SHARED ? 0 : job->other.head_step;
    const int64_t rounds = summing == SUM_ALL_HEADS ? entries->heads : 1;
    const int64_t start = entries->starts[row], end = entries->starts[row + 1];
    vec sums[SPMM_VECTORS];
    UNROLLED for (int i = 0; i < heads * vectors; i++) sums[i] = (vec){0};
    for (int64_t entry = start; entry < end; entry++)
        for (int64_t round = 0; round < rounds; round++) {
            prefetch_aside(entries, entry);
            const real *weights = job->weights + entry * entries->padded_heads + head + round;
            const int64_t first = (head + round) * head_step + column;
            const real *other = job->other.rows[entry] + first;
            const real *coming = job->other.rows[entry + GATHER_LOOKAHEAD] + first;
            UNROLLED for (int h = 0; h < heads; h++)
                UNROLLED for (int v = 0; v < vectors; v++) {
                    if (v * VECTOR_BYTES % CACHE_LINE == 0 && (h == 0 || summing != SUM_SHARED))
                        __builtin_prefetch(coming + h * head_step + v * LANES);
                    sums[h * vectors + v] += weights[h] * load(other + h * head_step + v * LANES);
                }
        }
    real *out = job->out.data + row * job->out.row_step + head * job->out.head_step + column;
    UNROLLED for (int h = 0; h < heads; h++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            real *at = out + h * job->out.head_step + v * LANES;
            store(at, job->adds ? load(at) + sums[h * vectors + v] : sums[h * vectors + v]);
        }
}

typedef void spmm_function(const struct entries *entries, const struct spmm *job, struct span heads,
                           struct span columns);

/* One function for each shape of tile, so that each has the registers to itself. */
#define SPMM_OF(name, summing, tile_heads, vectors)                                              \
    static void name(const struct entries *given_entries, const struct spmm *given_job,          \
                     struct span heads, struct span columns) {                                   \
        const struct entries entries = *given_entries;                                           \
        const struct spmm job = *given_job;                                                      \
        for (int64_t row = 0; row < entries.rows; row++)                                         \
            for (int64_t h = heads.start; h < heads.start + heads.count; h += tile_heads)        \
                for (int64_t c = columns.start; c < columns.start + columns.count;               \
                     c += vectors * LANES)                                                       \
                    spmm_tile(summing, tile_heads, vectors, &entries, &job, row, h, c);          \
    }
SPMM_OF(spmm_1x8, SUM_EACH_HEAD, 1, 8)
SPMM_OF(spmm_2x4, SUM_EACH_HEAD, 2, 4) SPMM_OF(spmm_1x4, SUM_EACH_HEAD, 1, 4)
SPMM_OF(spmm_4x2, SUM_EACH_HEAD, 4, 2) SPMM_OF(spmm_1x2, SUM_EACH_HEAD, 1, 2)
SPMM_OF(spmm_4x1, SUM_EACH_HEAD, 4, 1) SPMM_OF(spmm_1x1, SUM_EACH_HEAD, 1, 1)
SPMM_OF(spmm_shared_4x2, SUM_SHARED, 4, 2)
SPMM_OF(spmm_all_8, SUM_ALL_HEADS, 1, 8) SPMM_OF(spmm_all_2, SUM_ALL_HEADS, 1, 2)
SPMM_OF(spmm_all_1, SUM_ALL_HEADS, 1, 1)

/* The tiles of one width: `several` takes `heads` heads at once, and `single` any that are left. */
struct tiling {
    int vectors, heads;
    spmm_function *several, *single;
};

/* Covers the columns with the widest tiles that fit, and what is left with narrower ones. */
static void weighted_sums(const struct entries *entries, const struct spmm *job) {
    static const struct tiling each_head[] = {
        {8, 1, spmm_1x8},
        {4, 2, spmm_2x4, spmm_1x4},
        {2, 4, spmm_4x2, spmm_1x2},
        {1, 4, spmm_4x1, spmm_1x1},
    };
    static const struct tiling shared[] = {
        {2, 4, spmm_shared_4x2, spmm_1x2},
        {1, 4, spmm_4x1, spmm_1x1},
    };
    static const struct tiling all_heads[] = {
        {8, 1, spmm_all_8},
        {2, 1, spmm_all_2},
        {1, 1, spmm_all_1},
    };
    const struct tiling *tiling = each_head;
    int64_t heads = entries->heads;
    if (heads > 1 && job->out.head_step == 0)
        tiling = all_heads, heads = 1;
    else if (heads >= shared->heads && job->other.head_step == 0)
        tiling = shared;
    for (int64_t column = 0; column < job->width; tiling++) {
        int64_t left = job->width - column, rest = heads % tiling->heads;
        struct span columns = {column, left - left % (tiling->vectors * LANES)};
        if (columns.count == 0) continue;
        if (rest < heads) tiling->several(entries, job, (struct span){0, heads - rest}, columns);
        if (rest) tiling->single(entries, job, (struct span){heads - rest, rest}, columns);
        column += columns.count;
    }
}
