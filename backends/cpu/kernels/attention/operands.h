/* Presents a tensor's rows as `real`s, with each head a whole number of vectors.
 *
 * A tensor that is already so is read and written where it lies. Any other is staged: a task
 * converts the few rows that it needs in its scratch. So the arithmetic is compiled only once, and
 * knows nothing of dtypes, odd widths or edge features. */
#pragma once

#include "attention/lanes.h"
#include "convert.h"
#include "rows.h"

enum {
    GATHER_LOOKAHEAD = 12,        /* entries */
    GATHER_PREFETCH_BYTES = 1024, /* of a row: by then the processor follows it unaided */
};

/* What one operand has in common in all terms. */
struct layout {
    enum dtype dtype;
    int64_t heads, width, padded; /* a head's elements, in the tensor and as presented */
    bool has_heads_first;         /* [heads][rows][width], and not [rows][heads][width] */
};

INLINE int64_t padded_row(const struct layout *layout) { return layout->heads * layout->padded; }

INLINE bool is_staged(const struct layout *layout) {
    return layout->dtype != REAL_DTYPE || layout->padded != layout->width;
}

/* In these three, steps count elements. A lone head has a step of 0, so that all heads read it. */
struct operand {
    char *data;
    const struct layout *layout;
    int64_t row_step, head_step;
};

/* Consecutive rows, as presented. */
struct dense {
    real *data;
    int64_t row_step, head_step;
};

/* A row for each entry of a task, as presented, and GATHER_LOOKAHEAD more to prefetch. */
struct gathered {
    const real **rows;
    int64_t head_step;
    int64_t prefetched_bytes;
};

INLINE struct operand operand_of(const struct layout *layout, int64_t data, int64_t rows) {
    int64_t width = layout->width, head_step = layout->has_heads_first ? rows * width : width;
    return (struct operand){address(data), layout,
                            layout->has_heads_first ? width : layout->heads * width,
                            layout->heads > 1 ? head_step : 0};
}

INLINE char *head_at(const struct operand *operand, int64_t row, int64_t head) {
    int64_t element = row * operand->row_step + head * operand->head_step;
    return operand->data + element * element_size(operand->layout->dtype);
}

INLINE struct dense dense_at(real *data, const struct layout *layout) {
    return (struct dense){data, padded_row(layout), layout->heads > 1 ? layout->padded : 0};
}

/* A thread's scratch, which a task hands out piece by piece. */
struct arena {
    char *next;
};

/* Loops may run up to a vector past the end of a piece. */
INLINE int64_t piece_bytes(int64_t bytes) { return round_up(bytes + VECTOR_BYTES, CACHE_LINE); }

INLINE void *take_bytes(struct arena *arena, int64_t bytes) {
    void *piece = arena->next;
    arena->next += piece_bytes(bytes);
    return piece;
}

INLINE real *take_reals(struct arena *arena, int64_t count) {
    return take_bytes(arena, count * REAL_BYTES);
}

INLINE void prefetch_near(const void *start, int64_t bytes) {
    for (int64_t line = 0; line < bytes; line += CACHE_LINE)
        __builtin_prefetch((const char *)start + line);
}

INLINE int64_t prefetched_bytes(const struct operand *operand) {
    return min(operand->row_step * element_size(operand->layout->dtype), GATHER_PREFETCH_BYTES);
}

/* Heads that need no padding and lie side by side are converted as one. */
INLINE struct layout as_runs(const struct layout *layout) {
    if (layout->has_heads_first || layout->padded != layout->width) return *layout;
    return (struct layout){layout->dtype, 1, padded_row(layout), padded_row(layout)};
}

/* Some rows of an operand: those that `numbers` lists, or without that each row in its place. */
struct selection {
    struct operand from;
    const int64_t *numbers;
};

INLINE const char *selected_row(const enum dtype dtype, const struct selection *rows, int64_t i) {
    const int64_t bytes = rows->from.row_step * element_size(dtype);
    if (!rows->numbers) return rows->from.data + i * bytes;
    prefetch_near(rows->from.data + rows->numbers[i + GATHER_LOOKAHEAD] * bytes,
                  min(bytes, GATHER_PREFETCH_BYTES));
    return rows->from.data + rows->numbers[i] * bytes;
}

INLINE vec load_sum(const enum dtype dtype, const char *row, const char *addend, int64_t at,
                    int64_t count) {
    vec value = load_as(dtype, row, at, count);
    return addend ? value + load_as(dtype, addend, at, count) : value;
}

