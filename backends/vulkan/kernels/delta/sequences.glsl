// What the matrix-state scans share. The columns of a state never meet, so a workgroup takes a
// block of them, in one head of one sequence, and waits for no other workgroup.

// Loops are unrolled to keep arrays in registers. A software device would take minutes to compile
// that, so there the step is a 1 that its compiler cannot see.
layout(constant_id = 2) const bool UNROLLS = true;
#define EACH(i, count) \
  [[unroll]] for (uint i = 0; i < (count); i += UNROLLS ? 1 : gl_NumWorkGroups.y)

struct Task {
  uint begin, count;  // the sequence's positions
  uint first_chunk;
  Address before, after;  // its float32 states; zeros if `before` is not given
  uint head, left;
};

// The workgroups of one head are neighbours, so its keys stay in cache.
Task task_at(Address sequences, uint group, uint heads, uint n, uint block_width) {
  const uint across = ceil_div(n, block_width), sequence = group / across / heads;
  const uvec4 place = Bytes16(sequences).at[2 * sequence];
  const uvec4 states = Bytes16(sequences).at[2 * sequence + 1];
  const uint head = group / across % heads, left = group % across * block_width;
  return Task(place.x, place.y, place.z, states.xy, states.zw, head, left);
}

// Vulkan's exp may be three units off, which would add up over a long run of weak decays.
float decay_of(float g) {
  float series = 1;
  [[unroll]] for (uint term = 7; term > 0; --term) series = fma(series, g * (1.0 / term), 1);
  return abs(g) < 0.25 ? series : g < -100 ? 0 : exp(g);
}
