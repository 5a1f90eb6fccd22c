/* Compiles every vector op for one instruction set and one type of accumulator.
 *
 * Each file in builds/ includes this after it has defined
 *     OPS           the name of the table to export
 *     REAL_BYTES    4 for float, which also serves float16 and bfloat16, or 8 for double
 *     TARGET_AVX2 or TARGET_AVX512, or neither for the portable build
 * so the headers below are plain C over the types `real` and `vec`. */
#include "runtime/memory.h"
#include "runtime/threads.h"

/* A tile's accumulators, one row of weights and one broadcast input must fit in the registers. */
#if defined(TARGET_AVX512)
#define TARGET "avx512f,avx2,fma,f16c"
#define VECTOR_BYTES 64
#define TILE_ROWS 6
#define TILE_VECTORS 4
#elif defined(TARGET_AVX2)
#define TARGET "avx2,fma,f16c"
#define VECTOR_BYTES 32
#define TILE_ROWS 6
#define TILE_VECTORS 2
#elif defined(VECTOR_BYTES)
/* The tests give the portable build another one's shape, to run that shape on any processor. */
#elif defined(__aarch64__)
#define VECTOR_BYTES 16
#define TILE_ROWS 5
#define TILE_VECTORS 4
#else
#define VECTOR_BYTES 16
#define TILE_ROWS 4
#define TILE_VECTORS 2
#endif

#if !defined(TARGET) || defined(__x86_64__)

#define PRAGMA_TEXT(text) _Pragma(#text)
#define PRAGMA(text) PRAGMA_TEXT(text)

#ifdef TARGET
#include <immintrin.h>
#ifdef __clang__
PRAGMA(clang attribute push(__attribute__((target(TARGET))), apply_to = function))
#else
PRAGMA(GCC target(TARGET))
#endif
#endif

#include "attention/typed_attention.h"
#include "attention/typed_attention_gradients.h"
#include "delta/chunk_states.h"
#include "delta/gated_delta_scan.h"
#include "grouped_add.h"
#include "matmul/grouped.h"
#include "matmul/segment_matmul.h"
#include "matmul/segment_outer.h"
#include "scan/scan.h"
#include "sparse/gathered_dot.h"
#include "sparse/segment_sum.h"
#include "sparse/typed_sum.h"

#if defined(TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif

#define TABLE_ENTRY(name, count) .name = name,
const struct vector_ops OPS = {VECTOR_OPS(TABLE_ENTRY)};

#endif
