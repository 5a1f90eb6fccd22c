// Dot products of gathered rows. An invocation takes one head of one pair of rows.
#version 460
#include "common.glsl"

layout(push_constant) uniform Arguments {
  Address results;
  Address left, left_index;
  Address right, right_index;
  uint positions, width, heads;
  uint first_group;
};

void main() {
  const uint task = (first_group + gl_WorkGroupID.x) * THREADS + gl_LocalInvocationIndex;
  const uint position = task / heads, quads = padded(width) / 4;
  if (position >= positions) return;
  const uint begin = task % heads * (width / heads), end = begin + width / heads;
  const uint left_start = row_at(left_index, position) * quads;
  const uint right_start = row_at(right_index, position) * quads;

  vec4 sum = vec4(0);
  for (uint quad = begin / 4; 4 * quad < end; ++quad) {
    const vec4 products =
        load_quad(TYPE, left, left_start + quad) * load_quad(TYPE, right, right_start + quad);
    // A quad may reach into another head. Selecting, unlike multiplying by 0, keeps its NaN out.
    const uvec4 past_begin = 4 * quad + uvec4(0, 1, 2, 3) - begin;
    sum += mix(vec4(0), products, lessThan(past_begin, uvec4(end - begin)));
  }
  Floats(results).at[task] = (sum.x + sum.y) + (sum.z + sum.w);
}
