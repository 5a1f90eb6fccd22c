// One block's share of an outer product: a kHeight x kWidth tile of inputs^T x grads over a run of
// rows, and the column sums of grads.
//
// A matrix of one split is written straight to the output. The splits of a longer one spread over
// the chip and go to partial sums, which a second kernel adds in a fixed order.
#pragma once

#include "matmul/partial_sums.cuh"
#include "matmul/warp_gemm.cuh"

using InputTile = SharedTile<kDepth, kHeight, false>;
using GradTile = SharedTile<kDepth, kWidth, false>;
static_assert(kDepth <= kWarpSize, "a lane looks up each row of a step");

union OuterStorage {
  struct {
    T inputs[kStages * InputTile::kSize];
    T grads[kStages * GradTile::kSize];
  } tiles;
  struct {
    Sum scratch[kWarps][WarpSums::kScratchSize];
    Sum column_sums[GradTile::kRowsPerPass][kWidth];
  } results;
};
static_assert(sizeof(OuterStorage) == SHARED_BYTES);

// With K = 0 there are still the column sums to make.
INLINE unsigned count_tiles(int k, int n) {
  return max(ceil_div(k, kHeight), 1) * ceil_div(n, kWidth);
}

struct BlockOuter {
  T *out, *sums;
  Sum* partial;  // written in their place, unless null
  const T *inputs, *grads;
  const i64* order;
  i64 begin;  // the first position
  int rows;
  int k, n;
  unsigned tile;

  INLINE i64 row_at(int i) const { return order ? order[begin + i] : begin + i; }

  INLINE Sum plain_sum(int input_column, int grad_column) const {
    Sum sum = 0;
    NO_UNROLL
    for (int i = 0; i < rows; ++i) {
      const i64 row = row_at(i);
      sum += Sum(row_of(inputs, row, k)[input_column]) * Sum(row_of(grads, row, n)[grad_column]);
    }
    return sum;
  }

  INLINE void multiply() const {
    extern __shared__ __align__(128) char shared_bytes[];
    auto& shared = *reinterpret_cast<OuterStorage*>(shared_bytes);
    const unsigned across = ceil_div(n, kWidth);
    const int top = tile / across * kHeight, left = tile % across * kWidth;

    int fetched = 0;
    auto look_up = [&]() { return fetched + lane_id() < rows ? row_at(fetched + lane_id()) : 0; };
    i64 next_row = look_up();  // a step early, to hide its latency
    const InputTile input_tile;
    const GradTile grad_tile;
    auto fetch = [&](int stage) {
      auto source_row = [&](int r) { return __shfl_sync(kAllLanes, next_row, r); };
      input_tile.fetch(shared.tiles.inputs + stage * InputTile::kSize, inputs, k, top,
                       rows - fetched, source_row);
      grad_tile.fetch(shared.tiles.grads + stage * GradTile::kSize, grads, n, left, rows - fetched,
                      source_row);
      fetched += kDepth;
      next_row = look_up();
    };

    const WarpPlace place;
    const WarpGemm<InputTile, GradTile> gemm(shared.tiles.inputs, shared.tiles.grads, place);
    const int warp_top = top + place.row, warp_left = left + place.column;
    const bool has_outputs = warp_top < k && warp_left < n, sums_columns = sums && top == 0;
    WarpSums products;
    products.values.clear();
    Sum column_sums[kVector] = {};
    auto consume = [&](int stage) {
      if (has_outputs) gemm.add(products, stage, stage);
      if (!sums_columns) return;
      UNROLL
      for (int pass = 0; pass < GradTile::kPasses; ++pass) {
        const T* from = grad_tile.own_vector(shared.tiles.grads + stage * GradTile::kSize, pass);
        const Vector values = *reinterpret_cast<const Vector*>(from);
        UNROLL
        for (int i = 0; i < kVector; ++i) column_sums[i] += Sum(values[i]);
      }
    };
    run_pipeline(ceil_div(rows, kDepth), fetch, consume);
    __syncthreads();  // the results take the place of the tiles

    auto write = [&](auto* matrix, auto* vector) {
      using Out = cuda::std::remove_pointer_t<decltype(matrix)>;
      if (has_outputs) {
        products.store(
            reinterpret_cast<Out*>(shared.results.scratch[place.warp]), k - warp_top, n - warp_left,
            has_aligned_rows(matrix, n),
            [&](int r) { return row_of(matrix + warp_left, unsigned(warp_top + r), n); },
            [&](int r, int c) { return plain_sum(warp_top + r, warp_left + c); });
      }
      if (!sums_columns) return;
      UNROLL
      for (int i = 0; i < kVector; ++i) {
        shared.results.column_sums[grad_tile.first_row][grad_tile.column + i] = column_sums[i];
      }
      __syncthreads();
      for (int c = threadIdx.x; c < kWidth && left + c < n; c += kThreads) {
        Sum total = 0;
        for (int r = 0; r < GradTile::kRowsPerPass; ++r) total += shared.results.column_sums[r][c];
        vector[left + c] = Out(total);
      }
    };
    if (partial) {
      write(partial, partial + i64(k) * n);
    } else {
      write(out, sums);
    }
  }
};
