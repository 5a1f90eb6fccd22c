// One tile of an outer product in full float32 on Hopper, summed over a run of rows.
#pragma once

#include "matmul/hopper_split.cuh"

static_assert(kHeight == 4 * kDepth);  // a box for each warp that splits

struct SplitOuter {
  float *out, *column_sums;
  const float *inputs, *grads;
  const i64* order;
  int begin, end;  // the positions
  int k, n;
  int top, left;  // of the tile

  INLINE int steps() const { return ceil_div(end - begin, kDepth); }

  INLINE void fetch(Ring& ring) const {
    constexpr int kOrderAhead = 512;
    NO_UNROLL
    for (int first = begin; first < end; first += kDepth) {
      if (order && threadIdx.x < kDepth && kOrderAhead + int(threadIdx.x) < end - first)
        prefetch_to_l2(order + first + kOrderAhead + threadIdx.x);
      const Positions<kDepth> positions(order, first, end - first, false);
      ring.fill([&] {
        Tile<kDepth, kHeight / kDepth>::copy(ring.left(), positions.line(0), inputs, k, positions,
                                             top);
        RightTile<Major::MN>::fetch(ring.right(), grads, n, positions, left);
      });
    }
  }

  // The tensor cores read TF32 from shared memory only along the sum, so this transposes too.
  static INLINE void split_quarter(Shared box) {
    turn_box(box, [](Shared to, float4 terms) {
      at<uint4>(to) = for_all_four(terms, round_to_tf32);
      at<uint4>(to + kSmallOffset) =
          for_all_four(terms, [](float x) { return small_part(x, round_to_tf32(x)); });
    });
  }

  INLINE void multiply(Ring& ring, int warp) const {
    const int rows = k - top, columns = n - left;
    const bool sums_columns = column_sums && top == 0;
    SplitSums<Major::MN> sums = {warp};
    sums.add_up(ring, steps(), columns, sums_columns, [](int) { return 0.0f; });
    if (sums_columns) sums.store_column_sums(column_sums + left, columns);
    sums.store(out + left, n, rows, columns, [&](int, int r) { return unsigned(top + r); });
    sums.repair(
        rows, columns, [&](int r, int c) { return row_of(out + left + c, top + r, n); },
        [&](int r, int c) { return plain_sum(top + r, left + c); });
  }

  INLINE float plain_sum(int row, int column) const {
    float sum = 0;
    NO_UNROLL
    for (int position = begin; position < end && !isnan(sum); ++position) {
      const i64 own = order ? order[position] : position;
      sum += inputs[own * k + row] * grads[own * n + column];
    }
    return sum;
  }
};
