// One block's share of a product: a run of rows, times kWidth columns of one weight.
//
// The rows pass through the pipeline kHeight at a time, with no pause between tiles. Where all K
// rows of the weight's columns fit in shared memory they are fetched once and stay there.
#pragma once

#include "matmul/warp_gemm.cuh"

constexpr int kMaxBlockRows = MAX_BLOCK_ROWS;
constexpr bool kTransposed = TRANSPOSED;  // the weight is stored as N x K

using InputTile = SharedTile<kHeight, kDepth, true>;
using WeightTile = cutlass::platform::conditional<kTransposed, SharedTile<kWidth, kDepth, true>,
                                                  SharedTile<kDepth, kWidth, false>>::type;

struct ProductStorage {
  T inputs[kStages * InputTile::kSize];
  T scratch[kWarps][WarpSums::kScratchSize];
  Sum bias[kWidth];
  i64 rows[kMaxBlockRows];
  // The weight tiles follow, as many as the launch has room for.
};
static_assert(sizeof(ProductStorage) == FIXED_SHARED_BYTES && sizeof(ProductStorage) % 128 == 0);
static_assert(WeightTile::kSize * sizeof(T) == WEIGHT_TILE_BYTES);
static_assert(kMaxBlockRows % kHeight == 0);

struct BlockProduct {
  T* out;
  const T *inputs, *weight, *bias;
  const i64* order;
  i64 begin;  // the first position
  int rows;
  int k, n;
  int left;  // the first column
  int weight_tiles;

  INLINE i64 row_at(int i) const { return order ? order[begin + i] : begin + i; }

  INLINE void fill(T value) const {
    for (int i = threadIdx.x; i < rows * kWidth; i += kThreads) {
      if (left + i % kWidth < n) out[row_at(i / kWidth) * n + left + i % kWidth] = value;
    }
  }

  INLINE Sum plain_sum(i64 row, i64 column) const {
    Sum sum = 0;
    NO_UNROLL
    for (i64 i = 0; i < k; ++i) {
      sum += Sum(inputs[row * k + i]) * Sum(weight[kTransposed ? column * k + i : i * n + column]);
    }
    return bias ? sum + Sum(bias[column]) : sum;
  }

  INLINE void fetch_weight(const WeightTile& tile, T* to, int first_term) const {
    if constexpr (kTransposed) {
      tile.fetch(to, weight, k, first_term, n - left, [&](int r) { return unsigned(left + r); });
    } else {
      tile.fetch(to, weight, n, left, k - first_term,
                 [&](int r) { return unsigned(first_term + r); });
    }
  }

  INLINE void multiply() const {
    extern __shared__ __align__(128) char shared_bytes[];
    auto& shared = *reinterpret_cast<ProductStorage*>(shared_bytes);
    T* const weights = reinterpret_cast<T*>(&shared + 1);

    const int tiles = ceil_div(rows, kHeight), chunks = max(ceil_div(k, kDepth), 1);
    const bool weight_stays = chunks <= weight_tiles;
    for (int i = threadIdx.x; i < tiles * kHeight; i += kThreads) {
      shared.rows[i] = i < rows ? row_at(i) : 0;
    }
    for (int i = threadIdx.x; i < kWidth; i += kThreads) {
      shared.bias[i] = bias && left + i < n ? Sum(bias[left + i]) : Sum(0);
    }
    __syncthreads();

    const InputTile input_tile;
    const WeightTile weight_tile;
    int next_top = 0, next_chunk = 0;
    auto fetch = [&](int stage) {
      input_tile.fetch(shared.inputs + stage * InputTile::kSize, inputs, k, next_chunk * kDepth,
                       rows - next_top, [&](int r) { return shared.rows[next_top + r]; });
      // Two stages cannot hide the way from device memory, so the next rows come as far as L2.
      if (const int ahead = next_top + kHeight + threadIdx.x;
          kStages == 2 && threadIdx.x < kHeight && ahead < rows && k > 0) {
        prefetch_to_l2(row_of(inputs, shared.rows[ahead], k) + next_chunk * kDepth);
      }
      if (!weight_stays || next_top == 0) {
        T* to = weights + (weight_stays ? next_chunk : stage) * WeightTile::kSize;
        fetch_weight(weight_tile, to, next_chunk * kDepth);
      }
      if (++next_chunk == chunks) next_chunk = 0, next_top += kHeight;
    };

    const WarpPlace place;
    const WarpGemm<InputTile, WeightTile> gemm(shared.inputs, weights, place);
    const int warp_left = left + place.column;
    WarpSums sums;
    int top = place.row, chunk = 0;
    auto consume = [&](int stage) {
      if (top < rows && warp_left < n) {
        if (chunk == 0) {
          sums.for_each([&](Sum& sum, int, int c) { sum = shared.bias[place.column + c]; });
        }
        gemm.add(sums, stage, weight_stays ? chunk : stage);
        if (chunk == chunks - 1) {
          sums.store(
              shared.scratch[place.warp], rows - top, n - warp_left, has_aligned_rows(out, n),
              [&](int r) { return row_of(out + warp_left, shared.rows[top + r], n); },
              [&](int r, int c) { return plain_sum(shared.rows[top + r], warp_left + c); });
        }
      }
      if (++chunk == chunks) chunk = 0, top += kHeight;
    };
    run_pipeline(tiles * chunks, fetch, consume);
  }
};
