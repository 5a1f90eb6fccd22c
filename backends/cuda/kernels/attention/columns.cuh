// How the columns of one head are spread over a team of kLanes neighbouring lanes.
//
// A lane holds kSlots vectors of kLength columns in registers, and the team's vectors make a tile.
// A head that is wider has a team for each tile, and each of those reads whole rows for its dot
// products.
#pragma once

#include <cutlass/array.h>
#include <cutlass/numeric_types.h>

#include "common.cuh"

using T = ELEMENT;
using Sum = cutlass::platform::conditional<sizeof(T) == 8, double, float>::type;

constexpr int kLanes = LANES, kSlots = SLOTS, kLength = LENGTH;
constexpr bool kTiled = TILED;
constexpr int kSlotColumns = kLanes * kLength;

using Vector = cutlass::AlignedArray<T, kLength>;

// A lane's first column within a head.
INLINE int first_column(int tile) {
  return tile * kSlots * kSlotColumns + threadIdx.x % kLanes * kLength;
}

// A load that is not wanted reads these. Were it under a condition, the compiler would work out its
// whole address anew for each position.
alignas(kVectorBytes) __device__ const char kZeros[32] = {};

template <class Value>
INLINE Value load_or_zero(const Value* address, bool is_wanted) {
  static_assert(sizeof(Value) <= sizeof(kZeros));
  return *(is_wanted ? address : reinterpret_cast<const Value*>(kZeros));
}

// A lane's part of one head of one row. It has zeros past the width, and if it does not exist.
// `own` is the address of the lane's first column, which is number `column` of the head.
struct Row {
  static constexpr int kCount = kSlots * kLength;

  const T* own;
  int width, column;
  bool exists;
  Vector held[kSlots];

  static INLINE int offset(int column) { return column; }

  Row() = default;
  INLINE Row(const T* own, int width, int column, bool exists)
      : own(own), width(width), column(column), exists(exists) {
    UNROLL
    for (int slot = 0; slot < kSlots; ++slot) held[slot] = load(slot * kSlotColumns);
  }

  INLINE Sum operator[](int i) const { return Sum(held[i / kLength][i % kLength]); }

  // The lane's vectors are numbered through all tiles.
  INLINE Vector vector(int number) const {
    return kTiled ? load(first_column(0) - column + number * kSlotColumns) : held[number];
  }

  INLINE Vector load(int step) const {
    const bool is_wanted = exists && column + step < width;
    return load_or_zero(reinterpret_cast<const Vector*>(own + step), is_wanted);
  }

  // Each lane asks for one cache line.
  static INLINE void prefetch(const T* own, int width, int column) {
    const int wanted = threadIdx.x % kLanes * (kLineBytes / sizeof(T));
    if (wanted < width) prefetch_to_l2(own - column + wanted);
  }

  template <class ValueAt>
  static INLINE void store(T* own, int width, int column, ValueAt value_at) {
    UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      Vector rounded;
      UNROLL
      for (int i = 0; i < kLength; ++i) rounded[i] = T(value_at(slot * kLength + i));
      const int step = slot * kSlotColumns;
      if (column + step < width) *reinterpret_cast<Vector*>(own + step) = rounded;
    }
  }
};

// In place of a Row, for a head of one column. Every lane of the team has it.
struct Scalar {
  static constexpr int kCount = 1;

  T held;

  static INLINE int offset(int) { return 0; }

  Scalar() = default;
  INLINE Scalar(const T* own, int, int, bool exists) : held(load_or_zero(own, exists)) {}

  INLINE Sum operator[](int) const { return Sum(held); }

  static INLINE void prefetch(const T*, int, int) {}

  template <class ValueAt>
  static INLINE void store(T* own, int, int column, ValueAt value_at) {
    if (column == 0) *own = T(value_at(0));
  }
};

// A running sum for each column of a Row or a Scalar.
template <class Columns>
struct Sums {
  Sum values[Columns::kCount] = {};

  INLINE Sum operator[](int i) const { return values[i]; }

  template <class ValueAt>
  INLINE void add(Sum weight, ValueAt value_at) {
    UNROLL
    for (int i = 0; i < Columns::kCount; ++i) values[i] += weight * value_at(i);
  }

  INLINE void add(Sum weight, const Sums& other) {
    add(weight, [&](int i) { return other[i]; });
  }

  INLINE void scale(Sum factor) {
    UNROLL
    for (Sum& value : values) value *= factor;
  }
};

// The dot product over a head, with the same bits in each lane. `add_vector(number, sum)` adds the
// products of one of the lane's vectors. The whole warp must call this.
template <class AddVector>
INLINE Sum dot_product(int width, AddVector add_vector) {
  Sum sum = 0;
  if constexpr (kTiled) {
#pragma unroll 4
    for (int number = 0; number * kSlotColumns < width; ++number) add_vector(number, sum);
  } else {
    UNROLL
    for (int number = 0; number < kSlots; ++number) add_vector(number, sum);
  }
  UNROLL
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    sum += __shfl_xor_sync(kAllLanes, sum, distance);
  }
  return sum;
}
