// The running sum, product, maximum, minimum or log-sum-exp of floats; see scan_passes.glsl.
#version 460
#include "common.glsl"
#include "scan/scan_floats.glsl"

const uint SUM = 0, PROD = 1, MAX = 2, MIN = 3, LOGSUMEXP = 4;
layout(constant_id = 5) const uint OP = SUM;

Value identity() {
  if (OP == SUM) return 0;
  if (OP == PROD) return 1;
  return OP == MIN ? INFINITY : -INFINITY;
}

// log(1 + x) from 0 to 1, by the series of 2 atanh(s). The built-in log is coarse near 1.
float log_one_plus(float x) {
  const float s = x / (2 + x);
  float series = 0;
  [[unroll]] for (int power = 13; power > 0; power -= 2) series = series * (s * s) + 2.0 / power;
  return s * series;
}

Value join(Value earlier, Value later) {
  if (OP == SUM || OP == PROD) {
    precise float result = OP == SUM ? earlier + later : earlier * later;
    return result;
  }
  if (is_nan(later)) return later;
  if (is_nan(earlier)) return earlier;
  if (OP == MIN) return later <= earlier ? later : earlier;
  const float larger = later >= earlier ? later : earlier;
  if (OP == MAX || is_infinite(earlier) || is_infinite(later)) return larger;
  return larger + log_one_plus(exp(-abs(earlier - later)));
}

#include "scan/scan_passes.glsl"
