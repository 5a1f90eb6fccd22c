// What the sums of gathered rows share. A team of neighbouring lanes takes a row, and each lane
// Length neighbouring columns of it.
#pragma once

#include <cutlass/array.h>
#include <cutlass/numeric_types.h>

#include "common.cuh"

using T = ELEMENT;
using Index = INDEX;
using Sum = cutlass::platform::conditional<sizeof(T) == 8, double, float>::type;

constexpr int kThreads = THREADS;
constexpr int kChunk = CHUNK;  // the most entries that one team adds
constexpr int kInFlight = 4;

template <int Length>
struct RowSums {
  using Vector = cutlass::AlignedArray<T, Length>;

  Sum values[Length] = {};

  template <class Values>
  INLINE void add(const Values& terms, Sum weight = 1) {
    UNROLL
    for (int i = 0; i < Length; ++i) values[i] += weight * Sum(terms[i]);
  }

  // Entries begin, begin + step, ... below end, a few at a time to keep their loads in flight.
  template <class RowAt, class WeightAt>
  INLINE void add_entries(const T* columns, int width, i64 begin, i64 end, int step, RowAt row_at,
                          WeightAt weight_at) {
    for (i64 first = begin; first < end; first += kInFlight * step) {
      Index rows[kInFlight];
      Sum weights[kInFlight];
      UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const i64 j = min(first + i * step, end - 1);  // past the end, the last entry is repeated
        rows[i] = row_at(j), weights[i] = weight_at(j);
      }
      Vector terms[kInFlight];
      UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        terms[i] = *reinterpret_cast<const Vector*>(row_of(columns, rows[i], width));
      }
      UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * step < end) add(terms[i], weights[i]);
      }
    }
  }

  INLINE void round_into(T* to) const {
    Vector rounded;
    UNROLL
    for (int i = 0; i < Length; ++i) rounded[i] = T(values[i]);
    *reinterpret_cast<Vector*>(to) = rounded;
  }
};
