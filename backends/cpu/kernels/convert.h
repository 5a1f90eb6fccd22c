/* Moves elements between a tensor's dtype and `real`. Narrowing rounds to nearest, ties to even. */
#pragma once

#include "vector.h"

#if REAL_BYTES == 4

typedef uint16_t halves __attribute__((vector_size(VECTOR_BYTES / 2)));

enum { FLOAT_INFINITY = 0x7f800000, FLOAT_MAGNITUDE = 0x7fffffff, BFLOAT16_NAN = 0x7fc0 };

INLINE words choose(words mask, words yes, words no) { return (mask & yes) | (~mask & no); }

INLINE vec from_bfloat16(halves value) {
    return (vec)(__builtin_convertvector(value, words) << 16);
}

INLINE halves to_bfloat16(vec value) {
    words bits = (words)value;
    words rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    words is_nan = (words)(value != value);
    return __builtin_convertvector(choose(is_nan, (words){0} + BFLOAT16_NAN, rounded), halves);
}

#if defined(TARGET_AVX512)

INLINE vec from_float16(halves value) { return _mm512_cvtph_ps((__m256i)value); }
INLINE halves to_float16(vec value) {
    return (halves)_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
}

#elif defined(TARGET_AVX2)

INLINE vec from_float16(halves value) { return _mm256_cvtph_ps((__m128i)value); }
INLINE halves to_float16(vec value) {
    return (halves)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
}

#else

enum {
    HALF_SIGN = 0x8000,
    HALF_INFINITY = 0x7c00,
    HALF_NAN = 0x7e00,
    HALF_SMALLEST_NORMAL = 0x0400,
    DROPPED_BITS = 13,
    REBIAS = (127 - 15) << 23,
    /* The last place of this float, 0.5, is worth one subnormal step of float16. */
    SUBNORMAL_BASE = 0x3f000000,
};

INLINE vec from_float16(halves value) {
    words bits = __builtin_convertvector(value, words), magnitude = bits & (HALF_SIGN - 1);
    words normal = (magnitude << DROPPED_BITS) + REBIAS;
    words subnormal = (words)((vec)(magnitude | SUBNORMAL_BASE) - 0.5f);
    words result = choose((words)(magnitude < HALF_SMALLEST_NORMAL), subnormal, normal);
    result |= (words)(magnitude >= HALF_INFINITY) & FLOAT_INFINITY;
    return (vec)(result | (bits & HALF_SIGN) << 16);
}

INLINE halves to_float16(vec value) {
    words bits = (words)value, magnitude = bits & FLOAT_MAGNITUDE, zero = {0};
    words half_step = (1 << (DROPPED_BITS - 1)) - 1 + (magnitude >> DROPPED_BITS & 1);
    words normal = (magnitude - REBIAS + half_step) >> DROPPED_BITS;
    words subnormal = (words)((vec)magnitude + 0.5f) - SUBNORMAL_BASE;
    words result = choose((words)((vec)magnitude < 0x1p-14f), subnormal, normal);
    result = choose((words)((vec)magnitude >= 0x1p16f), zero + HALF_INFINITY, result);
    result = choose((words)(value != value), zero + HALF_NAN, result);
    return __builtin_convertvector(result | (bits >> 16 & HALF_SIGN), halves);
}

#endif
#endif

/* Calls an inline function with the dtype first, as a constant, so its loops do not test it. */
#if REAL_BYTES == 8
#define WITH_CONSTANT_DTYPE(dtype, function, ...) function(FLOAT64, __VA_ARGS__)
#else
#define WITH_CONSTANT_DTYPE(dtype, function, ...)           \
    ((dtype) == FLOAT32   ? function(FLOAT32, __VA_ARGS__)  \
     : (dtype) == FLOAT16 ? function(FLOAT16, __VA_ARGS__)  \
                          : function(BFLOAT16, __VA_ARGS__))
#endif

/* Loads `count` elements, from 1 to LANES. The other lanes are 0. */
INLINE vec load_as(enum dtype dtype, const char *from, int64_t index, int64_t count) {
#if REAL_BYTES == 4
    if (dtype != REAL_DTYPE) {
        const uint16_t *source = (const uint16_t *)from + index;
        halves value = {0};
        if (count == LANES)
            memcpy(&value, source, sizeof value);
        else
            UNROLLED for (int lane = 0; lane < LANES; lane++)
                if (lane < count) value[lane] = source[lane];
        return dtype == FLOAT16 ? from_float16(value) : from_bfloat16(value);
    }
#endif
    const real *source = (const real *)from + index;
    return count == LANES ? load(source) : load_first(source, count);
}

/* Stores `count` elements, from 1 to LANES. */
INLINE void store_as(enum dtype dtype, char *to, int64_t index, vec value, int64_t count) {
#if REAL_BYTES == 4
    if (dtype != REAL_DTYPE) {
        uint16_t *target = (uint16_t *)to + index;
        halves rounded = dtype == FLOAT16 ? to_float16(value) : to_bfloat16(value);
        if (count == LANES)
            memcpy(target, &rounded, sizeof rounded);
        else
            UNROLLED for (int lane = 0; lane < LANES; lane++)
                if (lane < count) target[lane] = rounded[lane];
        return;
    }
#endif
    if (count == LANES)
        store((real *)to + index, value);
    else
        store_first((real *)to + index, value, count);
}

INLINE real load_one(enum dtype dtype, const char *from, int64_t index) {
    return dtype == REAL_DTYPE ? ((const real *)from)[index] : load_as(dtype, from, index, 1)[0];
}

INLINE void store_one(enum dtype dtype, char *to, int64_t index, real value) {
    if (dtype == REAL_DTYPE)
        ((real *)to)[index] = value;
    else
        store_as(dtype, to, index, (vec){value}, 1);
}

/* Converts `count` elements. `to` is padded with zeros to a whole number of vectors. */
INLINE void widen(real *to, enum dtype dtype, const char *from, int64_t count) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) store(to + i, load_as(dtype, from, i, LANES));
    if (i < count) store(to + i, load_as(dtype, from, i, count - i));
}

/* Converts `count` elements, and touches no others on either side. */
INLINE void narrow(enum dtype dtype, char *to, const real *from, int64_t count) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) store_as(dtype, to, i, load(from + i), LANES);
    if (i < count) store_as(dtype, to, i, load_first(from + i, count - i), count - i);
}

/* Fills a row that bad input has left without a result. */
INLINE void fill_leftover(enum dtype dtype, char *row, int64_t count, bool with_zeros) {
    for (int64_t i = 0; i < count; i++)
        store_one(dtype, row, i, with_zeros ? 0 : __builtin_nan(""));
}
