// The ragged product on Hopper. The blocks stay resident and take the tiles in turns, so the ring
// fills with the next tile while the last one is written out.
#include "matmul/hopper_sums.cuh"
#include "splits.cuh"

constexpr bool kTransposed = TRANSPOSED;  // the weight is stored as N x K

using InputTile = Tile<kHeight, 1>;
using WeightTile = Tile<kTransposed ? kWidth : kDepth, kTransposed ? 1 : kWidth / kDepth>;
#if TF32 && !TRANSPOSED
using Sums = ColumnSums;
#else
using Sums = RowSums<Major::K, kTransposed ? Major::K : Major::MN>;
#endif

struct Arguments {
  TensorMap input_map, weight_map;
  T* out;
  const T *inputs, *bias;
  const i64 *ptr, *order;
  int rows, segments;
  int k, n;
  unsigned runs, run_length;  // a block takes this many slots at a time, for one set of columns
  float leftover;

  // Calls visit(segment, first position, rows, first column) for each of this block's tiles.
  template <class Visit>
  INLINE void for_each_tile(Visit visit) const {
    constexpr PowerOfTwo kLength = {kHeight == 64 ? 6 : 7};
    const unsigned across = ceil_div(n, kWidth);
    for (u64 turn = blockIdx.x; turn < u64(runs) * across; turn += gridDim.x) {
      const unsigned first = turn / across * run_length;
      const int left = turn % across * kWidth;
      int segment = 0, begin = 0, end = 0;
      for (unsigned slot = first; slot < first + run_length; ++slot, begin += kHeight) {
        if (begin >= end) {  // a search waits for memory, so none is made within a segment
          const Split split = find_split(ptr, segments, rows, kLength, slot);
          segment = split.segment, end = split.segment_end;
          begin = min(split.begin, split.segment_end);
        }
        if (begin < end) visit(segment, begin, min(end - begin, kHeight), left);
      }
    }
  }
};

INLINE void fetch_tiles(const Arguments& a, Ring ring) {
  // If a tile's steps go evenly into the ring, each stage finds its part of the weight still there.
  const bool weight_stays = kStages % ceil_div(a.k, kDepth) == 0;
  int held_segment = -1, held_left = 0, held_stages = 0;
  a.for_each_tile([&](int segment, int first, int rows, int left) {
    if (segment == a.segments) return;
    if (!weight_stays || segment != held_segment || left != held_left) held_stages = 0;
    held_segment = segment, held_left = left;
    const Positions<kHeight> positions(a.order, first, rows, !a.order);
    NO_UNROLL
    for (int term = 0; term < a.k; term += kDepth) {
      ring.fill([&] {
        InputTile::fetch(ring.left(), ring.full(), a.input_map, a.inputs, a.k, positions, term);
        if (held_stages == kStages) return;
        held_stages += weight_stays;
        WeightTile::fetch(ring.right(), ring.full(), a.weight_map, segment,
                          kTransposed ? left : term, kTransposed ? term : left);
      });
    }
  });
  ring.await_own_copies();
}

INLINE void multiply_tiles(const Arguments& a, Ring ring, int warp) {
  a.for_each_tile([&](int segment, int first, int rows, int left) {
    const bool is_leftover = segment == a.segments;
    Sums sums = {warp};
    if (a.bias && !is_leftover) {
      const T* const bias = row_of(a.bias, segment, a.n) + left;
      sums.start([&](int column) { return left + column < a.n ? float(bias[column]) : 0.0f; });
    } else {
      sums.start([&](int) { return is_leftover ? a.leftover : 0.0f; });
    }
    NO_UNROLL
    for (int term = is_leftover ? a.k : 0; term < a.k; term += kDepth) {
      ring.drain([&] {
        if (sums.has_outputs(rows, a.n - left)) sums.add(ring, false);
      });
    }
    sums.store<T>(ring, rows, a.n - left, [&](int r) {
      return row_of(a.out + left, unsigned(a.order ? a.order[first + r] : first + r), a.n);
    });
  });
}

extern "C" __global__ __launch_bounds__((1 + kConsumers) * kGroupSize,
                                        1) void multiply(const __grid_constant__ Arguments a) {
  const Ring ring;
  take_turn();
  if (const int warp = warp_id(); warp < 4) {
    keep_registers<72>();
    fetch_tiles(a, ring);
  } else {
    keep_registers<216>();
    multiply_tiles(a, ring, warp - 4);
  }
}
