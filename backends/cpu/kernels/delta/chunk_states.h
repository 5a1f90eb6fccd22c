/* The pass over each sequence's chunks: two small products for each chunk and panel of the state.
 * Both have a panel as their right operand, and write the other's. */
#pragma once

#include "delta/matrix_state.h"
#include "matmul/tile.h"

struct chunk_pass {
    struct matrix_states states;
    enum dtype dtype;
    char *before, *updates;
    const char *reads, *writes, *values, *extra;
    const real *decay;
    int64_t chunk_size;
    bool reverse;
};

/* total[i] += the sum over d of left[i * row_step + d * step] * right[d], for single panels. */
static void add_panel_product(struct panels total, const real *left, int64_t row_step, int64_t step,
                              struct panels right) {
    struct lookahead nothing = {0};
    const struct right operand = packed(right);
    for (int64_t first = 0; first < total.depth; first += TILE_ROWS) {
        struct strip strip = {.rows = min(TILE_ROWS, total.depth - first), .step = step};
        for (int64_t i = 0; i < strip.rows; i++) {
            strip.left[i] = left + (first + i) * row_step;
            strip.addend[i] = strip.out[i] = total.data + (first + i) * PANEL_WIDTH;
        }
        multiply_strip(&strip, &operand, &nothing);
    }
}

/* `extra` may be NULL, and its rows are `stride` elements apart. */
static void decay_panel(struct panels state, real decay, enum dtype dtype, const char *extra,
                        int64_t stride) {
    for (int64_t row = 0; row < state.depth; row++)
        for (int64_t column = 0; column < state.width; column += LANES) {
            real *cells = state.data + row * PANEL_WIDTH + column;
            vec kept = decay * load(cells);
            int64_t count = min(LANES, state.width - column);
            store(cells, extra ? kept + load_as(dtype, extra, row * stride + column, count) : kept);
        }
}

INLINE const real *as_reals(enum dtype dtype, const char *from, int64_t count, real *spare) {
    if (dtype == REAL_DTYPE) return (const real *)from;
    widen(spare, dtype, from, count);
    return spare;
}

static void chunks_task(const void *shared, int64_t number, void *scratch) {
    const struct chunk_pass *job = shared;
    const struct matrix_states *states = &job->states;
    struct state_task task = state_task(states, number);
    struct panels state = first_state(states, task, scratch);
    enum dtype dtype = job->dtype;
    int64_t size = job->chunk_size, depth = states->depth, width = states->width;
    int64_t bytes = element_size(dtype), keys = size * depth;
    real *update_panel = state.data + state_size(states);
    real *spare = update_panel + size * PANEL_WIDTH;

    int64_t start = states->ptr[task.sequence], end = states->ptr[task.sequence + 1];
    for (int64_t step = 0; step < end - start; step++) {
        int64_t chunk = (job->reverse ? end - 1 - step : start + step) * states->heads + task.head;
        int64_t in_keys = chunk * keys * bytes;
        const real *reads = as_reals(dtype, job->reads + in_keys, keys, spare);
        const real *writes = as_reals(dtype, job->writes + in_keys, keys, spare + keys);
        int64_t in_state = (chunk * depth * width + task.columns.start) * bytes;
        int64_t in_values = (chunk * size * width + task.columns.start) * bytes;
        unpack_rows(dtype, job->before + in_state, width, state);
        for (int64_t column = 0; column < state.width; column += PANEL_WIDTH) {
            struct panels panel = panel_of(state, column);
            struct panels updates = {update_panel, size, panel.width};
            pack_rows(updates, dtype, job->values + in_values + column * bytes, width * bytes);
            add_panel_product(updates, reads, depth, 1, panel);
            unpack_rows(dtype, job->updates + in_values + column * bytes, width, updates);
            const char *extra = job->extra ? job->extra + in_state + column * bytes : NULL;
            decay_panel(panel, job->decay[chunk], dtype, extra, width);
            add_panel_product(panel, writes, 1, depth, updates);
        }
    }
    store_final(states, task, state);
}

static enum status chunk_states(const struct call *call) {
    const int64_t *argument = call->arguments;
    int64_t sequences = argument[10], heads = argument[11], depth = argument[12];
    int64_t width = argument[13], size = argument[14];
    struct chunk_pass job = {
        .states = {address(argument[9]), address(argument[2]), address(argument[8]), sequences,
                   heads, depth, width},
        .dtype = call->dtype,
        .before = address(argument[0]),
        .updates = address(argument[1]),
        .reads = address(argument[3]),
        .writes = address(argument[4]),
        .values = address(argument[5]),
        .decay = address(argument[6]),
        .extra = address(argument[7]),
        .chunk_size = size,
        .reverse = argument[15],
    };
    int64_t row_bytes = job.states.ptr[sequences] * heads * width * element_size(call->dtype);
    prefer_huge_pages(job.before, depth * row_bytes);
    prefer_huge_pages(job.updates, size * row_bytes);
    int64_t spare = size * (PANEL_WIDTH + 2 * depth);
    return run_state_tasks(call, chunks_task, &job, &job.states, 2 * size, spare);
}
