/* The arguments that both primitives of attention take, and what follows from them. */
#pragma once

#include "attention/operands.h"
#include "runtime/memory.h"

/* ops/attention.py lists the next two in the same order. */
enum score { SCORE_DOT, SCORE_ADDITIVE, SCORE_GATV2 };

struct attention_form {
    int64_t heads, key_width, value_width, score;
    int64_t has_bias, has_edge, is_keyless, is_shared, has_dropout, is_int32;
};

/* As the contract lists a term's tensors, and likewise their gradients. */
struct attention_tensors {
    int64_t query, key, value, vector, bias, edge;
};

struct given_attention_term {
    struct attention_tensors tensors;
    int64_t type, first_source, first_edge, entries;
};

struct attention_operands {
    struct operand query, key, value, vector, bias, edge;
};

/* A term's rows on one side of its edges, and their segments. */
struct side {
    const int64_t *ptr;     /* from the segment of row 0 on */
    int64_t rows, segments; /* the rows past the segments have no entries */
};

/* The first position of a row's segment. */
INLINE int64_t side_offset(const struct side *side, int64_t row) {
    return side->ptr[min(row, side->segments)];
}

struct attention_term {
    struct attention_operands given; /* with `value` for a missing `key` */
    struct attention_operands grads;
    struct operand out; /* or its gradient */
    struct side targets, sources;
    int64_t first_segment, first_source, first_edge;
    bool has_spare_segments; /* its type has more of them than it has targets */
    struct span target_tasks;
};

struct attention {
    struct attention_form form;
    struct layout query, key, value, out, bias;
    int64_t padded_heads;
    real scale, slope;
    real kept_factor; /* for a weight that dropout keeps */
    uint32_t kept_from;
    uint64_t seed;
    const void *index, *order, *back_index, *back_order;
    struct attention_term *terms; /* the only allocation, for the caller to free */
    int64_t term_count;
};

static void choose_layouts(struct attention *job, enum dtype dtype) {
    const struct attention_form *form = &job->form;
    int64_t heads = form->heads, c = form->key_width, d = form->value_width;
    job->padded_heads = round_up(heads, HEAD_LANES);
    job->bias = (struct layout){REAL_DTYPE, 1, heads, job->padded_heads};
    job->value = (struct layout){dtype, form->is_shared ? 1 : heads, d, round_up(d, LANES)};
    job->out = (struct layout){dtype, heads, d, round_up(d, LANES), form->is_shared};
    if (form->score == SCORE_ADDITIVE) { /* with a number for each head, these lie as scores do */
        job->query = job->key = (struct layout){dtype, 1, heads, job->padded_heads};
        return;
    }
    job->query = (struct layout){dtype, heads, c, round_up(c, LANES), form->is_shared};
    job->key = form->is_keyless ? job->value : job->query;
}

static struct attention_operands operands_of(const struct attention *job,
                                             const struct attention_tensors *tensors,
                                             int64_t targets) {
    return (struct attention_operands){
        .query = operand_of(&job->query, tensors->query, targets),
        .key = operand_of(&job->key, job->form.is_keyless ? tensors->value : tensors->key, 0),
        .value = operand_of(&job->value, tensors->value, 0),
        .vector = operand_of(&job->key, tensors->vector, 0),
        .bias = operand_of(&job->bias, tensors->bias, 0),
        .edge = operand_of(&job->key, tensors->edge, 0),
    };
}

/* Reads the 11 arguments that both primitives have, in the order of ops/attention.py. */
static enum status read_attention(struct attention *job, const struct call *call) {
    const int64_t *argument = call->arguments;
    const int64_t *outs = address(argument[2]), *row_counts = address(argument[4]);
    const struct given_attention_term *given = address(argument[3]);
    const int64_t *ptr = address(argument[6]), *type_ptr = address(argument[9]);
    struct { double scale, slope, dropout; } numbers;
    memcpy(&numbers, address(argument[1]), sizeof numbers);
    *job = (struct attention){
        .form = *(const struct attention_form *)address(argument[0]),
        .scale = numbers.scale,
        .slope = numbers.slope,
        .index = address(argument[7]),
        .order = address(argument[8]),
        .terms = allocate(argument[5], sizeof *job->terms),
        .term_count = argument[5],
    };
    if (!job->terms) return OUT_OF_MEMORY;
    if (job->form.has_dropout && numbers.dropout < 1) {
        job->seed = *(const uint64_t *)address(argument[10]);
        job->kept_factor = 1 / (1 - numbers.dropout);
        job->kept_from = numbers.dropout * 0x1p32;
    }
    choose_layouts(job, call->dtype);
    for (int64_t g = 0; g < job->term_count; g++, given++) {
        int64_t targets = row_counts[2 * g], sources = row_counts[2 * g + 1];
        int64_t first = type_ptr[given->type], segments = type_ptr[given->type + 1] - first;
        job->terms[g] = (struct attention_term){
            .given = operands_of(job, &given->tensors, targets),
            .out = operand_of(&job->out, outs[g], targets),
            .targets = {ptr + first, targets, min(segments, targets)},
            .sources = {NULL, sources, sources},
            .first_segment = first,
            .first_source = given->first_source,
            .first_edge = given->first_edge,
            .has_spare_segments = segments > targets,
        };
    }
    return DONE;
}
