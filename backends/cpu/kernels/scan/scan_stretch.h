/* Scans one band of columns of one stretch, a tile at a time.
 *
 * The inner loops see only `real`, with a gate for each value. Half types, gates that a head shares
 * and values that an initial state changes are first put in that form in scratch. */
#pragma once

#include "convert.h"
#include "scan/scan_tile.h"
#include "scan/scan_traversal.h"

enum {
    SCAN_BAND = 1024, /* columns, at most */
    SCAN_TILE_ELEMENTS = 2 * SCAN_BAND,
    SCAN_TILE_ROWS = 512, /* at most */
};

struct scan {
    enum dtype dtype;
    enum join join;
    bool exclusive;
    struct traversal traversal;
    struct rows out, values, gates, initial; /* the last two may have no data */
    int64_t width, head_width;
};

/* Rows are staged with whole vectors, of which the last may spill. */
typedef real staged_tile[SCAN_TILE_ELEMENTS + LANES];

struct tile_scratch {
    staged_tile out, values, gates, head_gates;
    int64_t start_masks[SCAN_TILE_ROWS];
    struct start starts[SCAN_TILE_ROWS + 1];
};

/* A tile's place in the tensors. */
struct window {
    struct span rows, columns;
    bool reverse;
};

INLINE struct lines oriented(struct window window, real *lowest, int64_t stride) {
    return window.reverse ? (struct lines){lowest + (window.rows.count - 1) * stride, -stride}
                          : (struct lines){lowest, stride};
}

INLINE struct lines in_place(const struct rows *tensor, struct window window) {
    char *lowest = row_at(tensor, window.rows.start, window.columns.start);
    return oriented(window, (real *)lowest, tensor->stride / REAL_BYTES);
}

/* The window as runs of elements that are adjacent in memory: `count` runs of `length`. */
struct adjacent {
    int64_t count, length;
};

INLINE struct adjacent adjacent_in(const struct rows *tensor, struct window window) {
    int64_t rows = window.rows.count, columns = window.columns.count;
    bool has_whole_rows = columns * tensor->element_size == tensor->stride;
    return has_whole_rows ? (struct adjacent){1, rows * columns} : (struct adjacent){rows, columns};
}

INLINE void widen_window(const enum dtype dtype, real *to, const struct rows *tensor,
                         struct window window) {
    struct adjacent runs = adjacent_in(tensor, window);
    for (int64_t run = 0; run < runs.count; run++)
        widen(to + run * runs.length, dtype,
              row_at(tensor, window.rows.start + run, window.columns.start), runs.length);
}

INLINE void narrow_window(const enum dtype dtype, const struct rows *tensor, struct window window,
                          const real *from) {
    struct adjacent runs = adjacent_in(tensor, window);
    for (int64_t run = 0; run < runs.count; run++)
        narrow(dtype, row_at(tensor, window.rows.start + run, window.columns.start),
               from + run * runs.length, runs.length);
}

static struct lines staged(enum dtype dtype, const struct rows *tensor, struct window window,
                           real *scratch) {
    WITH_CONSTANT_DTYPE(dtype, widen_window, scratch, tensor, window);
    return oriented(window, scratch, window.columns.count);
}

INLINE struct lines as_real(enum dtype dtype, const struct rows *tensor, struct window window,
                            real *scratch) {
    return dtype == REAL_DTYPE ? in_place(tensor, window) : staged(dtype, tensor, window, scratch);
}

static struct lines gate_of_each_value(const struct scan *job, struct window window,
                                       struct tile_scratch *scratch) {
    int64_t depth = job->head_width, columns = window.columns.count;
    if (depth == 1) return as_real(job->dtype, &job->gates, window, scratch->gates);
    int64_t head = window.columns.start / depth, skipped = window.columns.start % depth;
    struct window heads = {window.rows, {head, divide_up(skipped + columns, depth)}, false};
    struct lines shared = as_real(job->dtype, &job->gates, heads, scratch->head_gates);
    for (int64_t row = 0; row < window.rows.count; row++)
        for (int64_t i = 0, column = 0; i < heads.columns.count; i++) {
            vec gate = *element_at(shared, row, i) - (vec){0};
            int64_t end = min((i + 1) * depth - skipped, columns);
            for (; column < end; column += LANES)
                store(scratch->gates + row * columns + column, gate);
            column = end;
        }
    return oriented(window, scratch->gates, columns);
}

