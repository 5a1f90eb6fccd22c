/* What the scans with a matrix as their state share.
 *
 * The columns of a state do not affect each other, so a task is one head of one sequence, or only
 * some of its columns if that would be too much for one thread. It keeps them as panels. */
#pragma once

#include "matmul/panels.h"
#include "rows.h"

struct matrix_states {
    const real *initial; /* NULL for zeros */
    real *final;
    const int64_t *ptr;
    int64_t sequences, heads, depth, width;
    int64_t task_width; /* whole panels */
};

struct state_task {
    int64_t sequence, head;
    struct span columns;
};

INLINE struct state_task state_task(const struct matrix_states *states, int64_t task) {
    int64_t parts = divide_up(states->width, states->task_width), state = task / parts;
    return (struct state_task){state / states->heads, state % states->heads,
                               nth_block(task % parts, states->task_width, states->width)};
}

INLINE int64_t state_size(const struct matrix_states *states) {
    return panels_size(states->depth, states->task_width);
}

/* The panel of a task's state that starts `column` columns into it. */
INLINE struct panels panel_of(struct panels state, int64_t column) {
    return (struct panels){state.data + column / PANEL_WIDTH * panel_stride(state.depth),
                           state.depth, min(PANEL_WIDTH, state.width - column)};
}

INLINE int64_t state_offset(const struct matrix_states *states, struct state_task task) {
    int64_t state = task.sequence * states->heads + task.head;
    return state * states->depth * states->width + task.columns.start;
}

static struct panels first_state(const struct matrix_states *states, struct state_task task,
                                 real *scratch) {
    struct panels state = {scratch, states->depth, task.columns.count};
    if (states->initial)
        pack_rows(state, REAL_DTYPE, (const char *)(states->initial + state_offset(states, task)),
                  states->width * REAL_BYTES);
    else
        memset(scratch, 0, panels_size(state.depth, state.width) * REAL_BYTES);
    return state;
}

/* Writes panels to a matrix whose rows are `stride` elements apart. */
static void unpack_rows(enum dtype dtype, char *to, int64_t stride, struct panels from) {
    for (int64_t row = 0; row < from.depth; row++)
        for (int64_t column = 0; column < from.width; column += PANEL_WIDTH) {
            struct panels panel = panel_of(from, column);
            narrow(dtype, to + (row * stride + column) * element_size(dtype),
                   panel.data + row * PANEL_WIDTH, panel.width);
        }
}

INLINE void store_final(const struct matrix_states *states, struct state_task task,
                        struct panels state) {
    unpack_rows(REAL_DTYPE, (char *)(states->final + state_offset(states, task)), states->width,
                state);
}

/* `states` is part of `job`. A step of a sequence costs `step_work` for each element of its state.
 * A task's scratch is its state and then `spare` more elements. */
static enum status run_state_tasks(const struct call *call, task_function *run, const void *job,
                                   struct matrix_states *states, int64_t step_work, int64_t spare) {
    int64_t steps = states->ptr[states->sequences], longest = 0;
    for (int64_t s = 0; s < states->sequences; s++)
        longest = max(longest, states->ptr[s + 1] - states->ptr[s]);
    int64_t elements = states->heads * states->depth * states->width;
    double work = ((double)steps * step_work + (double)states->sequences * MOVE_COST) * elements;
    int64_t threads = useful_threads(call, work);
    /* No task should be more than half of a thread's share. */
    int64_t parts = threads > 1 ? divide_up(2 * threads * longest, steps * states->heads) : 1;
    states->task_width = round_up(divide_up(states->width, parts), PANEL_WIDTH);
    int64_t tasks = states->sequences * states->heads;
    tasks *= divide_up(states->width, states->task_width);
    prefer_huge_pages(states->final, states->sequences * elements * REAL_BYTES);
    return run_tasks(run, job, tasks, threads, (state_size(states) + spare) * REAL_BYTES);
}
