/* Cuts the targets or the sources of all terms into one queue of tasks.
 *
 * A task is a run of one term's rows, or one part of a hub: a row with too many entries for one
 * task. A part leaves its sums in a slot of its own, and whichever part ends last adds up the slots
 * in their order. The cuts depend on the graph alone, so no thread count changes any bits. */
#pragma once

#include "attention/job.h"
#include "runtime/threads.h"
#include "splits.h"

/* So few that the rows which a task gathers are still in the cache when it reads them again. */
enum { ATTENTION_ENTRIES = 256, ATTENTION_ROWS = 256 };

struct attention_hub {
    int64_t first_slot, parts, parts_done;
};

struct attention_task {
    const struct attention_term *term;
    struct span rows, positions;
    struct attention_hub *hub; /* NULL for whole rows */
    int64_t slot;
    int64_t first_kept; /* where its entries' numbers wait for a later pass, if they do */
};

struct attention_queue {
    struct attention_task *tasks; /* with `slots`, for the caller to free */
    struct attention_hub *hubs;
    int64_t task_count, hub_count, slot_count;
    int64_t room; /* for the entries or the rows of any task */
    int64_t cost; /* entries and rows in all */
    real *slots;
    int64_t slot_size;
};

/* The end of the longest run of rows from `first` that fits in a task. It has at least one. */
static int64_t end_of_task(const struct side *side, int64_t first) {
    int64_t limit = side_offset(side, first) + ATTENTION_ENTRIES;
    int64_t low = first + 1, high = min(side->rows, first + ATTENTION_ROWS) + 1;
    while (high - low > 1) {
        int64_t middle = low + (high - low) / 2;
        bool fits = side_offset(side, middle) <= limit;
        low = fits ? middle : low, high = fits ? high : middle;
    }
    return low;
}

static void cut_side(struct attention_queue *queue, const struct attention_term *term,
                     const struct side *side) {
    for (int64_t first = 0, end; first < side->rows; first = end) {
        end = end_of_task(side, first);
        int64_t start = side_offset(side, first), entries = side_offset(side, end) - start;
        struct span rows = {first, end - first};
        queue->room = max(queue->room, max(rows.count, min(entries, ATTENTION_ENTRIES)));
        queue->cost += entries + rows.count;
        if (entries <= ATTENTION_ENTRIES) {
            queue->tasks[queue->task_count++] =
                (struct attention_task){term, rows, {start, entries}};
            continue;
        }
        int64_t size = block_size(entries, ATTENTION_ENTRIES, 1);
        struct attention_hub *hub = &queue->hubs[queue->hub_count++];
        *hub = (struct attention_hub){queue->slot_count, divide_up(entries, size)};
        for (int64_t done = 0; done < entries; done += size)
            queue->tasks[queue->task_count++] = (struct attention_task){
                term, rows, {start + done, min(size, entries - done)}, hub, queue->slot_count++};
    }
}

/* A term whose side has no `ptr` gets no tasks. A slot holds `slot_size` numbers. */
static enum status fill_queue(struct attention_queue *queue, const struct attention *job,
                              bool by_source, int64_t slot_size) {
    struct attention_term *term, *end = job->terms + job->term_count;
    int64_t shares = 0;
    for (term = job->terms; term < end; term++) {
        const struct side *side = by_source ? &term->sources : &term->targets;
        if (!side->ptr) continue;
        int64_t entries = side_offset(side, side->rows) - side_offset(side, 0);
        shares += entries / ATTENTION_ENTRIES + side->rows / ATTENTION_ROWS + 1;
    }
    /* A share of the entries brings at most two parts and the short run that they interrupt. */
    struct attention_task *tasks = allocate(shares, 3 * sizeof *tasks + sizeof *queue->hubs);
    if (!tasks) return OUT_OF_MEMORY;
    *queue = (struct attention_queue){tasks, (void *)(tasks + 3 * shares), .slot_size = slot_size};
    for (term = job->terms; term < end; term++) {
        const struct side *side = by_source ? &term->sources : &term->targets;
        int64_t first = queue->task_count;
        if (side->ptr) cut_side(queue, term, side);
        if (!by_source) term->target_tasks = (struct span){first, queue->task_count - first};
    }
    queue->slots = allocate(queue->slot_count, slot_size * REAL_BYTES);
    return queue->slots ? DONE : OUT_OF_MEMORY;
}

