/* Sorts a matrix's entries by row. The sorted keys are the owners, and `ptr` is read off them. */
#include "plans/radix_sort.h"

struct csr {
    int64_t *ptr;
    void *order, *owner, *index, *sorted_values;
    bool *spoiled;
    const void *rows, *columns, *values;
    int64_t entries, limit, row_count;
    bool wide, wide_values; /* values are only moved, so they pass for integers */
    int64_t kept;
};

static void write_row_keys(const void *shared, void *keys, int64_t start, int64_t end) {
    const struct csr job = *(const struct csr *)shared;
    for (int64_t at = start; at < end; at++) {
        int64_t row = get(job.wide, job.rows, at);
        bool is_kept = at < job.limit && is_below(row, job.row_count);
        if (is_kept && job.columns && get(job.wide, job.columns, at) < 0) {
            if (job.spoiled) __atomic_store_n(job.spoiled + row, true, __ATOMIC_RELAXED);
            is_kept = false;
        }
        put(job.wide, keys, at, is_kept ? row : job.row_count);
    }
}

/* The row after that of the entry before the sorted position `at`. */
static int64_t next_row(const struct csr *job, int64_t at) {
    return at ? get(job->wide, job->owner, at - 1) + 1 : 0;
}

static void finish_part(const void *shared, int64_t part, void *scratch) {
    const struct csr job = *(const struct csr *)shared;
    int64_t start = part * KEYS_PER_PART, end = min(job.kept, start + KEYS_PER_PART);
    for (int64_t at = start, row = next_row(&job, start); at < end; at++)
        while (row <= get(job.wide, job.owner, at)) job.ptr[row++] = at;
    for (int64_t at = start; job.index && at < end; at++)
        put(job.wide, job.index, at, get(job.wide, job.columns, get(job.wide, job.order, at)));
    for (int64_t at = start; job.sorted_values && at < end; at++)
        put(job.wide_values, job.sorted_values, at,
            get(job.wide_values, job.values, get(job.wide, job.order, at)));
}

enum status coo_to_csr(const struct call *call) {
    const int64_t *argument = call->arguments, *limit = address(argument[9]);
    struct csr job = {
        .ptr = address(argument[0]),
        .order = address(argument[1]),
        .owner = address(argument[2]),
        .index = address(argument[3]),
        .sorted_values = address(argument[4]),
        .spoiled = address(argument[5]),
        .rows = address(argument[6]),
        .columns = address(argument[7]),
        .values = address(argument[8]),
        .limit = limit ? *limit : argument[10],
        .entries = argument[10],
        .row_count = argument[11],
        .wide = argument[12],
        .wide_values = argument[13],
    };
    prefer_huge_pages(job.ptr, job.row_count * sizeof *job.ptr);
    zero_range(job.spoiled, sizeof *job.spoiled, 0, job.row_count);
    struct sort sort = {
        job.wide, job.owner, job.order, job.entries, job.row_count, write_row_keys, &job,
    };
    enum status status = radix_sort(call, sort, &job.kept);
    if (status != DONE) return status;

    fill_range(job.ptr, next_row(&job, job.kept), job.row_count + 1, job.kept);
    zero_range(job.owner, index_size(job.wide), job.kept, job.entries);
    zero_range(job.index, index_size(job.wide), job.kept, job.entries);
    zero_range(job.sorted_values, index_size(job.wide_values), job.kept, job.entries);
    return run_parts(call, finish_part, &job, job.kept);
}
