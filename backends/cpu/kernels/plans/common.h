/* What the kernels that build plans share. */
#pragma once

#include "runtime/memory.h"
#include "runtime/threads.h"

/* As `opsdispatch.plugin.Fault`. */
enum fault_kind { START = 1, FALL, END, RANGE };

enum { KEYS_PER_PART = 1 << 14 };

static inline void report_value(int64_t *fault, int64_t site, enum fault_kind kind,
                                int64_t position, int64_t value, int64_t bound) {
    const int64_t record[] = {site, kind, position, value, bound};
    if (!fault[0]) memcpy(fault, record, sizeof record);
}

static inline bool is_below(int64_t value, int64_t bound) {
    return (uint64_t)value < (uint64_t)bound;
}

/* Negative unless the value is from 0 up to `bound`. Several join by `|`, with no branch. */
static inline int64_t sign_of_range(int64_t value, int64_t bound) {
    return value | ((uint64_t)bound - 1 - value);
}

/* An index is int64 if `wide`, and otherwise int32. */
static inline int64_t index_size(bool wide) { return wide ? sizeof(int64_t) : sizeof(int32_t); }

static inline int64_t get(bool wide, const void *index, int64_t at) {
    return wide ? ((const int64_t *)index)[at] : ((const int32_t *)index)[at];
}

static inline void put(bool wide, void *index, int64_t at, int64_t value) {
    if (wide)
        ((int64_t *)index)[at] = value;
    else
        ((int32_t *)index)[at] = value;
}

/* Calls an inline function with `wide` first, as a constant, so its loops do not test it. */
#define WITH_CONSTANT_WIDTH(wide, function, ...) \
    ((wide) ? function(true, __VA_ARGS__) : function(false, __VA_ARGS__))

/* For a function whose loops the compiler can vectorise, but only poorly with the baseline of x86,
 * which cannot compare 64-bit integers. The loader picks one of its two copies. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define ALSO_FOR_AVX2 __attribute__((target_clones("avx2", "default")))
#else
#define ALSO_FOR_AVX2
#endif

static inline void zero_range(void *array, int64_t element_size, int64_t start, int64_t end) {
    if (array && start < end)
        memset((char *)array + start * element_size, 0, (end - start) * element_size);
}

static inline void fill_range(int64_t *array, int64_t start, int64_t end, int64_t value) {
    for (int64_t at = start; at < end; at++) array[at] = value;
}

/* For a pass over so many entries, each of which takes a few moves. */
static inline int64_t threads_for(const struct call *call, int64_t count) {
    return useful_threads(call, 3.0 * MOVE_COST * count);
}

/* Runs a task for each KEYS_PER_PART of `count` entries. */
static inline enum status run_parts(const struct call *call, task_function *run, const void *job,
                                    int64_t count) {
    return run_tasks(run, job, divide_up(count, KEYS_PER_PART), threads_for(call, count), 0);
}

/* The middle step of a counting sort: each part's count of a bucket becomes the place of its first
 * entry there. `counts` is [parts][stride]. */
static inline void counts_to_cursors(int64_t *counts, int64_t parts, int64_t stride,
                                     int64_t buckets) {
    int64_t placed = 0;
    for (int64_t bucket = 0; bucket < buckets; bucket++)
        for (int64_t part = 0; part < parts; part++) {
            int64_t *cursor = counts + part * stride + bucket, count = *cursor;
            *cursor = placed;
            placed += count;
        }
}
