/* A task's entries, numbered from 0, and the loops over a number for each entry and head.
 *
 * Rows are often short, so a loop for each row would mostly wait for mispredicted branches. These
 * loops run over all the entries at once, and look up each one's row. */
#pragma once

#include "attention/tasks.h"

struct entries {
    struct arena arena;
    int64_t count, rows, heads, padded_heads;
    int32_t *starts;     /* for each row, and one more for the end */
    int32_t *owners;     /* each entry's row */
    real_bits *is_later; /* all ones, but for the first entry of a row */
    /* NULL, or an address for each entry that the loops over rows prefetch as they go. It serves
     * the few numbers that a later task reads at random, which it would otherwise wait for. */
    const int64_t *aside;
};

/* A bound on the scratch that any task takes. */
static int64_t attention_scratch_bytes(const struct attention *job, int64_t room) {
    enum { LISTS = 9, BY_HEAD = 7 }; /* the most pieces of each kind that a task takes */
    int64_t bytes = LISTS * piece_bytes((room + GATHER_LOOKAHEAD) * sizeof(int64_t)) +
                    BY_HEAD * piece_bytes(room * job->padded_heads * REAL_BYTES);
    /* Each may be read once, and have its gradient written. */
    const struct layout *layouts[] = {&job->query, &job->key, &job->value, &job->out, &job->bias};
    for (size_t i = 0; i < sizeof layouts / sizeof *layouts; i++)
        if (is_staged(layouts[i]) || job->form.has_edge)
            bytes += 2 * piece_bytes(room * padded_row(layouts[i]) * REAL_BYTES);
    return bytes;
}

static struct entries entries_of(const struct attention *job, const struct attention_task *task,
                                 const struct side *side, void *scratch) {
    const int64_t count = task->positions.count, rows = task->rows.count;
    struct entries entries = {{scratch}, count, rows, job->form.heads, job->padded_heads};
    int32_t *starts = entries.starts = take_bytes(&entries.arena, (rows + 1) * sizeof *starts);
    starts[0] = 0, starts[rows] = count;
    for (int64_t row = 1; row < rows; row++)
        starts[row] = side_offset(side, task->rows.start + row) - task->positions.start;
    return entries;
}

/* Each row marks its first entry. An empty row's mark is overwritten by the next row's. */
static void find_owners(struct entries *entries) {
    const int64_t count = entries->count, rows = entries->rows;
    int32_t *owners = entries->owners = take_bytes(&entries->arena, (count + 1) * sizeof *owners);
    real_bits *is_later = take_bytes(&entries->arena, (count + 1) * sizeof *is_later);
    memset(owners, 0, count * sizeof *owners);
    entries->is_later = memset(is_later, -1, count * sizeof *is_later);
    for (int64_t row = 0; row < rows; row++) {
        int32_t start = entries->starts[row];
        owners[start] = row, is_later[start] = 0;
    }
    for (int32_t entry = 0, owner = 0; entry < count; entry++)
        owners[entry] = owner = owners[entry] > owner ? owners[entry] : owner;
}

INLINE int64_t index_at(const struct attention *job, const void *index, int64_t position) {
    return job->form.is_int32 ? ((const int32_t *)index)[position]
                              : ((const int64_t *)index)[position];
}

/* Room for a row number for each entry, followed by zeros to look ahead to. */
static int64_t *take_numbers(struct entries *entries) {
    int64_t *numbers =
        take_bytes(&entries->arena, (entries->count + GATHER_LOOKAHEAD) * sizeof *numbers);
    memset(numbers + entries->count, 0, GATHER_LOOKAHEAD * sizeof *numbers);
    return numbers;
}

/* `index[position] - first` for a run of positions. */
static int64_t *read_numbers(struct entries *entries, const struct attention *job,
                             const void *index, struct span positions, int64_t first) {
    int64_t *restrict numbers = take_numbers(entries);
    const int64_t size = job->form.is_int32 ? sizeof(int32_t) : sizeof(int64_t);
    const void *from = (const char *)index + positions.start * size;
    /* The processor loses track of a stream that is read in such short bursts. */
    prefetch_near(address((intptr_t)from + 2 * ATTENTION_ENTRIES * size), positions.count * size);
    const int32_t *as_int32 = from;
    const int64_t *as_int64 = from;
    if (job->form.is_int32)
        for (int64_t i = 0; i < positions.count; i++) numbers[i] = as_int32[i] - first;
    else
        for (int64_t i = 0; i < positions.count; i++) numbers[i] = as_int64[i] - first;
    return numbers;
}

/* For the positions one task further on, the addresses `origin + index[position] * step`. It is
 * NULL near the end of the term. */
static const int64_t *coming_addresses(struct entries *entries, const struct attention *job,
                                       const void *index, struct span positions,
                                       const struct side *side, intptr_t origin, int64_t step) {
    positions.start += ATTENTION_ENTRIES;
    if (positions.start + positions.count > side_offset(side, side->rows)) return NULL;
    int64_t *addresses = read_numbers(entries, job, index, positions, 0);
    for (int64_t i = 0; i < positions.count; i++) addresses[i] = origin + addresses[i] * step;
    return addresses;
}

INLINE void prefetch_aside(const struct entries *entries, int64_t entry) {
    if (entries->aside) __builtin_prefetch(address(entries->aside[entry]));
}

/* Room for a number for each head of `count` entries or rows. */
INLINE real *take_by_head(struct entries *entries, int64_t count) {
    return take_reals(&entries->arena, count * entries->padded_heads);
}

/* Runs the statement that follows for each `head_vec` of each entry, which lies at `at`. */
#define FOR_ENTRY_HEADS(entries)                                                            \
    for (int64_t head = 0, step = (entries).padded_heads; head < step; head += HEAD_LANES) \
        for (int64_t entry = 0, at = head; entry < (entries).count; entry++, at += step)

/* Each row's sum of `values`, times `factors` if those are given. */
INLINE void sum_by_row(real *sums, const struct entries entries, const real *values,
                       const real *factors) {
    memset(sums, 0, entries.rows * entries.padded_heads * REAL_BYTES);
    head_vec sum = {0};
    FOR_ENTRY_HEADS(entries) {
        head_vec value = load_heads(values + at);
        if (factors) value *= load_heads(factors + at);
        sum = (head_vec)((head_mask)sum & entries.is_later[entry]) + value;
        store_heads(sums + entries.owners[entry] * step + head, sum);
    }
}

static void multiply_by_head(real *values, const struct entries *entries, const real *factors) {
    for (int64_t at = 0, end = entries->count * entries->padded_heads; at < end; at += LANES)
        store(values + at, load(values + at) * load(factors + at));
}

static void scale_by_head(real *values, const struct entries *entries, real factor) {
    for (int64_t at = 0, end = entries->count * entries->padded_heads; at < end; at += LANES)
        store(values + at, load(values + at) * factor);
}
