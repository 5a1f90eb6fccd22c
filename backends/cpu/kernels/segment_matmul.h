/* The ragged product: out[r] = inputs[r] @ other[s] + bias[s].
 *
 * A task is a run of positions, whatever segments they are in, times a block of columns. For each
 * segment in the run it packs a block of the weight that fits the second-level cache, and passes
 * the rows over it a strip at a time. An element is summed in the same order whichever task it
 * falls in, so the bits do not depend on the number of threads. */
#pragma once

#include "thin.h"
#include "tile.h"

enum {
    PRODUCT_DEPTH = 256,               /* a block of the weight has at most this many rows, */
    PRODUCT_WIDTH = 1024 / REAL_BYTES, /* and this many columns */
    PRODUCT_MIN_ROWS = 48,             /* positions in a task, which share the cost of packing */
    PRODUCT_MAX_ROWS = 2048,
};

struct product {
    enum dtype dtype;
    struct rows out, inputs;
    const char *other, *bias;
    const int64_t *ptr;
    int64_t segments, k, n;
    bool transposed;
    /* The rest is set by `cut_product`. */
    bool thin;
    int64_t task_rows, block_depth, block_width, column_blocks;
};

/* A thread's scratch. The last two are for dtypes narrower than `real`. */
struct product_buffers {
    real *panels, *bias;
    real *inputs; /* [TILE_ROWS][block_depth] */
    real *sums;   /* [positions][block_width] */
};

_Static_assert(TILE_ROWS >= QUAD, "pack_columns borrows the buffer of the inputs");

/* With one block of depth a row is finished at once; otherwise its sums wait for the next. */
INLINE int64_t waiting_rows(const struct product *job) {
    return job->dtype == REAL_DTYPE ? 0 : job->k > job->block_depth ? job->task_rows : TILE_ROWS;
}

INLINE int64_t product_scratch_bytes(const struct product *job) {
    return REAL_BYTES * (panels_size(job->block_depth, job->block_width) + job->block_width +
                         TILE_ROWS * job->block_depth + waiting_rows(job) * job->block_width);
}

INLINE struct product_buffers product_buffers(const struct product *job, real *scratch) {
    struct product_buffers buffers = {.panels = scratch};
    buffers.bias = buffers.panels + panels_size(job->block_depth, job->block_width);
    buffers.inputs = buffers.bias + job->block_width;
    buffers.sums = buffers.inputs + TILE_ROWS * job->block_depth;
    return buffers;
}

static struct right pack_weight(const struct product *job, const struct product_buffers *buffers,
                                int64_t segment, struct span depth, struct span columns) {
    struct panels panels = {buffers->panels, depth.count, columns.count};
    int64_t size = element_size(job->dtype);
    int64_t row_step = job->transposed ? 1 : job->n, column_step = job->transposed ? job->k : 1;
    int64_t corner = depth.start * row_step + columns.start * column_step;
    const char *block = job->other + (segment * job->k * job->n + corner) * size;
    if (job->thin)
        pack_thin(panels, job->dtype, block, row_step, column_step);
    else if (job->transposed)
        pack_columns(panels, job->dtype, block, column_step * size, buffers->inputs);
    else
        pack_rows(panels, job->dtype, block, row_step * size);
    return packed(panels);
}

/* Adds the terms of one block of the weight to some rows of one segment. */
static void multiply_block(const struct product *job, const struct product_buffers *buffers,
                           int64_t segment, struct span positions, struct span depth,
                           struct span columns) {
    struct right weight = pack_weight(job, buffers, segment, depth, columns);
    bool first = depth.start == 0, last = depth.start + depth.count == job->k;
    bool converts = job->dtype != REAL_DTYPE;
    struct lookahead ahead = {.rows = {&job->inputs, &job->out}, .columns = {depth, columns}};
    pace(&ahead, TILE_ROWS, divide_up(columns.count, PANEL_WIDTH));
    int64_t distance = lookahead_distance(&ahead);
    for (int64_t done = 0; done < positions.count; done += TILE_ROWS) {
        int64_t position = positions.start + done;
        struct strip strip;
        strip.rows = min(TILE_ROWS, positions.count - done);
        strip.step = 1;
        for (int64_t i = 0; i < strip.rows; i++) {
            const char *input = row_at(&job->inputs, position + i, depth.start);
            if (converts) {
                real *widened = buffers->inputs + i * job->block_depth;
                widen(widened, job->dtype, input, depth.count);
                strip.left[i] = widened;
                strip.out[i] = buffers->sums + (first && last ? i : done + i) * job->block_width;
            } else {
                strip.left[i] = (const real *)input;
                strip.out[i] = (real *)row_at(&job->out, position + i, columns.start);
            }
            strip.addend[i] = !first ? strip.out[i] : job->bias ? buffers->bias : NULL;
        }
        ahead.position = position + distance;
        ahead.end = min(ahead.position + strip.rows, job->ptr[job->segments]);
        if (job->thin)
            multiply_thin_strip(&strip, weight, &ahead);
        else
            multiply_strip(&strip, &weight, &ahead);
        if (converts && last)
            for (int64_t i = 0; i < strip.rows; i++)
                narrow(job->dtype, row_at(&job->out, position + i, columns.start), strip.out[i],
                       columns.count);
    }
}

