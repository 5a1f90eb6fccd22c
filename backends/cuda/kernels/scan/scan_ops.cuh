// What a scan carries along, and how two stretches of it join.
#pragma once

#include <cutlass/numeric_types.h>

#include <cuda/std/limits>

#include "common.cuh"

enum class Op { kSum, kProd, kMax, kMin, kLogsumexp, kLinear };

using T = ELEMENT;
using Value = cutlass::platform::conditional<sizeof(T) == 8, T, float>::type;
using Limits = cuda::std::numeric_limits<Value>;
constexpr Op kOp = Op::OP;
constexpr bool kGated = kOp == Op::kLinear;

INLINE Value identity() {
  if constexpr (kOp == Op::kProd) return 1;
  if constexpr (kOp == Op::kMin) return Limits::has_infinity ? Limits::infinity() : Limits::max();
  if constexpr (kOp == Op::kMax || kOp == Op::kLogsumexp) {
    return Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
  }
  return 0;
}

INLINE bool is_infinite(Value value) { return value > Limits::max() || value < Limits::lowest(); }

// The running value after one more element.
template <class V>
INLINE V advance(V running, V gate, V value) {
  // Unsigned, so that integers wrap.
  using Wrapping = typename cutlass::platform::conditional<Limits::is_integer, u64, V>::type;
  if constexpr (kOp == Op::kSum) {
    return Wrapping(running) + Wrapping(value);
  } else if constexpr (kOp == Op::kProd) {
    return Wrapping(running) * Wrapping(value);
  } else if constexpr (kOp == Op::kMax) {
    return value >= running || value != value ? value : running;
  } else if constexpr (kOp == Op::kMin) {
    return value <= running || value != value ? value : running;
  } else if constexpr (kOp == Op::kLogsumexp) {
    const V larger = running > value ? running : value;
    return larger + log1p(exp(running == value ? V(0) : -fabs(running - value)));
  } else {
    return gate * running + value;
  }
}

// The effect of some consecutive elements on the running value.
struct Stretch {
  Value value = identity();
  Value gate = 1;    // the product of their gates
  int restarts = 0;  // a segment starts among them, so nothing earlier counts

  INLINE Stretch then(const Stretch& later) const {
    if (later.restarts) return later;
    if constexpr (kGated) {
      // A product of gates can overflow where the running value, being zero, does not.
      const bool overflowed = is_infinite(later.gate);
      const bool is_cut = (overflowed && gate == 0) || (later.gate == 0 && is_infinite(gate));
      return {overflowed && value == 0 ? later.value : advance(value, later.gate, later.value),
              is_cut ? 0 : gate * later.gate, restarts};
    }
    return {advance(value, Value(1), later.value), 1, restarts};
  }
};
