// The first pass of attention's gradients. It makes d_query, and a summary of each target's head.
//
// With weights p, their gradients dp and delta = sum(p * dp), a score's gradient is
// p * (dp - delta). So with g for the score's derivative by the query,
//   d_query = sum(p * dp * g) - delta * sum(p * g),
// and one pass finds all three sums.
#version 460
#define GOES_BACK true
#include "layer/attention.glsl"

const uint KEY_SLOTS = SCORE == ADDITIVE ? 1 : SLOTS;
const uint STATE = 1 + 2 * KEY_SLOTS;
#include "layer/attention_softmax.glsl"

#define sum_dp state[0].z
#define sum_dp_g(i) state[1 + i]
#define sum_g(i) state[1 + KEY_SLOTS + i]

void add(uint target, uint head, uint position) {
  const Link link = visit(target, head, position);
  const vec2 found = score_and_product(link);
  const float weight = raise_peak(found.x), weighted = weight * (kept_share(link) * found.y);
  total += weight;
  sum_dp += weighted;
  [[unroll]] for (uint i = 0; i < KEY_SLOTS; ++i) {
    sum_dp_g(i) += weighted * by_query(i);
    sum_g(i) += weight * by_query(i);
  }
}

void finish(uint target, uint head) {
  const Link link = link_of(target, head);
  const float inverse = total == 0 ? 0 : 1 / total, delta = sum_dp * inverse;
  const vec4 summary = vec4(peak, inverse, delta, 0);
  if (leads()) store_quad(FLOAT32, term.summaries, by_head(target, link), summary);
  [[unroll]] for (uint i = 0; i < KEY_SLOTS; ++i) {
    // Unfused, the difference is exactly 0 for a target with one position.
    precise vec4 sum = sum_dp_g(i) - delta * sum_g(i);
    sum = total == 0 ? vec4(0) : inverse * score_scale() * sum;
    store_key(term.d_query, query_row(link), i, sum);
  }
}

#include "layer/attention_walk.glsl"
