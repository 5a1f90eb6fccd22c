/* The dot products of gathered rows, head by head: out[j, h] = left[l[j], h] . right[r[j], h].
 *
 * A task is a run of positions. Each result is made by one task alone, in a fixed order. */
#pragma once

#include "convert.h"
#include "rows.h"
#include "sparse/index32.h"

enum {
    DOT_TASK_ELEMENTS = 1 << 16,
    DOT_BATCH = 64 * LANES,    /* columns that are summed before they join the total */
    DOT_LOOKAHEAD = 12,        /* positions */
    DOT_PREFETCH_BYTES = 1024, /* of a row: by then the processor follows it unaided */
};

struct dot {
    enum dtype dtype;
    real *out;
    struct rows left, right;
    const int32_t *left_index32, *right_index32; /* if given, they stand for the rows' orders */
    int64_t positions, heads, head_width, task_rows;
    int64_t widened; /* the room for each of those in a task's scratch, ahead of the products */
};

INLINE vec multiply_at(const enum dtype dtype, const char *left, const char *right, int64_t column,
                       int64_t lanes) {
    return load_as(dtype, left, column, lanes) * load_as(dtype, right, column, lanes);
}

/* For at least a vector of columns. What is left over after whole vectors is read as the end of
 * one that overlaps them. */
INLINE real dot_wide(const enum dtype dtype, const char *left, const char *right, int64_t width) {
    int64_t rest = width % LANES, whole = width - rest;
    vec total = {0};
    if (rest) total = keep_last(multiply_at(dtype, left, right, width - LANES, LANES), rest);
    for (int64_t column = 0; column < whole;) {
        vec sum = {0};
        for (int64_t end = min(whole, column + DOT_BATCH); column < end; column += LANES)
            sum += multiply_at(dtype, left, right, column, LANES);
        total += sum;
    }
    return sum_lanes(total);
}

/* For heads narrower than a vector: the whole row is multiplied first. */
INLINE void dot_narrow(const enum dtype dtype, real *out, const char *left, const char *right,
                       int64_t heads, int64_t head_width, real *products) {
    int64_t width = heads * head_width, column = 0;
    for (; column + LANES <= width; column += LANES)
        store(products + column, multiply_at(dtype, left, right, column, LANES));
    if (column < width)
        store(products + column, multiply_at(dtype, left, right, column, width - column));
    for (int64_t head = 0; head < heads; head++, products += head_width) {
        real sum = 0;
        UNROLLED for (int lane = 0; lane < LANES - 1; lane++) {
            if (lane == head_width) break;
            sum += products[lane];
        }
        out[head] = sum;
    }
}

INLINE void dot_run(const enum dtype dtype, const struct dot job, struct span run, real *scratch) {
    int64_t head_bytes = job.head_width * element_size(dtype);
    int64_t prefetched = min(job.left.stride, DOT_PREFETCH_BYTES);
    for (int64_t position = run.start; position < run.start + run.count; position++) {
        int64_t coming = min(position + DOT_LOOKAHEAD, job.positions - 1);
        /* Rows of `left` mostly repeat or follow each other, which needs little help. */
        __builtin_prefetch(row_at(&job.left, coming, 0));
        const char *next = row_at(&job.right, coming, 0);
        for (int64_t line = 0; line < prefetched; line += CACHE_LINE)
            __builtin_prefetch(next + line);
        __builtin_prefetch(next + prefetched - 1);

        const char *left = row_at(&job.left, position, 0), *right = row_at(&job.right, position, 0);
        real *out = job.out + position * job.heads;
        if (job.head_width < LANES)
            dot_narrow(dtype, out, left, right, job.heads, job.head_width, scratch);
        else
            for (int64_t head = 0; head < job.heads; head++)
                out[head] = dot_wide(dtype, left + head * head_bytes, right + head * head_bytes,
                                     job.head_width);
    }
}

static void dot_task(const void *shared, int64_t task, void *scratch) {
    struct dot job = *(const struct dot *)shared;
    struct span run = nth_block(task, job.task_rows, job.positions);
    int64_t read_until = min(run.start + run.count + DOT_LOOKAHEAD, job.positions);
    int64_t *lefts = scratch, *rights = lefts + job.widened;
    job.left = widen_index(job.left, job.left_index32, run.start, read_until, lefts);
    job.right = widen_index(job.right, job.right_index32, run.start, read_until, rights);
    WITH_CONSTANT_DTYPE(job.dtype, dot_run, job, run, (real *)(rights + job.widened));
}

static enum status gathered_dot(const struct call *call) {
    const int64_t *argument = call->arguments;
    int64_t positions = argument[5], width = argument[6], heads = argument[7];
    bool is_int32 = argument[8];
    if (heads == 0) return DONE;
    int64_t row_cost = max(width, 2 * LANES);
    struct dot job = {
        .dtype = call->dtype,
        .out = address(argument[0]),
        .left = rows_of(argument[1], is_int32 ? NULL : address(argument[2]), width, call->dtype),
        .right = rows_of(argument[3], is_int32 ? NULL : address(argument[4]), width, call->dtype),
        .left_index32 = is_int32 ? address(argument[2]) : NULL,
        .right_index32 = is_int32 ? address(argument[4]) : NULL,
        .positions = positions,
        .heads = heads,
        .head_width = width / heads,
        .task_rows = divide_up(DOT_TASK_ELEMENTS, row_cost),
    };
    if (is_int32) job.widened = round_up(job.task_rows + DOT_LOOKAHEAD, CACHE_LINE);
    int64_t threads = useful_threads(call, 2.0 * MOVE_COST * positions * row_cost);
    enum status status = prepare_for_scatter(job.out, positions * heads * REAL_BYTES, threads);
    if (status != DONE) return status;
    int64_t products = job.head_width < LANES ? round_up(width, LANES) : 0;
    return run_tasks(dot_task, &job, divide_up(positions, job.task_rows), threads,
                     2 * job.widened * sizeof(int64_t) + products * REAL_BYTES);
}
