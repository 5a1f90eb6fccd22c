/* The types that a build computes in, and loads and stores that need no alignment. */
#pragma once

#include "call.h"

#if REAL_BYTES == 8
typedef double real;
#define REAL_DTYPE FLOAT64
#define INTRINSIC(name) name##_pd
#else
typedef float real;
#define REAL_DTYPE FLOAT32
#define INTRINSIC(name) name##_ps
#endif

enum { LANES = VECTOR_BYTES / REAL_BYTES };

typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef real unaligned_vec __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));

#define INLINE static inline __attribute__((always_inline))

/* For loops over registers, whose counts are constant after inlining. */
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif

INLINE vec load(const real *from) { return *(const unaligned_vec *)from; }
INLINE void store(real *to, vec value) { *(unaligned_vec *)to = value; }

/* `load_first` and `store_first` touch only `count` elements. The other lanes load as 0. */
#if defined(TARGET_AVX512)

INLINE vec load_first(const real *from, int64_t count) {
    return INTRINSIC(_mm512_maskz_loadu)((1u << count) - 1, from);
}

INLINE void store_first(real *to, vec value, int64_t count) {
    INTRINSIC(_mm512_mask_storeu)(to, (1u << count) - 1, value);
}

#elif defined(TARGET_AVX2)

INLINE __m256i first_lanes(int64_t count) {
    __m256i words = _mm256_set1_epi32((int)count * (REAL_BYTES / 4));
    return _mm256_cmpgt_epi32(words, _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

INLINE vec load_first(const real *from, int64_t count) {
    return INTRINSIC(_mm256_maskload)(from, first_lanes(count));
}

INLINE void store_first(real *to, vec value, int64_t count) {
    INTRINSIC(_mm256_maskstore)(to, first_lanes(count), value);
}

#else

INLINE vec load_first(const real *from, int64_t count) {
    vec value = {0};
    UNROLLED for (int lane = 0; lane < LANES; lane++)
        if (lane < count) value[lane] = from[lane];
    return value;
}

INLINE void store_first(real *to, vec value, int64_t count) {
    UNROLLED for (int lane = 0; lane < LANES; lane++)
        if (lane < count) to[lane] = value[lane];
}

#endif

/* Starts to bring memory into the second-level cache. Any address is safe. */
INLINE void prefetch_line(uintptr_t line) { __builtin_prefetch((const void *)line, 0, 2); }

INLINE void prefetch(const char *start, int64_t bytes) {
    uintptr_t end = (uintptr_t)start + bytes;
    for (uintptr_t line = (uintptr_t)start & -(uintptr_t)CACHE_LINE; line < end; line += CACHE_LINE)
        prefetch_line(line);
}
