// A strip of a state in registers, for plain arithmetic. A team of kTeam lanes shares the keys of
// two columns, and the rows that meet the state pass through shared memory, kRows at a time.
#pragma once

#include "delta/matrix_state.cuh"

constexpr int kThreads = 128;
constexpr int kRows = 8;
constexpr int kKeys = KEYS;  // padded with zeros
constexpr int kColumns = 2;  // of each lane
constexpr int kTeam = TEAM;
constexpr int kTeamsPerWarp = kWarpSize / kTeam;
constexpr int kStripWidth = kThreads / kTeam * kColumns;
constexpr int kOwnKeys = kKeys / kTeam;
constexpr int kKeysPerVector = kVectorBytes / sizeof(Sum);
static_assert(kOwnKeys % kKeysPerVector == 0);

template <class Element, int Length = kColumns>
struct alignas(Length * sizeof(Element)) Run {
  Element at[Length];
};

// Neighbouring lanes have neighbouring columns, which suits the states in global memory.
INLINE int place_in_team() { return lane_id() / kTeamsPerWarp; }
INLINE int own_column() {
  return (threadIdx.x / kWarpSize * kTeamsPerWarp + lane_id() % kTeamsPerWarp) * kColumns;
}
INLINE int own_key(int i) {
  return (i / kKeysPerVector * kTeam + place_in_team()) * kKeysPerVector + i % kKeysPerVector;
}

template <class Element>
INLINE bool has_whole_runs(const Element* matrix, int width) {
  return (reinterpret_cast<u64>(matrix) | width * sizeof(Element)) % sizeof(Run<Element>) == 0;
}

// Stores the first `count` values. If `is_whole`, that is all of them or none.
template <class Element>
INLINE void store_run(Element* to, const Run<Sum>& values, int count, bool is_whole) {
  Run<Element> rounded;
  UNROLL
  for (int c = 0; c < kColumns; ++c) rounded.at[c] = Element(values.at[c]);
  if (is_whole) {
    if (count > 0) *reinterpret_cast<Run<Element>*>(to) = rounded;
    return;
  }
  UNROLL
  for (int c = 0; c < kColumns; ++c) {
    if (c < count) to[c] = rounded.at[c];
  }
}

// This lane's part of a row of keys in shared memory.
struct OwnKeys {
  Run<Sum, kKeysPerVector> vectors[kOwnKeys / kKeysPerVector];

  INLINE explicit OwnKeys(const Sum* row) {
    UNROLL
    for (int i = 0; i < kOwnKeys; i += kKeysPerVector) {
      vectors[i / kKeysPerVector] =
          *reinterpret_cast<const Run<Sum, kKeysPerVector>*>(row + own_key(i));
    }
  }

  INLINE Sum operator[](int i) const { return vectors[i / kKeysPerVector].at[i % kKeysPerVector]; }
};

class LaneState {
  Run<Sum> rows[kOwnKeys] = {};

  template <class Visit>
  INLINE void for_each(Visit visit) {
    UNROLL
    for (int i = 0; i < kOwnKeys; ++i) {
      UNROLL
      for (int c = 0; c < kColumns; ++c) visit(rows[i].at[c], i, c);
    }
  }

 public:
  // `from` is the strip's corner in a matrix of the state's size.
  template <class Element>
  INLINE void load(const Element* from, const Sizes& sizes, const Strip& strip) {
    const int count = strip.columns - own_column();
    const auto row = [&](int i) { return row_of(from + own_column(), own_key(i), sizes.width); };
    if (has_whole_runs(from, sizes.width)) {
      Run<Element> runs[kOwnKeys] = {};
      UNROLL
      for (int i = 0; i < kOwnKeys; ++i) {
        if (own_key(i) < sizes.keys && count > 0) {
          runs[i] = *reinterpret_cast<const Run<Element>*>(row(i));
        }
      }
      for_each([&](Sum& value, int i, int c) { value = Sum(runs[i].at[c]); });
    } else {
      for_each([&](Sum& value, int i, int c) {
        value = own_key(i) < sizes.keys && c < count ? Sum(row(i)[c]) : 0;
      });
    }
  }

  template <class Element>
  INLINE void store(Element* to, const Sizes& sizes, const Strip& strip) const {
    const bool is_whole = has_whole_runs(to, sizes.width);
    UNROLL
    for (int i = 0; i < kOwnKeys; ++i) {
      const int count = own_key(i) < sizes.keys ? strip.columns - own_column() : 0;
      store_run(row_of(to + own_column(), own_key(i), sizes.width), rows[i], count, is_whole);
    }
  }

  // keys x state, in every lane of the team.
  INLINE Run<Sum> read(const OwnKeys& keys) {
    Sum halves[2][kColumns] = {};  // two short chains of additions are faster than a long one
    for_each([&](Sum& value, int i, int c) { halves[i % 2][c] += keys[i] * value; });
    Run<Sum> sums;
    UNROLL
    for (int c = 0; c < kColumns; ++c) {
      sums.at[c] = halves[0][c] + halves[1][c];
      UNROLL
      for (int mask = kTeamsPerWarp; mask < kWarpSize; mask *= 2) {
        sums.at[c] += __shfl_xor_sync(kAllLanes, sums.at[c], mask);
      }
    }
    return sums;
  }

  // state = decay * state + outer(keys, values)
  INLINE void write(const OwnKeys& keys, const Run<Sum>& values, Sum decay = 1) {
    for_each([&](Sum& value, int i, int c) { value = fma(keys[i], values.at[c], decay * value); });
  }

  INLINE void decay_and_add(Sum decay, const LaneState& other) {
    for_each([&](Sum& value, int i, int c) { value = decay * value + other.rows[i].at[c]; });
  }
};

// kRows rows on their way to shared memory. They wait in registers while the last ones are used.
template <int Width>
class IncomingRows {
  static constexpr int kCount = kRows * Width;
  T held[ceil_div(kCount, kThreads)];

  template <class Visit>
  INLINE void for_each(Visit visit) {
    UNROLL
    for (int i = 0; i * kThreads < kCount; ++i) {
      const unsigned at = i * kThreads + threadIdx.x % kThreads;
      if (at < kCount) visit(held[i], int(at / Width), int(at % Width));
    }
  }

 public:
  INLINE void fetch(const T* from, i64 pitch, int rows, int columns) {
    for_each([&](T& value, int row, int column) {
      value = row < rows && column < columns ? from[row * pitch + column] : T(0.0f);
    });
  }

  INLINE void publish(Sum (&to)[kRows][Width]) {
    for_each([&](T& value, int row, int column) { to[row][column] = Sum(value); });
  }
};

INLINE Run<Sum> own_values(const Sum* row) {
  return *reinterpret_cast<const Run<Sum>*>(row + own_column());
}