/* Makes each segment's first value its first state. The values must have been staged. */
INLINE void add_initial(const enum dtype dtype, const struct scan *job,
                        const struct scan_tile *tile, int64_t step, int64_t column,
                        const struct start *starts, int64_t count) {
    for (const struct start *start = starts; start < starts + count; start++) {
        const char *initial = row_at(&job->initial, start->state_row, column);
        const real *gates = element_at(tile->gates, start->step - step, 0);
        real *values = element_at(tile->values, start->step - step, 0);
        int64_t i = 0;
        for (; i + LANES <= tile->columns; i += LANES) {
            vec state = load_as(dtype, initial, i, LANES);
            store(values + i, load(gates + i) * state + load(values + i));
        }
        for (; i < tile->columns; i++) values[i] += gates[i] * load_one(dtype, initial, i);
    }
}

/* Multiplies `gains` by a tile's gates. Returns whether any of them is still not zero. */
static bool multiply_gains(struct scan_tile tile, pack *gains) {
    tile.values = tile.gates;
    TILE_SCANNERS[JOIN_PROD](&tile, gains);
    /* Gates over a half never round a subnormal gain to zero, and subnormals are slow. */
    const double negligible = REAL_BYTES == 4 ? 0x1p-500 : 0x1p-1022;
    bool remains = false;
    for (int64_t i = 0; i < divide_up(tile.columns, PACK); i++) {
        pack_mask is_kept = ~(pack_mask)((gains[i] < negligible) & (gains[i] > -negligible));
        gains[i] = pick(is_kept, gains[i], (pack){0});
        UNROLLED for (int lane = 0; lane < PACK; lane++) remains |= is_kept[lane] != 0;
    }
    return remains;
}

/* Lists a tile's starts and sets their masks. Returns their number. */
static int64_t mark_starts(const struct traversal *traversal, struct place *next, struct span steps,
                           struct tile_scratch *scratch) {
    int64_t end = steps.start + steps.count;
    int64_t count = traversal->reverse ? list_starts(true, *traversal, next, end, scratch->starts)
                                       : list_starts(false, *traversal, next, end, scratch->starts);
    for (int64_t i = 0; i < count; i++)
        scratch->start_masks[scratch->starts[i].step - steps.start] = -1;
    return count;
}

enum pass { WRITING, SUMMARISING };

/* Takes `states` through the steps. A summary writes no output, and multiplies `gains`, unless that
 * is NULL, by all the gates. */
static void scan_steps(const struct scan *job, enum pass pass, struct span steps,
                       struct span columns, pack *states, pack *gains,
                       struct tile_scratch *scratch) {
    const struct traversal *traversal = &job->traversal;
    const int64_t height = min(SCAN_TILE_ROWS, SCAN_TILE_ELEMENTS / columns.count);
    const int64_t end = steps.start + steps.count;
    const bool writes_in_place = pass == WRITING && job->dtype == REAL_DTYPE;
    struct place next = place_from(traversal, steps.start);
    memset(scratch->start_masks, 0, min(height, steps.count) * sizeof *scratch->start_masks);

    for (int64_t step = steps.start; step < end; step += height) {
        int64_t rows = min(height, end - step);
        int64_t lowest = traversal->reverse ? total_steps(traversal) - step - rows : step;
        struct window window = {{lowest, rows}, columns, traversal->reverse};
        int64_t starts = mark_starts(traversal, &next, (struct span){step, rows}, scratch);

        bool takes_initial = starts && job->initial.data;
        struct scan_tile tile = {
            .out = writes_in_place ? in_place(&job->out, window)
                                   : oriented(window, scratch->out, columns.count),
            .values = takes_initial ? staged(job->dtype, &job->values, window, scratch->values)
                                    : as_real(job->dtype, &job->values, window, scratch->values),
            .rows = rows,
            .columns = columns.count,
            .starts = scratch->start_masks,
            .rows_ahead = divide_up(SCAN_LOOKAHEAD, columns.count),
            .has_starts = starts > 0,
            .exclusive = job->exclusive,
            .is_summary = pass == SUMMARISING,
            .is_dense_column = job->width == 1,
        };
        if (job->join == JOIN_LINEAR) tile.gates = gate_of_each_value(job, window, scratch);
        if (takes_initial)
            WITH_CONSTANT_DTYPE(job->dtype, add_initial, job, &tile, step, columns.start,
                                scratch->starts, starts);
        TILE_SCANNERS[job->join](&tile, states);

        if (gains && !multiply_gains(tile, gains)) gains = NULL;
        if (pass == WRITING && !writes_in_place)
            WITH_CONSTANT_DTYPE(job->dtype, narrow_window, &job->out, window, scratch->out);
        if (starts) memset(scratch->start_masks, 0, rows * sizeof *scratch->start_masks);
    }
}
