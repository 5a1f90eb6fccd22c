/* What the Python module and the kernels agree on. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* The ops that are compiled for each instruction set, and how many arguments each takes. */
#define VECTOR_OPS(OP)       \
    OP(segment_matmul, 12)   \
    OP(segment_outer, 9)     \
    OP(grouped_matmul, 3)    \
    OP(grouped_outer, 2)     \
    OP(segment_sum, 12)      \
    OP(typed_sum, 11)        \
    OP(grouped_add, 7)       \
    OP(gathered_dot, 9)      \
    OP(scan, 10)             \
    OP(linear_scan, 11)      \
    OP(chunk_states, 16)     \
    OP(gated_delta_scan, 15) \
    OP(typed_attention, 11)  \
    OP(typed_attention_gradients, 15)

/* Likewise for those that are compiled once. */
#define SCALAR_OPS(OP)  \
    OP(check_ptr, 6)    \
    OP(check_index, 9)  \
    OP(group_by_key, 7) \
    OP(check_edges, 13) \
    OP(coo_to_csr, 14)  \
    OP(group_pairs, 18)

enum { MAX_ARGUMENTS = 18, CACHE_LINE = 64 };

/* runtime/loader.py lists these two in the same order. */
enum dtype { FLOAT64, FLOAT32, FLOAT16, BFLOAT16, DTYPES };
enum build { PORTABLE, AVX2, AVX512, BUILDS };

enum status { DONE, OUT_OF_MEMORY, THREADS_FAILED };

struct call {
    enum dtype dtype;
    int64_t threads;
    int64_t arguments[MAX_ARGUMENTS]; /* sizes, flags and addresses, with 0 for None */
};

typedef enum status op_function(const struct call *call);

struct vector_ops {
#define DECLARE_MEMBER(name, count) op_function *name;
    VECTOR_OPS(DECLARE_MEMBER)
#undef DECLARE_MEMBER
};

#define DECLARE_FUNCTION(name, count) op_function name;
SCALAR_OPS(DECLARE_FUNCTION)
#undef DECLARE_FUNCTION

#define INLINE static inline __attribute__((always_inline))

static inline void *address(int64_t argument) { return (void *)(intptr_t)argument; }

static inline int64_t element_size(enum dtype dtype) {
    return dtype == FLOAT64 ? 8 : dtype == FLOAT32 ? 4 : 2;
}

static inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

/* The size of the fewest near-equal blocks, each a multiple of `step`, that cover `total`. */
static inline int64_t block_size(int64_t total, int64_t limit, int64_t step) {
    return total ? round_up(divide_up(total, divide_up(total, limit)), step) : step;
}
