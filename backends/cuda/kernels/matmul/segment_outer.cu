// The ragged outer product, all segments in one launch. A block takes one split of one segment.
#include "matmul/block_outer.cuh"
#include "splits.cuh"

struct Arguments {
  T *out, *sums;
  const T *inputs, *grads;
  const i64 *ptr, *order;
  Sum* partials;
  i64 rows, segments;
  AnyLength length;  // of a split
  int k, n;

  INLINE T* out_of(i64 segment) const { return out + segment * k * n; }
  INLINE T* sums_of(i64 segment) const { return sums ? sums + segment * n : nullptr; }
  INLINE bool is_long(i64 begin, i64 end) const { return end - begin > i64(length); }

  // A long segment has at most one more split than the multiples of `length` that it crosses, and
  // there are no more long segments than multiples.
  INLINE Sum* partial(i64 segment, i64 split) const {
    const i64 multiples = ptr[segment] / length;
    return partials + (multiples + min(segment, multiples) + split) * partial_size(k, n);
  }
};

extern "C" __global__ __launch_bounds__(kThreads, MIN_BLOCKS) void multiply(const Arguments a) {
  take_turn();
  const unsigned tiles = count_tiles(a.k, a.n);
  const Split split = find_split(a.ptr, a.segments, a.rows, a.length, blockIdx.x / tiles);
  // An empty segment's first split still has zeros to write.
  if (split.segment == a.segments || (split.rows <= 0 && split.index > 0)) return;
  const bool is_long = a.is_long(split.segment_begin, split.segment_end);
  const BlockOuter block = {
      a.out_of(split.segment),
      a.sums_of(split.segment),
      is_long ? a.partial(split.segment, split.index) : nullptr,
      a.inputs,
      a.grads,
      a.order,
      split.begin,
      split.rows,
      a.k,
      a.n,
      blockIdx.x % tiles,
  };
  block.multiply();
}

// The blocks (x, *) stand on the (x + 1)-th multiple of `length`. Those within a long segment
// share out its elements, so a segment with more partials to add has more blocks to add them.
extern "C" __global__ __launch_bounds__(kFinishingThreads, 4) void finish(const Arguments a) {
  take_turn();
  const i64 multiple = i64(blockIdx.x + 1) * i64(a.length);
  const i64 segment = find_last(a.segments, [&](i64 s) { return a.ptr[s] < multiple; });
  const i64 begin = a.ptr[segment], end = a.ptr[segment + 1];
  if (end < multiple || !a.is_long(begin, end)) return;
  const i64 first = begin / a.length;
  add_partials(a.out_of(segment), a.sums_of(segment), a.partial(segment, 0),
               (end - begin - 1) / a.length + 1, a.k, a.n,
               (blockIdx.x - first) * gridDim.y + blockIdx.y, (end / a.length - first) * gridDim.y);
}
