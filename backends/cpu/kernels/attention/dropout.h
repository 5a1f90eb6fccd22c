/* Dropout's random numbers. They are SplitMix64's, as the contract has it: each follows from its
 * position alone, so any task can draw its own, and the gradients draw the same again. */
#pragma once

#include "attention/entries.h"

static const uint64_t SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15;
static const uint64_t SPLITMIX_FACTORS[] = {0xBF58476D1CE4E5B9, 0x94D049BB133111EB};

#if defined(TARGET) && REAL_BYTES == 4

typedef uint64_t wide_words __attribute__((vector_size(VECTOR_BYTES)));

/* The whole products of the lower halves. */
INLINE wide_words multiply_halves(wide_words a, uint64_t b) {
#ifdef TARGET_AVX512
    return (wide_words)_mm512_mul_epu32((__m512i)a, _mm512_set1_epi64(b));
#else
    return (wide_words)_mm256_mul_epu32((__m256i)a, _mm256_set1_epi64x(b));
#endif
}

INLINE wide_words multiply_wide(wide_words a, uint64_t b) {
    wide_words crossed = multiply_halves(a >> 32, b) + multiply_halves(a, b >> 32);
    return multiply_halves(a, b) + (crossed << 32);
}

/* All but the last step, which is cheaper on the top halves alone. */
INLINE wide_words mix_states(wide_words z) {
    z = multiply_wide(z ^ z >> 30, SPLITMIX_FACTORS[0]);
    return multiply_wide(z ^ z >> 27, SPLITMIX_FACTORS[1]);
}

/* Draws `count` factors after `state`, and may write up to a vector more. */
static void draw_factors(real *factors, int64_t count, uint64_t state, uint32_t kept_from,
                         real kept_factor) {
    wide_words even;
    UNROLLED for (int i = 0; i < LANES / 2; i++) even[i] = state + (2 * i + 1) * SPLITMIX_INCREMENT;
    for (int64_t at = 0; at < count; at += LANES, even += LANES * SPLITMIX_INCREMENT) {
        wide_words odd = even + SPLITMIX_INCREMENT;
        words top = (words)(mix_states(even) >> 32 | (mix_states(odd) & 0xFFFFFFFF00000000));
        vec_mask is_kept = (top ^ top >> 31) >= kept_from;
        store(factors + at, (vec)(is_kept & (vec_mask)repeated(kept_factor)));
    }
}

#else

static void draw_factors(real *factors, int64_t count, uint64_t state, uint32_t kept_from,
                         real kept_factor) {
    const real choices[] = {0, kept_factor}; /* a branch would often be mispredicted */
    for (int64_t at = 0; at < count; at++) {
        uint64_t z = state += SPLITMIX_INCREMENT;
        z = (z ^ z >> 30) * SPLITMIX_FACTORS[0];
        z = (z ^ z >> 27) * SPLITMIX_FACTORS[1];
        factors[at] = choices[(z ^ z >> 31) >> 32 >= kept_from];
    }
}

#endif

/* What dropout multiplies each weight by, for the entries from `position` on. */
static real *draw_dropout(struct entries *entries, const struct attention *job, int64_t position) {
    const int64_t heads = entries->heads, count = entries->count;
    real *drawn = take_by_head(entries, count);
    draw_factors(drawn, count * heads, job->seed + position * heads * SPLITMIX_INCREMENT,
                 job->kept_from, job->kept_factor);
    if (heads == entries->padded_heads) return drawn;
    /* The spare heads get the next entry's factors, or these zeros. */
    store_heads(drawn + count * heads, (head_vec){0});
    real *padded = take_by_head(entries, count);
    FOR_ENTRY_HEADS(*entries) store_heads(padded + at, load_heads(drawn + entry * heads + head));
    return padded;
}