INLINE void stage_rows_as(const enum dtype dtype, real *to, const struct selection rows,
                          const struct selection addends, struct span span) {
    const struct layout runs = as_runs(rows.from.layout);
    for (int64_t i = span.start; i < span.start + span.count; i++) {
        const char *row = selected_row(dtype, &rows, i);
        const char *addend = addends.numbers ? selected_row(dtype, &addends, i) : NULL;
        for (int64_t run = 0; run < runs.heads; run++, to += runs.padded) {
            int64_t first = run * rows.from.head_step, column = 0;
            for (; column + LANES <= runs.width; column += LANES)
                store(to + column, load_sum(dtype, row, addend, first + column, LANES));
            int64_t rest = runs.width - column;
            if (rest) store(to + column, load_sum(dtype, row, addend, first + column, rest));
        }
    }
}

/* Converts the rows in `span`, and adds `addends` if it has numbers. Both have one layout. */
static void stage_rows(real *to, struct selection rows, struct selection addends,
                       struct span span) {
    WITH_CONSTANT_DTYPE(rows.from.layout->dtype, stage_rows_as, to, rows, addends, span);
}

/* Room for `rows` of the operand, which is the tensor itself unless that is staged. */
static struct dense place_for_rows(struct arena *arena, const struct operand *operand,
                                   struct span rows) {
    const struct layout *layout = operand->layout;
    if (is_staged(layout))
        return dense_at(take_reals(arena, rows.count * padded_row(layout)), layout);
    return (struct dense){(real *)head_at(operand, rows.start, 0), operand->row_step,
                          operand->head_step};
}

static struct dense read_rows(struct arena *arena, const struct operand *from, struct span rows) {
    struct dense dense = place_for_rows(arena, from, rows);
    if (is_staged(from->layout))
        stage_rows(dense.data, (struct selection){*from}, (struct selection){0}, rows);
    return dense;
}

INLINE void unstage_rows_as(const enum dtype dtype, const struct operand to, const real *from,
                            struct span rows) {
    const struct layout runs = as_runs(to.layout);
    for (int64_t row = rows.start; row < rows.start + rows.count; row++)
        for (int64_t run = 0; run < runs.heads; run++, from += runs.padded)
            narrow(dtype, head_at(&to, row, run), from, runs.width);
}

/* Follows the writing of what `place_for_rows` gave. */
static void write_rows(const struct operand *to, struct dense from, struct span rows) {
    if (is_staged(to->layout))
        WITH_CONSTANT_DTYPE(to->layout->dtype, unstage_rows_as, *to, from.data, rows);
}

/* Serves a task without entries, as most are in a sampled batch. */
static void clear_rows(const struct operand *out, struct span rows) {
    const struct layout *layout = out->layout;
    int64_t bytes = rows.count * out->row_step * element_size(layout->dtype);
    for (int64_t head = 0; head < (layout->has_heads_first ? layout->heads : 1); head++)
        memset(head_at(out, rows.start, head), 0, bytes);
}

/* The rows that `numbers` lists, plus those of `addend` if that is given. Both lists go on for
 * GATHER_LOOKAHEAD more entries. */
static struct gathered gather_rows(struct arena *arena, const struct operand *from,
                                   const int64_t *numbers, int64_t count,
                                   const struct operand *addend, const int64_t *addend_numbers) {
    const real **rows = take_bytes(arena, (count + GATHER_LOOKAHEAD) * sizeof *rows);
    const int64_t ahead = prefetched_bytes(from);
    for (int64_t i = 0; i < min(count, GATHER_LOOKAHEAD); i++)
        prefetch_near(head_at(from, numbers[i], 0), ahead);
    if (!addend && !is_staged(from->layout)) {
        const real *data = (const real *)from->data;
        const int64_t step = from->row_step;
        for (int64_t i = 0; i < count + GATHER_LOOKAHEAD; i++) rows[i] = data + numbers[i] * step;
        return (struct gathered){rows, from->head_step, ahead};
    }
    const struct layout *layout = from->layout;
    struct dense staged = dense_at(take_reals(arena, count * padded_row(layout)), layout);
    stage_rows(staged.data, (struct selection){*from, numbers},
               addend ? (struct selection){*addend, addend_numbers} : (struct selection){0},
               (struct span){0, count});
    for (int64_t i = 0; i < count + GATHER_LOOKAHEAD; i++)
        rows[i] = staged.data + min(i, count) * staged.row_step;
    return (struct gathered){rows, staged.head_step, 0};
}
