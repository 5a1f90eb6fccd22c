/* Checking offsets and indices, and grouping by key.
 *
 * Grouping is a counting sort. The keys are cut into one part for each thread, every part counts
 * its own keys, a running sum turns the counts into cursors, and every part then places its own
 * positions. Keys out of range share one more bucket, the last. */
#include "memory.h"
#include "threads.h"

/* As `opsdispatch.plugin.Fault`. */
enum fault_kind { START = 1, FALL, END, RANGE };

enum {
    KEYS_PER_PART = 1 << 14,
    KEYS_PER_CURSOR = 8, /* with fewer, a part's own cursors cost more than it saves */
};

static void report(int64_t *fault, int64_t site, enum fault_kind kind, const int64_t *values,
                   int64_t position, int64_t bound) {
    const int64_t record[] = {site, kind, position, values[position], bound};
    if (!fault[0]) memcpy(fault, record, sizeof record);
}

enum status check_ptr(const struct call *call) {
    const int64_t *argument = call->arguments;
    int64_t *out = address(argument[0]), *fault = address(argument[4]);
    const int64_t *ptr = address(argument[1]);
    int64_t entries = argument[2], rows = argument[3], site = argument[5];

    /* The copy is what gets checked: another thread may be writing to the original. */
    memcpy(out, ptr, entries * sizeof *out);
    int64_t rising = 1;
    while (rising < entries && out[rising] >= out[rising - 1]) rising++;
    if (out[0] != 0)
        report(fault, site, START, out, 0, 0);
    else if (rising < entries)
        report(fault, site, FALL, out, rising, out[rising - 1]);
    else if (rows >= 0 && out[entries - 1] != rows)
        report(fault, site, END, out, entries - 1, rows);
    else
        return DONE;
    memset(out, 0, entries * sizeof *out);
    return DONE;
}

struct index_check {
    int64_t *out;
    const int64_t *index;
    int64_t positions, rows;
    bool *faulty; /* for each part */
};

static void copy_index_part(const void *shared, int64_t part, void *scratch) {
    const struct index_check job = *(const struct index_check *)shared;
    int64_t start = part * KEYS_PER_PART, end = min(job.positions, start + KEYS_PER_PART);
    /* The copy is what gets checked, by sign bits alone so that the loop needs no branch. */
    memcpy(job.out + start, job.index + start, (end - start) * sizeof *job.out);
    uint64_t signs = 0;
    for (int64_t position = start; position < end; position++)
        signs |= job.out[position] | (job.rows - 1 - (uint64_t)job.out[position]);
    job.faulty[part] = signs >> 63;
}

enum status check_index(const struct call *call) {
    const int64_t *argument = call->arguments, *ptr = address(argument[3]);
    int64_t *out = address(argument[0]), *fault = address(argument[7]);
    bool *spoiled = address(argument[1]);
    int64_t positions = argument[4], segments = argument[5], rows = argument[6], site = argument[8];

    int64_t parts = divide_up(positions, KEYS_PER_PART);
    struct index_check job = {out, address(argument[2]), positions, rows, allocate(parts, 1)};
    if (!job.faulty) return OUT_OF_MEMORY;
    prefer_huge_pages(out, positions * sizeof *out);
    int64_t threads = useful_threads(call, (double)MOVE_COST * positions);
    enum status status = run_tasks(copy_index_part, &job, parts, threads, 0);
    bool faulty = status == DONE && memchr(job.faulty, true, parts);
    free(job.faulty);

    bool covered = ptr[segments] == positions;
    if (segments) memset(spoiled, !covered, segments);
    for (int64_t position = 0, segment = 0; faulty && position < positions; position++) {
        if ((uint64_t)out[position] < (uint64_t)rows) continue;
        report(fault, site, RANGE, out, position, rows);
        out[position] = 0;
        if (!covered) continue;
        while (ptr[segment + 1] <= position) segment++;
        spoiled[segment] = true;
    }
    return status;
}

struct grouping {
    const int64_t *keys;
    int64_t *order;
    int64_t *cursors; /* [parts][stride] */
    int64_t rows, segments, part_rows, stride;
};

static inline int64_t bucket_of(int64_t key, int64_t segments) {
    return (uint64_t)key < (uint64_t)segments ? key : segments;
}

static void count_part(const void *shared, int64_t part, void *scratch) {
    const struct grouping job = *(const struct grouping *)shared;
    int64_t *counts = job.cursors + part * job.stride;
    memset(counts, 0, (job.segments + 1) * sizeof *counts);
    int64_t end = min(job.rows, (part + 1) * job.part_rows);
    for (int64_t row = part * job.part_rows; row < end; row++)
        counts[bucket_of(job.keys[row], job.segments)]++;
}

static void place_part(const void *shared, int64_t part, void *scratch) {
    const struct grouping job = *(const struct grouping *)shared;
    int64_t *cursors = job.cursors + part * job.stride;
    int64_t end = min(job.rows, (part + 1) * job.part_rows);
    for (int64_t row = part * job.part_rows; row < end; row++)
        job.order[cursors[bucket_of(job.keys[row], job.segments)]++] = row;
}

static enum status sort_parts(const struct grouping *job, int64_t parts) {
    enum status status = run_tasks(count_part, job, parts, parts, 0);
    if (status != DONE) return status;
    int64_t placed = 0;
    for (int64_t bucket = 0; bucket <= job->segments; bucket++)
        for (int64_t part = 0; part < parts; part++) {
            int64_t *cursor = job->cursors + part * job->stride + bucket, count = *cursor;
            *cursor = placed;
            placed += count;
        }
    return run_tasks(place_part, job, parts, parts, 0);
}

enum status group_by_key(const struct call *call) {
    const int64_t *argument = call->arguments;
    int64_t *ptr = address(argument[0]), *order = address(argument[1]);
    const int64_t *keys = address(argument[2]);
    int64_t rows = argument[3], segments = argument[4], site = argument[6];
    int64_t *fault = address(argument[5]);

    int64_t rows_per_part = max(KEYS_PER_PART, KEYS_PER_CURSOR * segments);
    int64_t parts = max(1, min(call->threads, rows / rows_per_part));
    int64_t stride = round_up(segments + 1, CACHE_LINE / sizeof *ptr);
    /* A single part keeps its cursors in `ptr`, so millions of buckets need no more memory. */
    int64_t *cursors = parts == 1 ? ptr : allocate(parts * stride, sizeof *ptr);
    if (!cursors) return OUT_OF_MEMORY;
    prefer_huge_pages(ptr, segments * sizeof *ptr);
    prefer_huge_pages(order, rows * sizeof *order);

    struct grouping job = {keys, order, cursors, rows, segments, divide_up(rows, parts), stride};
    enum status status = sort_parts(&job, parts);
    if (status == DONE) {
        /* The last part's cursors have stopped at the end of each segment. */
        memmove(ptr + 1, cursors + (parts - 1) * stride, segments * sizeof *ptr);
        ptr[0] = 0;
        if (ptr[segments] < rows) report(fault, site, RANGE, keys, order[ptr[segments]], segments);
    }
    if (cursors != ptr) free(cursors);
    return status;
}
