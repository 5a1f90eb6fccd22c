// Cuts the segments into pieces of at most 2^shift rows, and finds a block's piece from `ptr`
// alone.
//
// Segment s owns the slots from (ptr[s] >> shift) + s up to the next segment's. That is always
// enough for its pieces, wastes at most one slot, and needs no prefix sum and no word from the
// host.
#pragma once

#include "common.cuh"

struct Piece {
  i64 segment;
  i64 segment_begin, segment_end;
  i64 index;  // within the segment
  i64 begin;
  int rows;  // 0 or less for a spare slot
};

// The leftover positions, from ptr[segments] up to `rows`, count as one more segment.
INLINE Piece find_piece(const i64* ptr, i64 segments, i64 rows, int shift, i64 slot) {
  Piece piece;
  piece.segment = find_last(segments + 1, [&](i64 s) { return (ptr[s] >> shift) + s <= slot; });
  piece.segment_begin = ptr[piece.segment];
  piece.segment_end = piece.segment < segments ? ptr[piece.segment + 1] : rows;
  piece.index = slot - piece.segment - (piece.segment_begin >> shift);
  piece.begin = piece.segment_begin + (piece.index << shift);
  piece.rows = min(piece.segment_end - piece.begin, 1LL << shift);
  return piece;
}
