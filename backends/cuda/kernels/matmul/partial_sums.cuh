// The parts of an outer product that several blocks have shared, and their sum in a fixed order.
#pragma once

#include "common.cuh"

constexpr int kFinishingThreads = 256;

// A partial sum is k + 1 rows of n; the last row has the column sums.
INLINE i64 partial_size(int k, int n) { return (i64(k) + 1) * n; }

// Adds up `count` values that lie `stride` apart, with Batch loads in flight.
template <int Batch, class Sum>
INLINE Sum add_strided(const Sum* from, i64 stride, int count) {
  Sum total = 0;
  NO_UNROLL
  for (; count > 0; count -= Batch) {
    Sum terms[Batch], batch = 0;
    UNROLL
    for (int j = 0; j < Batch; ++j, from += stride) terms[j] = j < count ? *from : Sum(0);
    UNROLL
    for (Sum term : terms) batch += term;
    total += batch;
  }
  return total;
}

// Adds consecutive partial sums into `out` and `sums`. This block is one of `blocks` that share it.
template <class T, class Sum>
INLINE void add_partials(T* out, T* sums, const Sum* partials, int splits, int k, int n, i64 block,
                         i64 blocks) {
  constexpr int kWarps = kFinishingThreads / kWarpSize, kElements = 4, kBatch = 4;
  const i64 matrix_size = i64(k) * n, stride = partial_size(k, n),
            size = sums ? stride : matrix_size;
  auto write = [&](i64 i, Sum total) {
    if (i < size) (i < matrix_size ? out[i] : sums[i - matrix_size]) = T(total);
  };

  // Many splits of a small matrix: the warps share out the splits, or most threads would be idle.
  if (splits > 4 * kBatch && size * 2 * kBatch < blocks * kWarpSize * splits) {
    __shared__ Sum shares[kWarps][kWarpSize];
    const int warp = warp_id(), count = ceil_div(splits - warp, kWarps);
    for (i64 first = block * kWarpSize; first < size; first += blocks * kWarpSize) {
      const Sum* const from = partials + warp * stride + min(first + lane_id(), size - 1);
      shares[warp][lane_id()] = add_strided<16>(from, kWarps * stride, count);
      __syncthreads();
      if (warp == 0)
        write(first + lane_id(), add_strided<kWarps>(shares[0] + lane_id(), kWarpSize, kWarps));
      __syncthreads();
    }
    return;
  }

  constexpr int kBlockSize = kElements * kFinishingThreads;
  for (i64 first = block * kBlockSize + threadIdx.x; first < size; first += blocks * kBlockSize) {
    Sum totals[kElements] = {};
    const Sum* from = partials + first;
    NO_UNROLL
    for (int left = splits; left > 0; left -= kBatch) {
      Sum batch[kElements] = {};
      UNROLL
      for (int j = 0; j < kBatch; ++j, from += stride) {
        UNROLL
        for (int e = 0; e < kElements; ++e) {
          batch[e] += j < left && e * kFinishingThreads < size - first ? from[e * kFinishingThreads]
                                                                       : Sum(0);
        }
      }
      UNROLL
      for (int e = 0; e < kElements; ++e) totals[e] += batch[e];
    }
    UNROLL
    for (int e = 0; e < kElements; ++e) write(first + e * kFinishingThreads, totals[e]);
  }
}
