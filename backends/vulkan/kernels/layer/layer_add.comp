// Adds up, scales and casts tensors. An invocation takes one vector of one result.
#version 460
#define DENSE
#include "common.glsl"

layout(constant_id = 2) const bool QUADS = false;
layout(constant_id = 3) const uint INPUT_TYPE = FLOAT32;
#include "layer/tables.glsl"

struct Total {
  Address result;
  uint size, first_term, end_term;
  float scale;
};
TABLE(Totals, Total);

struct Addend {
  Address inputs;
};
TABLE(Addends, Addend);

// Below float16's normal numbers its steps are even, which `narrow` does not know.
vec4 rounded_if_tiny(vec4 values) {
  const float steps = 1 << 24;
  const bvec4 is_tiny = lessThan(abs(values), vec4(1024 / steps));
  return TYPE == FLOAT16 ? mix(values, roundEven(values * steps) / steps, is_tiny) : values;
}

void main() {
  const Place place = find_place();
  const Total total = Totals(entries_at).at[place.entry];
  const uint element = task_at(place) * LENGTH;
  if (element >= total.size) return;
  Addends terms = Addends(terms_at);
  vec4 sum = load_at(INPUT_TYPE, terms.at[total.first_term].inputs, element);
  for (uint term = total.first_term + 1; term < total.end_term; ++term) {
    sum += load_at(INPUT_TYPE, terms.at[term].inputs, element);
  }
  store_at(TYPE, total.result, element, rounded_if_tiny(sum * total.scale));
}
