/* The gated delta scan, token by token.
 *
 * A block of tokens is widened once, and then runs past each panel of the state, which stays in
 * the first-level cache. One sweep over the panel serves a token three times: it updates the state,
 * reads it with the query, and reads it with the next token's key. */
#pragma once

#include <math.h>

#include "delta/matrix_state.h"

enum { DELTA_BLOCK = 32 };

struct delta {
    struct matrix_states states;
    enum dtype dtype;
    struct rows out, q, k, v;
    const real *g, *beta;
    int64_t group; /* value heads for each key head */
    real scale;
};

struct token_block {
    int64_t count, stride;
    real *queries, *keys; /* `stride` apart */
    real *values;         /* a panel, which is overwritten with the outputs */
    real decay[DELTA_BLOCK], beta[DELTA_BLOCK], scale;
};

INLINE void sweep_block(const int vectors, const bool has_beta, const struct token_block *block,
                        struct panels state) {
    vec recalled[TILE_VECTORS] = {0};
    if (has_beta)
        for (int64_t row = 0; row < state.depth; row++)
            UNROLLED for (int j = 0; j < vectors; j++)
                recalled[j] += block->keys[row] * load(state.data + row * PANEL_WIDTH + j * LANES);

    for (int64_t t = 0; t < block->count; t++) {
        const real *query = block->queries + t * block->stride;
        const real *key = block->keys + t * block->stride;
        const real *next_key = t + 1 < block->count ? key + block->stride : key;
        real decay = block->decay[t], *value = block->values + t * PANEL_WIDTH;
        vec update[TILE_VECTORS], read[TILE_VECTORS];
        UNROLLED for (int j = 0; j < vectors; j++) {
            update[j] = load(value + j * LANES);
            if (has_beta) update[j] = block->beta[t] * (update[j] - decay * recalled[j]);
            read[j] = recalled[j] = (vec){0};
        }
        real *cells = state.data;
        for (int64_t row = 0; row < state.depth; row++, cells += PANEL_WIDTH) {
            real own = key[row], asked = query[row], next = next_key[row];
            UNROLLED for (int j = 0; j < vectors; j++) {
                vec cell = decay * load(cells + j * LANES) + own * update[j];
                store(cells + j * LANES, cell);
                read[j] += asked * cell;
                if (has_beta) recalled[j] += next * cell;
            }
        }
        UNROLLED for (int j = 0; j < vectors; j++) store(value + j * LANES, block->scale * read[j]);
    }
}

static void sweep_panel(const struct token_block *block, struct panels state, bool has_beta) {
    UNROLLED for (int vectors = 1; vectors <= TILE_VECTORS; vectors++)
        if (vectors == divide_up(state.width, LANES)) {
            if (has_beta)
                sweep_block(vectors, true, block, state);
            else
                sweep_block(vectors, false, block, state);
        }
}

/* Decays just below 1 would all round the same way, so each makes up for the one before it. */
INLINE real next_decay(real g, double *owed) {
    double exact = exp(g) * *owed;
    real rounded = exact;
    *owed = isnormal(rounded) ? exact / rounded : 1;
    return rounded;
}

static void delta_task(const void *shared, int64_t number, void *scratch) {
    const struct delta *job = shared;
    const struct matrix_states *states = &job->states;
    struct state_task task = state_task(states, number);
    struct panels state = first_state(states, task, scratch);
    struct token_block block = {.stride = round_up(states->depth, LANES), .scale = job->scale};
    block.queries = state.data + state_size(states);
    block.keys = block.queries + DELTA_BLOCK * block.stride;
    block.values = block.keys + DELTA_BLOCK * block.stride;

    int64_t key_column = task.head / job->group * states->depth;
    int64_t value_column = task.head * states->width + task.columns.start;
    int64_t end = states->ptr[task.sequence + 1];
    double owed = 1;
    for (int64_t first = states->ptr[task.sequence]; first < end; first += DELTA_BLOCK) {
        block.count = min(DELTA_BLOCK, end - first);
        for (int64_t t = 0; t < block.count; t++) {
            int64_t token = first + t, gate = token * states->heads + task.head;
            prefetch(row_at(&job->v, token, value_column), state.width * job->v.element_size);
            widen(block.queries + t * block.stride, job->dtype, row_at(&job->q, token, key_column),
                  states->depth);
            widen(block.keys + t * block.stride, job->dtype, row_at(&job->k, token, key_column),
                  states->depth);
            block.decay[t] = next_decay(job->g[gate], &owed);
            if (job->beta) block.beta[t] = job->beta[gate];
        }
        for (int64_t column = 0; column < state.width; column += PANEL_WIDTH) {
            struct panels panel = panel_of(state, column);
            struct panels values = {block.values, block.count, panel.width};
            pack_rows(values, job->dtype, row_at(&job->v, first, value_column + column),
                      job->v.stride);
            sweep_panel(&block, panel, job->beta);
            unpack_rows(job->dtype, row_at(&job->out, first, value_column + column),
                        states->heads * states->width, values);
        }
    }
    store_final(states, task, state);
}

static enum status gated_delta_scan(const struct call *call) {
    const int64_t *argument = call->arguments;
    int64_t sequences = argument[9], heads = argument[10], depth = argument[11];
    int64_t width = argument[12], key_heads = argument[13];
    double scale;
    memcpy(&scale, &argument[14], sizeof scale);
    struct delta job = {
        .states = {address(argument[8]), address(argument[1]), address(argument[7]), sequences,
                   heads, depth, width},
        .dtype = call->dtype,
        .out = rows_of(argument[0], NULL, heads * width, call->dtype),
        .q = rows_of(argument[2], NULL, key_heads * depth, call->dtype),
        .k = rows_of(argument[3], NULL, key_heads * depth, call->dtype),
        .v = rows_of(argument[4], NULL, heads * width, call->dtype),
        .g = address(argument[5]),
        .beta = address(argument[6]),
        .group = heads / key_heads,
        .scale = scale,
    };
    prefer_huge_pages(job.out.data, job.states.ptr[sequences] * job.out.stride);
    int64_t block_size = DELTA_BLOCK * (2 * round_up(depth, LANES) + PANEL_WIDTH);
    return run_state_tasks(call, delta_task, &job, &job.states, 4, block_size);
}
