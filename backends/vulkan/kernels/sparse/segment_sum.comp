// Weighted sums of rows. An invocation adds one quad of columns down one piece, in order, so there
// are no atomics and the bits never vary. A second dispatch, with float32 inputs, adds the partials
// that long segments leave, here or in the outer product.
#version 460
#include "common.glsl"

layout(constant_id = 2) const uint INPUT_TYPE = FLOAT32;
layout(constant_id = 3) const bool INDEXED = false;
layout(constant_id = 4) const bool WEIGHTED = false;
const uint IN_FLIGHT = 8;  // loads, to hide their latency

layout(push_constant) uniform Arguments {
  Address pieces, results, partials;
  Address inputs, index, weights;
  uint piece_count, width, heads;
  uint first_group;
};

vec4 term(uint position, uint quad, uvec4 head) {
  const uint row = INDEXED ? Indices(index).at[position] : position;
  const vec4 values = load_quad(INPUT_TYPE, inputs, row * (padded(width) / 4) + quad);
  if (!WEIGHTED) return values;
  Floats weight = Floats(weights);
  const uvec4 at = position * heads + head;
  return values * vec4(weight.at[at.x], weight.at[at.y], weight.at[at.z], weight.at[at.w]);
}

void main() {
  const uint task = (first_group + gl_WorkGroupID.x) * THREADS + gl_LocalInvocationIndex;
  const uint quads = padded(width) / 4, quad = task % quads;
  if (task / quads >= piece_count) return;
  const Piece piece = piece_at(pieces, task / quads);
  const uvec4 head = min((4 * quad + uvec4(0, 1, 2, 3)) / (width / heads), heads - 1);

  vec4 sum = vec4(0);
  uint done = 0;
  for (; done + IN_FLIGHT <= piece.rows; done += IN_FLIGHT) {
    vec4 batch = vec4(0);
    [[unroll]] for (uint i = 0; i < IN_FLIGHT; ++i) {
      batch += term(piece.begin + done + i, quad, head);
    }
    sum += batch;
  }
  for (; done < piece.rows; ++done) sum += term(piece.begin + done, quad, head);

  if (piece.partial == NONE) {
    store_quad(TYPE, results, piece.segment * quads + quad, sum);
  } else {
    store_quad(FLOAT32, partials, piece.partial * quads + quad, sum);
  }
}
