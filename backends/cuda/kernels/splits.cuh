// Cuts the segments into splits of at most `length` rows, and finds a block's split from `ptr`
// alone.
//
// Segment s owns the slots from ptr[s] / length + s up to the next segment's. That is always enough
// for its splits, wastes at most one slot, and needs no prefix sum and no word from the host.
#pragma once

#include "common.cuh"

struct Split {
  i64 segment;
  i64 segment_begin, segment_end;
  i64 index;  // within the segment
  i64 begin;
  int rows;  // 0 or less for a spare slot
};

// A length that is cheap to divide by.
struct PowerOfTwo {
  int shift;
  INLINE explicit operator i64() const { return 1LL << shift; }
  friend INLINE i64 operator/(i64 count, PowerOfTwo length) { return count >> length.shift; }
};

// Any other length. A 64-bit division is a call, after which the compiler no longer knows that the
// warp is converged, and guards every shuffle.
struct AnyLength {
  i64 length;
  u64 reciprocal;  // 2^64 / length, rounded up: exact while count * length is below 2^64
  INLINE explicit operator i64() const { return length; }
  friend INLINE i64 operator/(i64 count, AnyLength by) { return __umul64hi(count, by.reciprocal); }
};

// The leftover positions, from ptr[segments] up to `rows`, count as one more segment.
template <class Length>
INLINE Split find_split(const i64* ptr, i64 segments, i64 rows, Length length, i64 slot) {
  Split split;
  split.segment = find_last(segments + 1, [&](i64 s) { return ptr[s] / length + s <= slot; });
  split.segment_begin = ptr[split.segment];
  split.segment_end = split.segment < segments ? ptr[split.segment + 1] : rows;
  split.index = slot - split.segment - split.segment_begin / length;
  split.begin = split.segment_begin + split.index * i64(length);
  split.rows = min(split.segment_end - split.begin, i64(length));
  return split;
}
