/* A stable sort of positions by key, whose cost grows only with the number of the keys' bits.
 *
 * Each pass is a counting sort by one digit, from the lowest, with one part for each thread. The
 * passes go back and forth between the caller's two arrays and two more of the same size. */
#pragma once

#include "plans/common.h"

enum { MAX_DIGIT_BITS = 8 }; /* with more, the lines being written fall out of the first cache */

/* Writes the keys of the positions from `start` up to `end`. */
typedef void key_function(const void *job, void *keys, int64_t start, int64_t end);

struct sort {
    bool wide;
    void *keys, *order; /* the results */
    int64_t count;
    int64_t left_out; /* the key of an entry that is left out, which is above all others */
    key_function *write_keys;
    const void *job;
};

struct pass {
    struct sort sort;
    void *keys, *order, *next_keys, *next_order;
    int shift;
    int64_t digits, part_size;
    int64_t *cursors; /* [parts][digits] */
};

static void count_digits(const void *shared, int64_t part, void *scratch) {
    const struct pass pass = *(const struct pass *)shared;
    int64_t start = part * pass.part_size, end = min(pass.sort.count, start + pass.part_size);
    if (pass.shift == 0) pass.sort.write_keys(pass.sort.job, pass.keys, start, end);
    int64_t *counts = memset(pass.cursors + part * pass.digits, 0, pass.digits * sizeof *counts);
    for (int64_t at = start; at < end; at++)
        counts[get(pass.sort.wide, pass.keys, at) >> pass.shift & (pass.digits - 1)]++;
}

static void place_digits(const void *shared, int64_t part, void *scratch) {
    const struct pass pass = *(const struct pass *)shared;
    const bool wide = pass.sort.wide;
    int64_t start = part * pass.part_size, end = min(pass.sort.count, start + pass.part_size);
    int64_t *cursors = pass.cursors + part * pass.digits;
    for (int64_t at = start; at < end; at++) {
        int64_t key = get(wide, pass.keys, at);
        int64_t place = cursors[key >> pass.shift & (pass.digits - 1)]++;
        /* The processor cannot follow so many streams by itself. */
        int64_t next_line = place * index_size(wide) + CACHE_LINE;
        __builtin_prefetch((char *)pass.next_keys + next_line, 1);
        __builtin_prefetch((char *)pass.next_order + next_line, 1);
        put(wide, pass.next_keys, place, key);
        put(wide, pass.next_order, place, pass.shift ? get(wide, pass.order, at) : at);
    }
}

static int64_t count_kept(const struct sort *sort) {
    int64_t low = 0, high = sort->count;
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        if (get(sort->wide, sort->keys, middle) < sort->left_out)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Sets `kept` to the number of entries that are not left out. */
static enum status radix_sort(const struct call *call, struct sort sort, int64_t *kept) {
    int bits = 64 - __builtin_clzll(sort.left_out | 1);
    int passes = divide_up(bits, MAX_DIGIT_BITS), digit_bits = divide_up(bits, passes);
    int64_t parts = max(1, min(call->threads, sort.count / KEYS_PER_PART));
    int64_t bytes = sort.count * index_size(sort.wide);
    struct pass pass = {sort, .digits = 1 << digit_bits, .part_size = divide_up(sort.count, parts)};
    pass.cursors = allocate(parts * pass.digits, sizeof *pass.cursors);
    char *spare = allocate(2, bytes);
    enum status status = pass.cursors && spare ? DONE : OUT_OF_MEMORY;
    if (spare) prefer_huge_pages(spare, 2 * bytes);
    prefer_huge_pages(sort.keys, bytes);
    prefer_huge_pages(sort.order, bytes);

    for (int done = 0; done < passes && status == DONE; done++) {
        void *keys[] = {sort.keys, spare}, *orders[] = {sort.order, spare + bytes};
        int from = (passes - done) % 2; /* so that the last pass writes the results */
        pass.keys = keys[from], pass.next_keys = keys[!from];
        pass.order = orders[from], pass.next_order = orders[!from];
        pass.shift = done * digit_bits;
        status = run_tasks(count_digits, &pass, parts, parts, 0);
        if (status != DONE) break;
        counts_to_cursors(pass.cursors, parts, pass.digits, pass.digits);
        status = run_tasks(place_digits, &pass, parts, parts, 0);
    }
    free(pass.cursors);
    free(spare);
    if (status == DONE) *kept = count_kept(&sort);
    return status;
}
