// The ragged product, all segments in one launch. A block takes one split of one segment and kWidth
// columns; the blocks of a split are neighbours, so they share its rows through the L2 cache.
#include "matmul/block_product.cuh"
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
};

extern "C" __global__ __launch_bounds__(kThreads, MIN_BLOCKS) void multiply(const Arguments a) {
  take_turn();
  const unsigned across = ceil_div(a.n, kWidth);
  const Split split =
      find_split(a.ptr, a.segments, a.rows, PowerOfTwo{a.shift}, blockIdx.x / across);
  if (split.rows <= 0) return;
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
