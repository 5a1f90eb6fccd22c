// The ragged product, all segments in one launch. A block takes one split of one segment and kWidth
// columns; the blocks of a split are neighbours, so they share its rows through the L2 cache.
#include "matmul/block_product.cuh"
#include "plans/faults.cuh"
#include "splits.cuh"

struct Arguments {
  T* out;
  const T* inputs;
  const i64 *ptr, *order;
  const T *other, *bias;
  i64 rows, segments;
  int k, n;
  int shift, weight_tiles;
  float leftover;
  bool fills_leftover;
  PtrCheck check;  // of `ptr`, unless its own is null

  INLINE Split split_at(i64 slot) const {
    const PowerOfTwo length = {shift};
    if (!check.ptr || check.passes()) return find_split(ptr, segments, rows, length, slot);
    // All the rows are leftover.
    const i64 begin = slot << shift;
    return {segments, 0, rows, slot, begin, int(max(min(rows - begin, i64(length)), 0LL))};
  }
};

extern "C" __global__ __launch_bounds__(kThreads, MIN_BLOCKS) void multiply(const Arguments a) {
  take_turn();
  const unsigned across = ceil_div(a.n, kWidth);
  const Split split = a.split_at(blockIdx.x / across);
  if (split.rows <= 0 || (split.segment == a.segments && !a.fills_leftover)) return;
  const BlockProduct block = {
      a.out,
      a.inputs,
      a.other + split.segment * a.k * a.n,
      a.bias ? a.bias + split.segment * a.n : nullptr,
      a.order,
      split.begin,
      split.rows,
      a.k,
      a.n,
      int(blockIdx.x % across) * kWidth,
      a.weight_tiles,
  };
  if (split.segment == a.segments) {
    block.fill(T(a.leftover));
  } else {
    block.multiply();
  }
}
