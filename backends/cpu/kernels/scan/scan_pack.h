/* What a scan computes in: packs of 64-bit lanes, which hold doubles or the bits of integers.
 *
 * A running float32 sum soon loses its small terms, so every state is a double. AVX-512 keeps to
 * four lanes, since the scans wait for memory and not for arithmetic. */
#pragma once

#include <math.h>

#include "vector.h"

/* ops/scan.py lists these in the same order. Integers are served by the builds for double. */
enum join {
    JOIN_SUM, JOIN_PROD, JOIN_MAX, JOIN_MIN, JOIN_LOGSUMEXP, JOIN_LINEAR,
    JOIN_INTEGER_SUM, JOIN_INTEGER_PROD, JOIN_INTEGER_MAX, JOIN_INTEGER_MIN,
    JOINS,
};

#ifdef TARGET
enum { PACK = 4 };
#else
enum { PACK = 2 };
#endif

typedef double pack __attribute__((vector_size(PACK * 8)));
typedef int64_t signed_pack __attribute__((vector_size(PACK * 8)));
typedef int64_t unaligned_mask __attribute__((vector_size(PACK * 8), aligned(8), may_alias));
typedef uint64_t unsigned_pack __attribute__((vector_size(PACK * 8)));
typedef real stored_pack __attribute__((vector_size(PACK * REAL_BYTES), aligned(1), may_alias));

/* Each lane has all its bits set or none. */
typedef signed_pack pack_mask;

INLINE pack pick(pack_mask mask, pack yes, pack no) {
#ifdef TARGET
    return _mm256_blendv_pd(no, yes, (pack)mask);
#else
    return (pack)((mask & (pack_mask)yes) | (~mask & (pack_mask)no));
#endif
}

/* Loads `count` elements, from 1 to PACK. The other lanes are 0. */
INLINE pack load_pack(const real *from, const int count) {
    stored_pack value = {0};
    if (count == PACK)
        value = *(const stored_pack *)from;
    else
        UNROLLED for (int lane = 0; lane < count; lane++) value[lane] = from[lane];
#if defined(TARGET) && REAL_BYTES == 4
    return _mm256_cvtps_pd(value); /* gcc would convert each half apart */
#else
    return __builtin_convertvector(value, pack);
#endif
}

INLINE void store_pack(real *to, pack value, const int count) {
    stored_pack rounded = __builtin_convertvector(value, stored_pack);
    if (count == PACK)
        *(stored_pack *)to = rounded;
    else
        UNROLLED for (int lane = 0; lane < count; lane++) to[lane] = rounded[lane];
}

/* A pack of the named lanes, and a `pick` by a constant mask. A pack of two lanes reads the first
 * two numbers, modulo its size. */
#ifdef TARGET
#define LANES_OF(value, a, b, c, d) \
    ((pack)_mm256_permute4x64_pd((__m256d)(value), a | b << 2 | c << 4 | d << 6))
#define PICK_LANES(yes, no, a, b, c, d) \
    ((pack)_mm256_blend_pd(no, yes, a | b << 1 | c << 2 | d << 3))
#else
#define LANES_OF(value, a, b, c, d) ((pack){((pack)(value))[a % 2], ((pack)(value))[b % 2]})
#define PICK_LANES(yes, no, a, b, c, d) pick((pack_mask){-a, -b}, yes, no)
#endif

INLINE pack identity_of(enum join join) {
    const signed_pack zero = {0};
    switch (join) {
    case JOIN_PROD: return (pack)zero + 1;
    case JOIN_MAX:
    case JOIN_LOGSUMEXP: return (pack)zero - INFINITY;
    case JOIN_MIN: return (pack)zero + INFINITY;
    case JOIN_INTEGER_PROD: return (pack)(zero + 1);
    case JOIN_INTEGER_MAX: return (pack)(zero + INT64_MIN);
    case JOIN_INTEGER_MIN: return (pack)(zero + INT64_MAX);
    default: return (pack)zero;
    }
}

static double log_add_exp(double a, double b) {
    if (a == b) return a + 0.6931471805599453; /* equal infinities have no difference */
    /* Only the increment is rounded to `real`, so the error does not grow with the length. */
    real gap = -fabs(a - b);
    return (a > b ? a : b) + (REAL_BYTES == 4 ? log1pf(expf(gap)) : log1p(exp(gap)));
}

/* The state after `value`, in the first `count` lanes. Only a recurrence reads `gate`. */
INLINE pack joined(enum join join, pack state, pack gate, pack value, const int count) {
    switch (join) {
    case JOIN_SUM: return state + value;
    case JOIN_PROD: return state * value;
    case JOIN_MAX: return pick((pack_mask)((value >= state) | (value != value)), value, state);
    case JOIN_MIN: return pick((pack_mask)((value <= state) | (value != value)), value, state);
    case JOIN_LINEAR: return gate * state + value;
    case JOIN_INTEGER_SUM: return (pack)((unsigned_pack)state + (unsigned_pack)value);
    case JOIN_INTEGER_PROD: return (pack)((unsigned_pack)state * (unsigned_pack)value);
    case JOIN_INTEGER_MAX:
        return pick((pack_mask)((signed_pack)value > (signed_pack)state), value, state);
    case JOIN_INTEGER_MIN:
        return pick((pack_mask)((signed_pack)value < (signed_pack)state), value, state);
    default:
        UNROLLED for (int lane = 0; lane < count; lane++)
            state[lane] = log_add_exp(state[lane], value[lane]);
        return state;
    }
}
