// The ragged outer product, all segments in one launch. A block takes one piece of one segment.
#include "block_outer.cuh"
#include "pieces.cuh"

struct Arguments {
  T *out, *sums;
  const T *inputs, *grads;
  const i64 *ptr, *order;
  Sum* partials;
  i64 rows, segments;
  int k, n;
  int shift;

  INLINE T* out_of(i64 segment) const { return out + segment * k * n; }
  INLINE T* sums_of(i64 segment) const { return sums ? sums + segment * n : nullptr; }
  INLINE bool is_long(i64 begin, i64 end) const { return end - begin > 1LL << shift; }

  // A long segment has at most twice as many pieces as the multiples of 2^shift that it crosses.
  INLINE Sum* partial(i64 segment_begin, i64 piece) const {
    return partials + (2 * (segment_begin >> shift) + piece) * partial_size(k, n);
  }
};

extern "C" __global__ __launch_bounds__(kThreads, MIN_BLOCKS) void multiply(const Arguments a) {
  take_turn();
  const unsigned tiles = count_tiles(a.k, a.n);
  const Piece piece = find_piece(a.ptr, a.segments, a.rows, a.shift, blockIdx.x / tiles);
  // An empty segment's first piece still has zeros to write.
  if (piece.segment == a.segments || (piece.rows <= 0 && piece.index > 0)) return;
  const bool is_long = a.is_long(piece.segment_begin, piece.segment_end);
  const BlockOuter block = {
      a.out_of(piece.segment),
      a.sums_of(piece.segment),
      is_long ? a.partial(piece.segment_begin, piece.index) : nullptr,
      a.inputs,
      a.grads,
      a.order,
      piece.begin,
      piece.rows,
      a.k,
      a.n,
      blockIdx.x % tiles,
  };
  block.multiply();
}

// The blocks (x, *) stand on the (x + 1)-th multiple of 2^shift. Those that stand within a long
// segment share out its elements, so a segment with more partials to add has more blocks to add
// them.
extern "C" __global__ __launch_bounds__(kFinishingThreads, 4) void finish(const Arguments a) {
  take_turn();
  const i64 multiple = i64(blockIdx.x + 1) << a.shift;
  const i64 segment = find_last(a.segments, [&](i64 s) { return a.ptr[s] < multiple; });
  const i64 begin = a.ptr[segment], end = a.ptr[segment + 1];
  if (end < multiple || !a.is_long(begin, end)) return;
  add_partials(a.out_of(segment), a.sums_of(segment), a.partial(begin, 0),
               ((end - begin - 1) >> a.shift) + 1, a.k, a.n,
               (blockIdx.x - (begin >> a.shift)) * gridDim.y + blockIdx.y,
               ((end >> a.shift) - (begin >> a.shift)) * gridDim.y);
}
