/* Sorts a matrix's entries by row. The sorted keys are the owners, and `ptr` is read off them. */
#include "plans/sort.h"

struct csr {
    int64_t *ptr;
    void *order, *owner, *index, *sorted_values;
    bool *spoiled;
    const void *rows, *columns, *values;
    int64_t entries, limit, row_count;
    bool wide, wide_values; /* values are only moved, so they pass for integers */
    int64_t kept;
};

INLINE void put_row_keys(const bool wide, const struct csr job, void *keys, int64_t start,
                         int64_t end) {
    const void *columns = job.columns ? job.columns : job.rows; /* which then change nothing */
    int64_t stop = max(start, min(end, job.limit)), column_signs = 0;
    for (int64_t at = start; at < stop; at++) {
        int64_t row = get(wide, job.rows, at), column = get(wide, columns, at);
        put(wide, keys, at, (sign_of_range(row, job.row_count) | column) < 0 ? job.row_count : row);
        column_signs |= column;
    }
    for (int64_t at = stop; at < end; at++) put(wide, keys, at, job.row_count);
    if (column_signs >= 0 || !job.spoiled) return;
    for (int64_t at = start; at < stop; at++) {
        int64_t row = get(wide, job.rows, at);
        if (is_below(row, job.row_count) && get(wide, columns, at) < 0)
            __atomic_store_n(job.spoiled + row, true, __ATOMIC_RELAXED);
    }
}

ALSO_FOR_AVX2 static void write_row_keys(const void *shared, void *keys, int64_t start,
                                         int64_t end) {
    const struct csr *job = shared;
    WITH_CONSTANT_WIDTH(job->wide, put_row_keys, *job, keys, start, end);
}

/* The row after that of the entry before the sorted position `at`. */
static int64_t next_row(const struct csr *job, int64_t at) {
    return at ? get(job->wide, job->owner, at - 1) + 1 : 0;
}

/* For the rows that start from `start` up to `end`. The gaps between owners are too irregular to
 * branch on, so each entry writes a few rows whatever its gap, and later ones fix the excess. */
INLINE void write_offsets(const bool wide, const struct csr job, int64_t start, int64_t end) {
    enum { USUAL_GAP = 8 };
    int64_t row = next_row(&job, start), end_row = next_row(&job, end);
    for (int64_t at = start; at < end; at++) {
        int64_t next = get(wide, job.owner, at) + 1;
        if (next <= row + USUAL_GAP && row + USUAL_GAP <= end_row)
            fill_range(job.ptr + row, 0, USUAL_GAP, at);
        else
            fill_range(job.ptr, row, next, at);
        row = next;
    }
}

ALSO_FOR_AVX2 static void finish_part(const void *shared, int64_t part, void *scratch) {
    const struct csr job = *(const struct csr *)shared;
    int64_t start = part * KEYS_PER_PART, end = min(job.kept, start + KEYS_PER_PART);
    WITH_CONSTANT_WIDTH(job.wide, write_offsets, job, start, end);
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
    if (job.index) prefer_huge_pages(job.index, job.entries * index_size(job.wide));
    if (job.sorted_values)
        prefer_huge_pages(job.sorted_values, job.entries * index_size(job.wide_values));
    zero_range(job.spoiled, sizeof *job.spoiled, 0, job.row_count);
    struct sort sort = {
        job.wide, job.owner, job.order, job.entries, job.row_count, write_row_keys, &job,
    };
    enum status status = sort_by_key(call, sort, &job.kept);
    if (status != DONE) return status;

    fill_range(job.ptr, next_row(&job, job.kept), job.row_count + 1, job.kept);
    zero_range(job.owner, index_size(job.wide), job.kept, job.entries);
    zero_range(job.index, index_size(job.wide), job.kept, job.entries);
    zero_range(job.sorted_values, index_size(job.wide_values), job.kept, job.entries);
    return run_parts(call, finish_part, &job, job.kept);
}
