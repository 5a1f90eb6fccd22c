// out = values + addend, in another precision. A thread takes a few neighbouring elements.
#include <cutlass/array.h>
#include <cutlass/numeric_types.h>

#include "common.cuh"

using From = FROM;
using To = TO;
using Sum = cutlass::platform::conditional<sizeof(From) == 8, double, float>::type;
using Rounded = cutlass::platform::conditional<sizeof(To) == 8, double, float>::type;

constexpr int kLength = LENGTH;

struct Arguments {
  To* out;
  const From *values, *addend;
  i64 length;
};

template <int Length>
INLINE void convert_at(const Arguments& a, i64 at) {
  using Given = cutlass::AlignedArray<From, Length>;
  using Result = cutlass::AlignedArray<To, Length>;
  const Given values = *reinterpret_cast<const Given*>(a.values + at);
  const Given addend = a.addend ? *reinterpret_cast<const Given*>(a.addend + at) : values;
  Result result;
  UNROLL
  for (int i = 0; i < Length; ++i) {
    result[i] = To(Rounded(a.addend ? Sum(values[i]) + Sum(addend[i]) : Sum(values[i])));
  }
  *reinterpret_cast<Result*>(a.out + at) = result;
}

template <class T>
INLINE bool is_aligned(const T* address) {
  return reinterpret_cast<u64>(address) % (kLength * sizeof(T)) == 0;
}

extern "C" __global__ void convert(const Arguments a) {
  take_turn();
  const i64 first = (i64(blockIdx.x) * blockDim.x + threadIdx.x) * kLength;
  if (first + kLength <= a.length && is_aligned(a.out) && is_aligned(a.values) &&
      is_aligned(a.addend)) {
    convert_at<kLength>(a, first);
  } else {
    for (i64 at = first; at < min(first + kLength, a.length); ++at) convert_at<1>(a, at);
  }
}
