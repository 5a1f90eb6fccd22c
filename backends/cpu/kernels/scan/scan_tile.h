/* The inner loops of the scans, on a tile of rows that fits in the first-level cache.
 *
 * A mask marks the rows that start a segment, so that tiny segments cost no mispredicted branches.
 * There the old state is replaced rather than cancelled, so nothing of it reaches the new one. */
#pragma once

#include "scan/scan_pack.h"

/* From this width up, a row takes longer than a state's trip to the cache and back. */
enum { SCAN_WIDE = 8 * PACK };

enum { SCAN_LOOKAHEAD = 2048 / REAL_BYTES }; /* elements */

/* Rows in the order of the scan: in reverse, the stride is negative. */
struct lines {
    real *first;
    int64_t stride;
};

struct scan_tile {
    struct lines out, values, gates;
    int64_t rows, columns;
    const int64_t *starts; /* for each row, -1 if it starts a segment and otherwise 0 */
    int64_t rows_ahead; /* how far to prefetch */
    bool has_starts, exclusive;
    bool is_summary;      /* only the last states are wanted, so `out` is not written */
    bool is_dense_column; /* every stride is 1, or every stride is -1 */
};

INLINE real *element_at(struct lines lines, int64_t row, int64_t column) {
    return lines.first + row * lines.stride + column;
}

/* The processor's own prefetcher stops at each page and at the edge of a band. */
INLINE void prefetch_ahead(const enum join join, const struct scan_tile *tile, int64_t row,
                           int64_t column) {
    row += tile->rows_ahead;
    __builtin_prefetch(element_at(tile->values, row, column));
    if (join == JOIN_LINEAR) __builtin_prefetch(element_at(tile->gates, row, column));
    if (!tile->is_summary) __builtin_prefetch(element_at(tile->out, row, column));
}

/* Takes `count` columns through one row, and returns their new state. */
INLINE pack scan_step(const enum join join, const bool has_starts, const int count,
                      const struct scan_tile *tile, int64_t row, int64_t column, pack state) {
    pack value = load_pack(element_at(tile->values, row, column), count), gate = {0};
    if (join == JOIN_LINEAR) gate = load_pack(element_at(tile->gates, row, column), count);
    pack next = joined(join, state, gate, value, count);
    if (has_starts) {
        pack_mask starts = (pack_mask){0} + tile->starts[row];
        next = pick(starts, value, next);
        state = pick(starts, identity_of(join), state);
    }
    bool exclusive = join != JOIN_LINEAR && tile->exclusive;
    if (!tile->is_summary)
        store_pack(element_at(tile->out, row, column), exclusive ? state : next, count);
    return next;
}

/* Row by row, through the columns that make whole packs. Returns how many those are. */
INLINE int64_t scan_across(const enum join join, const struct scan_tile *tile, pack *states) {
    int64_t packs = tile->columns / PACK;
    for (int64_t row = 0; row < tile->rows; row++)
        if (tile->starts[row])
            for (int64_t i = 0; i < packs; i++)
                states[i] = scan_step(join, true, PACK, tile, row, i * PACK, states[i]);
        else
            for (int64_t i = 0; i < packs; i++) {
                prefetch_ahead(join, tile, row, i * PACK);
                states[i] = scan_step(join, false, PACK, tile, row, i * PACK, states[i]);
            }
    return packs * PACK;
}

/* Down `count` columns from `row` on, with their state in a register. */
INLINE void scan_down(const enum join join, const int count, const struct scan_tile *tile,
                      int64_t row, int64_t column, pack *states) {
    pack state = states[column / PACK];
    if (tile->has_starts)
        for (; row < tile->rows; row++)
            state = scan_step(join, true, count, tile, row, column, state);
    else
        for (; row < tile->rows; row++)
            state = scan_step(join, false, count, tile, row, column, state);
    states[column / PACK] = state;
}

/* In each lane, the effect of a run of consecutive rows on the state before them. */
struct runs {
    pack gate, value;
    pack_mask restarts;
};

#define RUNS_OF(runs, ...)                                                                  \
    ((struct runs){LANES_OF((runs).gate, __VA_ARGS__), LANES_OF((runs).value, __VA_ARGS__), \
                   (pack_mask)LANES_OF((runs).restarts, __VA_ARGS__)})

INLINE pack state_after(const enum join join, const bool has_starts, pack state, struct runs runs) {
    pack next = joined(join, state, runs.gate, runs.value, PACK);
    return has_starts ? pick(runs.restarts, runs.value, next) : next;
}

/* Lengthens each lane's run from its own row to all the pack's rows up to it, by doubling. */
INLINE struct runs from_first_lane(const enum join join, const bool has_starts, struct runs runs) {
    struct runs earlier = RUNS_OF(runs, 0, 0, 2, 2);
    pack value = state_after(join, has_starts, earlier.value, runs);
    runs.value = PICK_LANES(value, runs.value, 0, 1, 0, 1);
    runs.gate = PICK_LANES(runs.gate * earlier.gate, runs.gate, 0, 1, 0, 1);
    runs.restarts |= earlier.restarts;
    if (PACK == 2) return runs;

    earlier = RUNS_OF(runs, 0, 1, 1, 1);
    value = state_after(join, has_starts, earlier.value, runs);
    runs.value = PICK_LANES(value, runs.value, 0, 0, 1, 1);
    runs.gate = PICK_LANES(runs.gate * earlier.gate, runs.gate, 0, 0, 1, 1);
    runs.restarts |= earlier.restarts;
    return runs;
}

