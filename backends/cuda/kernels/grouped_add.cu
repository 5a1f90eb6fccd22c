// Scaled sums of small tensors, in another precision, all in one launch.
#include <cutlass/numeric_types.h>

#include "common.cuh"

using From = FROM;
using To = TO;
using Wide = cutlass::platform::conditional<sizeof(From) == 8, double, float>::type;
using Rounded = cutlass::platform::conditional<sizeof(To) == 8, double, float>::type;
using Sum = decltype(Wide() + Rounded());

struct Output {
  To* out;
  i64 length;
  double scale;
  unsigned first_block;
  int first_term, end_term;
  bool continues;  // an earlier launch has written the sum of its other terms
};

struct Term {
  const From* values;
};

struct Arguments {
  int output_count;
  Output outputs[TABLE];
  Term terms[TABLE];
};

extern "C" __global__ void add(const __grid_constant__ Arguments a) {
  take_turn();
  const Output& own = owner_of_block(a.outputs, a.output_count);
  const i64 at = i64(blockIdx.x - own.first_block) * blockDim.x + threadIdx.x;
  if (at >= own.length) return;
  Sum sum = -0.0;  // which leaves any first term as it is
#pragma unroll 4
  for (int term = own.first_term; term < own.end_term; ++term) {
    sum += Wide(a.terms[term].values[at]);
  }
  sum *= Sum(own.scale);
  own.out[at] = To(Rounded(own.continues ? sum + Rounded(own.out[at]) : sum));
}