static int64_t attention_threads(const struct call *call, const struct attention *job,
                                 int64_t cost) {
    int64_t width = padded_row(&job->query) + padded_row(&job->out) + 8 * job->padded_heads;
    return useful_threads(call, (double)MOVE_COST * width * cost);
}

struct task_batches {
    task_function *run;
    const void *pass;
    int64_t tasks, size;
};

static void run_batch(const void *shared, int64_t batch, void *scratch) {
    const struct task_batches *batches = shared;
    struct span tasks = nth_block(batch, batches->size, batches->tasks);
    for (int64_t task = tasks.start; task < tasks.start + tasks.count; task++)
        batches->run(batches->pass, task, scratch);
}

/* A thread takes several tasks in a row, since each prefetches for the next. */
static enum status run_queue(task_function *run, const void *pass,
                             const struct attention_queue *queue, int64_t threads,
                             int64_t scratch_bytes) {
    enum { LARGEST_BATCH = 16 };
    int64_t tasks = queue->task_count;
    int64_t size = min(LARGEST_BATCH, tasks / (threads * TASKS_PER_THREAD) + 1);
    return run_tasks(run_batch, &(struct task_batches){run, pass, tasks, size},
                     divide_up(tasks, size), threads, scratch_bytes);
}

static enum status prepare_output(const struct operand *out, int64_t rows, int64_t threads) {
    int64_t row_bytes = out->layout->heads * out->layout->width * element_size(out->layout->dtype);
    return out->data ? prepare_for_scatter(out->data, rows * row_bytes, threads) : DONE;
}

/* True for the last part of its hub to call it, which may then read what the others wrote. */
static bool ends_hub(const struct attention_task *task) {
    struct attention_hub *hub = task->hub;
    if (__atomic_add_fetch(&hub->parts_done, 1, __ATOMIC_ACQ_REL) < hub->parts) return false;
    hub->parts_done = 0; /* for the next pass */
    return true;
}

/* Adds up `count` presented rows that are `step` numbers apart, into one row of `out`. */
static void add_into_row(const struct operand *out, int64_t row, const real *partials, int64_t step,
                         int64_t count) {
    const struct layout runs = as_runs(out->layout);
    for (int64_t run = 0; run < runs.heads; run++)
        add_parts(&(struct splits){.whole_groups = false}, &(struct long_segment){.slots = count},
                  runs.dtype, head_at(out, row, run), partials + run * runs.padded, step,
                  runs.width);
}

/* One of a task's results. A part of a hub has it at `offset` within its slot. */
struct result {
    const struct operand *out;
    int64_t offset;
    struct dense rows;
};

static struct result open_result(struct arena *arena, const struct attention_queue *queue,
                                 const struct attention_task *task, const struct operand *out,
                                 int64_t offset) {
    if (!task->hub) return (struct result){out, offset, place_for_rows(arena, out, task->rows)};
    real *slot = queue->slots + task->slot * queue->slot_size;
    return (struct result){out, offset, dense_at(slot + offset, out->layout)};
}

static void close_results(const struct attention_queue *queue, const struct attention_task *task,
                          const struct result *results, int count) {
    const struct attention_hub *hub = task->hub;
    if (hub && !ends_hub(task)) return;
    for (const struct result *each = results; each < results + count; each++)
        if (hub)
            add_into_row(each->out, task->rows.start,
                         queue->slots + hub->first_slot * queue->slot_size + each->offset,
                         queue->slot_size, hub->parts);
        else
            write_rows(each->out, each->rows, task->rows);
}