INLINE pack load_rows(const bool reverse, struct lines lines, int64_t row) {
    const real *first = reverse ? lines.first - row : lines.first + row;
    __builtin_prefetch(reverse ? first - SCAN_LOOKAHEAD : first + SCAN_LOOKAHEAD);
    if (!reverse) return load_pack(first, PACK);
    return LANES_OF(load_pack(first - (PACK - 1), PACK), 3, 2, 1, 0);
}

INLINE void store_rows(const bool reverse, struct lines lines, int64_t row, pack value) {
    real *first = reverse ? lines.first - row : lines.first + row;
    __builtin_prefetch(reverse ? first - SCAN_LOOKAHEAD : first + SCAN_LOOKAHEAD);
    if (reverse)
        store_pack(first - (PACK - 1), LANES_OF(value, 3, 2, 1, 0), PACK);
    else
        store_pack(first, value, PACK);
}

/* A single column, with a row in each lane, so that the state waits for one join in each pack.
 * Returns how many rows it did. */
INLINE int64_t scan_along(const enum join join, const bool has_starts, const bool reverse,
                          const struct scan_tile *tile, pack *states) {
    pack state = LANES_OF(states[0], 0, 0, 0, 0);
    int64_t row = 0;
    for (; row + PACK <= tile->rows; row += PACK) {
        struct runs runs = {.value = load_rows(reverse, tile->values, row)};
        if (join == JOIN_LINEAR) runs.gate = load_rows(reverse, tile->gates, row);
        if (has_starts) runs.restarts = *(const unaligned_mask *)(tile->starts + row);
        pack_mask starts = runs.restarts;
        runs = from_first_lane(join, has_starts, runs);

        if (!tile->is_summary) {
            pack result = state_after(join, has_starts, state, runs);
            if (join != JOIN_LINEAR && tile->exclusive) {
                result = PICK_LANES(state, LANES_OF(result, 0, 0, 1, 2), 1, 0, 0, 0);
                if (has_starts) result = pick(starts, identity_of(join), result);
            }
            store_rows(reverse, tile->out, row, result);
        }
        state = state_after(join, has_starts, state, RUNS_OF(runs, 3, 3, 3, 3));
    }
    states[0] = state;
    return row;
}

/* Adds a single column to its state, in any order. Returns how many rows it did. */
INLINE int64_t sum_along(const struct scan_tile *tile, pack *states) {
    enum { CHAINS = 4 };
    const int64_t rows = tile->rows - tile->rows % (CHAINS * PACK);
    const real *lowest = tile->values.first - (tile->values.stride < 0 ? rows - 1 : 0);
    pack totals[CHAINS] = {{0}};
    for (int64_t row = 0; row < rows; row += CHAINS * PACK)
        UNROLLED for (int i = 0; i < CHAINS; i++)
            totals[i] += load_pack(lowest + row + i * PACK, PACK);
    UNROLLED for (int i = 1; i < CHAINS; i++) totals[0] += totals[i];
    UNROLLED for (int lane = 0; lane < PACK; lane++) states[0] += totals[0][lane];
    return rows;
}

INLINE void scan_any_tile(const enum join join, const struct scan_tile tile, pack *states) {
    int64_t row = 0, column = 0;
    /* A pack of floats cannot overflow a double, in whatever order they are joined. */
    const bool may_regroup = REAL_BYTES == 4 && join != JOIN_LOGSUMEXP;
    if (may_regroup && join == JOIN_SUM && tile.is_dense_column && tile.is_summary &&
        !tile.has_starts)
        row = sum_along(&tile, states);
    else if (may_regroup && tile.is_dense_column && tile.values.stride > 0)
        row = tile.has_starts ? scan_along(join, true, false, &tile, states)
                              : scan_along(join, false, false, &tile, states);
    else if (may_regroup && tile.is_dense_column)
        row = tile.has_starts ? scan_along(join, true, true, &tile, states)
                              : scan_along(join, false, true, &tile, states);
    else if (tile.columns >= SCAN_WIDE)
        column = scan_across(join, &tile, states);

    for (; column + PACK <= tile.columns; column += PACK)
        scan_down(join, PACK, &tile, row, column, states);
    UNROLLED for (int count = 1; count < PACK; count++)
        if (tile.columns - column == count) scan_down(join, count, &tile, row, column, states);
}

/* `states` has a lane for each column. It comes from the rows before and is left for the next. */
typedef void tile_scanner(const struct scan_tile *tile, pack *states);

#if REAL_BYTES == 8
#define EACH_INTEGER_JOIN(DO) DO(INTEGER_SUM) DO(INTEGER_PROD) DO(INTEGER_MAX) DO(INTEGER_MIN)
#else
#define EACH_INTEGER_JOIN(DO)
#endif
#define EACH_JOIN(DO) \
    DO(SUM) DO(PROD) DO(MAX) DO(MIN) DO(LOGSUMEXP) DO(LINEAR) EACH_INTEGER_JOIN(DO)

#define DEFINE_SCANNER(name)                                                   \
    static void scan_tile_##name(const struct scan_tile *tile, pack *states) { \
        scan_any_tile(JOIN_##name, *tile, states);                             \
    }
EACH_JOIN(DEFINE_SCANNER)

#define SCANNER_ENTRY(name) [JOIN_##name] = scan_tile_##name,
static tile_scanner *const TILE_SCANNERS[JOINS] = {EACH_JOIN(SCANNER_ENTRY)};
