// One tile of a product in full float32 on Hopper: some rows, times kWidth columns of one weight.
#pragma once

#include "matmul/hopper_split.cuh"

constexpr bool kTransposed = TRANSPOSED;  // the weight is stored as N x K

struct SplitProduct {
  static constexpr Major kWeightLayout = kTransposed ? Major::K : Major::MN;
  using WeightTile = RightTile<kWeightLayout>;

  float* out;
  const float *inputs, *weight, *bias;
  const i64* order;
  int first, rows;  // the positions
  int k, n;
  int left;       // the first column
  float initial;  // of the sums, where there is no bias

  INLINE int steps() const { return ceil_div(k, kDepth); }
  INLINE unsigned row_at(int r) const { return order ? order[first + r] : first + r; }

  INLINE void fetch(Ring& ring) const {
    const Positions<kHeight> positions(order, first, rows, false);
    NO_UNROLL
    for (int term = 0; term < k; term += kDepth) {
      ring.fill([&] {
        Tile<kHeight, 1>::copy(ring.left(), positions.line(0), inputs, k, positions, term);
        if constexpr (kTransposed)
          WeightTile::fetch(ring.right(), weight, k, {nullptr, left, n - left, false}, term);
        else
          WeightTile::fetch(ring.right(), weight, n, {nullptr, term, k - term, false}, left);
      });
    }
  }

  // The tensor cores ignore the low bits of a float, so the inputs serve as their own big parts.
  static INLINE void split_quarter(Shared quarter) {
    constexpr unsigned kTf32Bits = 0xffffe000;
    constexpr int kStride = kWarpSize * kVectorBytes, kVectors = kSmallOffset / 4 / kStride;
    constexpr int kBatch = 4;
    UNROLL
    for (int batch = 0; batch < kVectors; batch += kBatch) {
      const Shared own = quarter + batch * kStride + lane_id() * kVectorBytes;
      float4 terms[kBatch];
      UNROLL
      for (int i = 0; i < kBatch; ++i) terms[i] = at<float4>(own + i * kStride);
      UNROLL
      for (int i = 0; i < kBatch; ++i) {
        at<uint4>(own + i * kStride + kSmallOffset) = for_all_four(
            terms[i], [](float x) { return small_part(x, __float_as_uint(x) & kTf32Bits); });
      }
    }
  }

  // Low tiles are for short segments, and where the types are skewed most of those are tiny.
  INLINE void multiply(Ring& ring, int warp) const {
    if (kHeight == 64 && rows <= kFewRows) return multiply_first<kFewRows>(ring, warp);
    multiply_first<kHeight>(ring, warp);
  }

  template <int Height>
  INLINE void multiply_first(Ring& ring, int warp) const {
    // The lanes share the order, and load it now so that the stores need not wait for it.
    unsigned out_rows[ceil_div(Height, kWarpSize)];
    UNROLL
    for (int i = 0; i < ceil_div(Height, kWarpSize); ++i)
      out_rows[i] = row_at(min(i * kWarpSize + lane_id(), rows - 1));
    const int columns = n - left;
    SplitSums<kWeightLayout, Height> sums = {warp};
    sums.add_up(ring, steps(), columns, false,
                [&](int c) { return bias && c < columns ? bias[left + c] : initial; });
    if (!order && rows == Height && columns >= kWidth && has_aligned_rows<sizeof(float2)>(out, n)) {
      sums.store_whole(row_of(out + left, first, n), n);
    } else {
      sums.store(out + left, n, rows, columns, [&](int i, int r) {
        return __shfl_sync(kAllLanes, out_rows[i / 8], r % kWarpSize);
      });
    }
    if (k == 0) return;
    sums.repair(
        rows, columns, [&](int r, int c) { return row_of(out + left + c, row_at(r), n); },
        [&](int r, int c) { return plain_sum(row_at(r), left + c); });
  }

  INLINE float plain_sum(i64 row, i64 column) const {
    float sum = 0;
    NO_UNROLL
    for (i64 i = 0; i < k && !isnan(sum); ++i)
      sum += inputs[row * k + i] * weight[kTransposed ? column * k + i : i * n + column];
    return bias ? sum + bias[column] : sum;
  }
};
