// Attention's forward pass.
#version 460
#define GOES_BACK false
#include "layer/attention.glsl"

const uint STATE = 1 + SLOTS;
#include "layer/attention_softmax.glsl"

void add(uint target, uint head, uint position) {
  const Link link = visit(target, head, position);
  const float weight = raise_peak(score_and_product(link).x), kept = weight * kept_share(link);
  total += weight;
  EACH_SLOT(i) state[1 + i] += kept * value_of(i);
}

void finish(uint target, uint head) {
  EACH_SLOT(i) {
    const vec4 mean = total == 0 ? vec4(0) : state[1 + i] / total;
    store_slot(TYPE, term.result, result_row(link_of(target, head)), call.value_width, i, mean);
  }
}

#include "layer/attention_walk.glsl"