static void product_task(const void *shared, int64_t task, void *scratch) {
    const struct product *job = shared;
    struct product_buffers buffers = product_buffers(job, scratch);
    struct span run = nth_block(task / job->column_blocks, job->task_rows, job->ptr[job->segments]);
    struct span columns = nth_block(task % job->column_blocks, job->block_width, job->n);
    int64_t depth_blocks = max(1, divide_up(job->k, job->block_depth));
    int64_t position = run.start, end = run.start + run.count;
    for (int64_t segment = segment_at(job->ptr, job->segments, position); position < end;
         segment++) {
        struct span positions = {position, min(job->ptr[segment + 1], end) - position};
        if (positions.count == 0) continue;
        if (job->bias)
            widen(buffers.bias, job->dtype,
                  job->bias + (segment * job->n + columns.start) * element_size(job->dtype),
                  columns.count);
        for (int64_t block = 0; block < depth_blocks; block++)
            multiply_block(job, &buffers, segment, positions,
                           nth_block(block, job->block_depth, job->k), columns);
        position += positions.count;
    }
}

static double product_work(const struct product *job) {
    double rows = job->ptr[job->segments], weight_size = (double)job->k * job->n;
    double weights = min(job->ptr[job->segments], job->segments);
    return rows * weight_size + MOVE_COST * (rows * (job->k + job->n) + weights * weight_size);
}

INLINE int64_t wanted_product_tasks(int64_t threads) {
    return threads == 1 ? 1 : threads * TASKS_PER_THREAD;
}

/* Chooses the sizes of blocks and tasks, and returns the number of tasks. */
static int64_t cut_product(struct product *job, int64_t wanted_tasks) {
    int64_t rows = job->ptr[job->segments];
    if (rows == 0 || job->n == 0) return 0;
    job->thin = is_thin(job->k, job->n);
    job->block_depth = block_size(job->k, PRODUCT_DEPTH, LANES);
    job->block_width = block_size(job->n, PRODUCT_WIDTH, PANEL_WIDTH);
    job->column_blocks = divide_up(job->n, job->block_width);
    int64_t runs = divide_up(wanted_tasks, job->column_blocks);
    /* Cutting between segments packs nothing twice, so short segments allow short tasks. */
    int64_t fewest_rows = min(PRODUCT_MIN_ROWS, divide_up(rows, job->segments));
    job->task_rows = min(PRODUCT_MAX_ROWS, max(fewest_rows, divide_up(rows, runs)));
    return divide_up(rows, job->task_rows) * job->column_blocks;
}

static enum status segment_matmul(const struct call *call) {
    const int64_t *argument = call->arguments, *order = address(argument[3]);
    int64_t k = argument[7], n = argument[8];
    struct product job = {
        .dtype = call->dtype,
        .out = rows_of(argument[0], order, n, call->dtype),
        .inputs = rows_of(argument[1], order, k, call->dtype),
        .ptr = address(argument[2]),
        .other = address(argument[4]),
        .bias = address(argument[5]),
        .segments = argument[6],
        .k = k,
        .n = n,
        .transposed = argument[9],
    };
    int64_t threads = useful_threads(call, product_work(&job));
    int64_t tasks = cut_product(&job, wanted_product_tasks(threads));
    enum status status =
        prepare_for_scatter(job.out.data, job.ptr[job.segments] * job.out.stride, threads);
    if (status != DONE) return status;
    for (int64_t position = job.ptr[job.segments]; position < argument[10]; position++)
        fill_leftover(job.dtype, row_at(&job.out, position, 0), n, argument[11]);
    return run_tasks(product_task, &job, tasks, threads, product_scratch_bytes(&job));
}
