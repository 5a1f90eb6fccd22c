// h[t] = a[t] * h[t - 1] + b[t]; see scan_passes.glsl.
#version 460
#include "common.glsl"
#include "scan/scan_floats.glsl"

#define GATED
layout(constant_id = 5) const bool SHARES_GATES = false;
layout(constant_id = 6) const bool HAS_INITIAL = false;

Value identity() { return 0; }

// A product of gates can overflow where the running value, being zero, does not.
float advance(float running, float gate, float value) {
  precise float result = fma(is_infinite(gate) && running == 0 ? 0 : gate, running, value);
  return result;
}

// Likewise, a zero gate forgets gates that have overflowed.
float join_gates(float earlier, float later) {
  const bool is_cut = is_infinite(earlier) && later == 0 || is_infinite(later) && earlier == 0;
  return is_cut ? 0 : earlier * later;
}

#include "scan/scan_passes.glsl"
