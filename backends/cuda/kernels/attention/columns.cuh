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

// A lane's part of one head of one row. It has zeros past the width, and if it does not exist.
struct Row {
  static constexpr int kCount = kSlots * kLength;

  const T* start;
  int width;
  bool exists;
  Vector held[kSlots];

  Row() = default;
  INLINE Row(const T* start, int width, int column, bool exists)
      : start(start), width(width), exists(exists) {
    UNROLL
    for (int slot = 0; slot < kSlots; ++slot) held[slot] = load(column + slot * kSlotColumns);
  }

  INLINE Sum operator[](int i) const { return Sum(held[i / kLength][i % kLength]); }

  // The lane's vectors are numbered through all tiles.
  INLINE Vector vector(int number) const {
    return kTiled ? load(first_column(0) + number * kSlotColumns) : held[number];
  }

  INLINE Vector load(int column) const {
    Vector found = {};
    if (exists && column < width) found = *reinterpret_cast<const Vector*>(start + column);
    return found;
  }

  // Each lane asks for one cache line.
  static INLINE void prefetch(const T* start, int width) {
    const int column = threadIdx.x % kLanes * (kLineBytes / sizeof(T));
    if (column < width) prefetch_to_l2(start + column);
  }

  template <class ValueAt>
  static INLINE void store(T* start, int width, int column, ValueAt value_at) {
    UNROLL
    for (int slot = 0; slot < kSlots; ++slot, column += kSlotColumns) {
      Vector rounded;
      UNROLL
      for (int i = 0; i < kLength; ++i) rounded[i] = T(value_at(slot * kLength + i));
      if (column < width) *reinterpret_cast<Vector*>(start + column) = rounded;
    }
  }
};

// In place of a Row, for a head of one column. Every lane of the team has it.
struct Scalar {
  static constexpr int kCount = 1;

  T held;

  Scalar() = default;
  INLINE Scalar(const T* start, int, int, bool exists) : held(exists ? *start : T()) {}

  INLINE Sum operator[](int) const { return Sum(held); }

  static INLINE void prefetch(const T*, int) {}

  template <class ValueAt>
  static INLINE void store(T* start, int, int column, ValueAt value_at) {
    if (column == 0) *start = T(value_at(0));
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
