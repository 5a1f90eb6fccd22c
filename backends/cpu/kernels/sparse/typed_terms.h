/* The operands of `typed_sum`, and how a task merges an output's terms into one list of entries.
 *
 * Most rows have few entries in any one term, so a loop over rows and terms would mostly wait for
 * mispredicted branches. The merge has none, and its list shows which rows to prefetch. */
#pragma once

#include "rows.h"

/* As the contract lists a term. */
struct given_term {
    int64_t inputs, weight, type, first, entries;
};

struct term {
    const int64_t *ptr; /* from the segment of row 0 on */
    int64_t rows;       /* those of the output that have a segment */
    intptr_t inputs;    /* where the row of index 0 would be */
    const real *weight;
};

struct output {
    struct rows out;
    const char *addend;
    int64_t rows, width;
    const struct term *terms, *terms_end;
};

/* The first position of a row's segment. */
INLINE int64_t term_offset(const struct term *term, int64_t row) {
    return term->ptr[min(row, term->rows)];
}

static int64_t entries_in(const struct output *output, int64_t first_row, int64_t end_row) {
    int64_t entries = 0;
    for (const struct term *term = output->terms; term < output->terms_end; term++)
        entries += term_offset(term, end_row) - term_offset(term, first_row);
    return entries;
}

/* A plan's `index`, of either width. */
struct any_index {
    const void *data;
    bool is_int32;
};

/* What a task sums, in its scratch. A row's addend is one more entry, with a weight of 1. */
struct merged {
    const char **inputs; /* for each entry, the address of the row that it adds */
    real *weights;
    int32_t *rows, *ends; /* for each sum, its row within the task and the end of its entries */
    int64_t sums;
    int32_t *cursors, *marks; /* used only while merging */
};

/* Room for so many entries or rows. Each array gets 8 bytes for each, which keeps them aligned. */
INLINE int64_t merged_bytes(int64_t room) { return 6 * 8 * room; }

INLINE struct merged merged_in(void *scratch, int64_t room) {
    int64_t *at = scratch;
    return (struct merged){
        .inputs = (void *)at,
        .weights = (void *)(at + room),
        .rows = (void *)(at + 2 * room),
        .ends = (void *)(at + 3 * room),
        .cursors = (void *)(at + 4 * room),
        .marks = (void *)(at + 5 * room),
    };
}

INLINE void put_entry(const struct merged *merged, int64_t place, struct term term, int64_t stride,
                      struct any_index index, int64_t position) {
    int64_t row = index.is_int32 ? ((const int32_t *)index.data)[position]
                                 : ((const int64_t *)index.data)[position];
    merged->inputs[place] = address(term.inputs + row * stride);
    merged->weights[place] = term.weight ? term.weight[position] : 1;
}

/* Makes room for each row's entries, puts its addend there, and leaves its cursor after that.
 * A row that is its own addend and has no entries gets no sum. */
static void lay_out_rows(struct merged *result, const struct output *output, struct span rows) {
    struct merged merged = *result;
    int32_t *counts = memset(merged.cursors, 0, rows.count * sizeof *counts);
    for (const struct term *term = output->terms; term < output->terms_end; term++) {
        int64_t count = min(rows.count, term->rows - rows.start);
        const int64_t *ptr = term->ptr + min(rows.start, term->rows);
        for (int64_t row = 0; row < count; row++) counts[row] += ptr[row + 1] - ptr[row];
    }
    const bool has_addend = output->addend, is_in_place = output->addend == output->out.data;
    const int64_t stride = output->out.stride;
    intptr_t addend = (intptr_t)output->addend + rows.start * stride;
    int64_t end = 0, sums = 0;
    for (int64_t row = 0; row < rows.count; row++, addend += stride) {
        /* What is written here and not wanted is overwritten later. */
        int64_t count = counts[row], is_summed = (count > 0) | !is_in_place;
        merged.inputs[end] = address(addend), merged.weights[end] = 1;
        end += has_addend & is_summed;
        merged.cursors[row] = end;
        end += count;
        merged.rows[sums] = row, merged.ends[sums] = end;
        sums += is_summed;
    }
    result->sums = sums;
}

/* Each row marks its first position with the place for it, and the others follow on from there.
 * An empty row's mark is overwritten by the next row's. */
static void place_term(const struct merged merged, const struct term term, int64_t stride,
                       struct any_index index, struct span rows) {
    int64_t start = term_offset(&term, rows.start);
    int64_t entries = term_offset(&term, rows.start + rows.count) - start;
    if (entries == 0) return;
    memset(merged.marks, 0, entries * sizeof *merged.marks);
    const int64_t *ptr = term.ptr + rows.start, count = min(rows.count, term.rows - rows.start);
    for (int64_t row = 0; row < count; row++) {
        merged.marks[ptr[row] - start] = merged.cursors[row];
        merged.cursors[row] += ptr[row + 1] - ptr[row];
    }
    for (int64_t entry = 0, place = -1; entry < entries; entry++) {
        place = max(place + 1, merged.marks[entry]);
        put_entry(&merged, place, term, stride, index, start + entry);
    }
}

static void merge_rows(struct merged *merged, const struct output *output, struct any_index index,
                       struct span rows) {
    lay_out_rows(merged, output, rows);
    for (const struct term *term = output->terms; term < output->terms_end; term++)
        place_term(*merged, *term, output->out.stride, index, rows);
}

/* One sum, of some of a row's entries. They are counted through its terms, and the part that starts
 * at 0 takes the addend. */
static void merge_part(struct merged *merged, const struct output *output, struct any_index index,
                       int64_t row, struct span part) {
    int64_t end = 0, stride = output->out.stride;
    if (output->addend && part.start == 0)
        merged->inputs[0] = output->addend + row * stride, merged->weights[end++] = 1;
    for (const struct term *term = output->terms; term < output->terms_end; term++) {
        int64_t first = term_offset(term, row), length = term_offset(term, row + 1) - first;
        for (int64_t at = max(part.start, 0); at < min(part.start + part.count, length); at++)
            put_entry(merged, end++, *term, stride, index, first + at);
        part.start -= length;
    }
    merged->rows[0] = 0, merged->ends[0] = end, merged->sums = 1;
}
