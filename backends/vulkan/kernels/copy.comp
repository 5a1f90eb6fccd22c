// A plain copy: the ceiling that the benchmarks hold the other shaders against. Each workgroup
// moves THREADS * IN_FLIGHT vectors, and the size must be a multiple of that.
#version 460
#include "common.glsl"

const uint IN_FLIGHT = 4;

layout(push_constant) uniform Arguments {
  Address target, source;
  uint first_group;
};

void main() {
  const uint first =
      (first_group + gl_WorkGroupID.x) * THREADS * IN_FLIGHT + gl_LocalInvocationIndex;
  uvec4 vectors[IN_FLIGHT];
  [[unroll]] for (uint i = 0; i < IN_FLIGHT; ++i) {
    vectors[i] = Bytes16(source).at[first + i * THREADS];
  }
  [[unroll]] for (uint i = 0; i < IN_FLIGHT; ++i) {
    Bytes16(target).at[first + i * THREADS] = vectors[i];
  }
}
