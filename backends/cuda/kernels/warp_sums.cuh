// A warp's kWarpHeight x kWarpWidth sums in registers, and their way out to global memory.
#pragma once

#include "tiling.cuh"

// In the tensor cores' layout: the sums are cut into 16 x 8 patches, and of each patch a lane holds
// two neighbouring columns in two rows that are 8 apart.
struct WarpSums {
  static constexpr int kPatchesDown = kWarpHeight / 16, kPatchesAcross = kWarpWidth / 8;
  static constexpr int kBands = 2 * kPatchesDown;  // of 8 rows
  static constexpr int kScratchPitch = kWarpWidth + 8;
  static constexpr int kScratchSize = 8 * kScratchPitch;

  cutlass::Array<Sum, 4 * kPatchesDown * kPatchesAcross> values;

  static INLINE int row(int band) { return 8 * band + lane_id() / 4; }
  static INLINE int column(int patch, int i) { return 8 * patch + lane_id() % 4 * 2 + i; }

  INLINE Sum& at(int band, int patch, int i) {
    return values[4 * (band / 2 + patch * kPatchesDown) + 2 * (band % 2) + i];
  }

  template <class Visit>
  INLINE void for_each(Visit visit) {
    UNROLL
    for (int patch = 0; patch < kPatchesAcross; ++patch) {
      UNROLL
      for (int band = 0; band < kBands; ++band) {
        UNROLL
        for (int i = 0; i < 2; ++i) visit(at(band, patch, i), row(band), column(patch, i));
      }
    }
  }

  // The three-term split makes NaN of any infinity, so such sums are done again the plain way.
  INLINE bool needs_repair() {
    if constexpr (kMath != Math::kSplit) return false;
    Sum zero = 0;
    for_each([&](Sum value, int, int) { zero += value * 0; });
    return __any_sync(kAllLanes, zero != 0);
  }

  // Writes row r to row_start(r), unless that is null, up to `columns`. Each band passes through
  // the warp's `scratch`, so that the stores are whole rows. plain_sum(r, c) recomputes one sum.
  template <class Out, class RowStart, class PlainSum>
  INLINE void store(Out* scratch, int columns, bool aligned, RowStart row_start, PlainSum plain_sum) {
    using Pair = cutlass::AlignedArray<Out, 2>;
    const bool repair = needs_repair();
    UNROLL
    for (int band = 0; band < kBands; ++band) {
      UNROLL
      for (int patch = 0; patch < kPatchesAcross; ++patch) {
        const cutlass::Array<Sum, 2> sums = {at(band, patch, 0), at(band, patch, 1)};
        const auto rounded = cutlass::NumericArrayConverter<Out, Sum, 2>::convert(sums);
        *reinterpret_cast<Pair*>(scratch + row(0) * kScratchPitch + column(patch, 0)) =
            reinterpret_cast<const Pair&>(rounded);
      }
      __syncwarp();
      if (aligned && !repair) {
        copy_vectors(scratch, 8 * band, columns, row_start);
      } else {
        copy_elements(scratch, 8 * band, columns, row_start, plain_sum);
      }
      __syncwarp();
    }
  }

  template <class Out, class RowStart>
  static INLINE void copy_vectors(const Out* scratch, int top, int columns, RowStart row_start) {
    constexpr int kLength = kVectorBytes / sizeof(Out), kPerRow = kWarpWidth / kLength;
    const int c = lane_id() % kPerRow * kLength;
    UNROLL
    for (int pass = 0; pass < 8 * kPerRow / kWarpSize; ++pass) {
      const int r = pass * (kWarpSize / kPerRow) + lane_id() / kPerRow;
      Out* to = row_start(top + r);
      if (to && c < columns) {
        *reinterpret_cast<uint4*>(to + c) =
            *reinterpret_cast<const uint4*>(scratch + r * kScratchPitch + c);
      }
    }
  }

  template <class Out, class RowStart, class PlainSum>
  static INLINE void copy_elements(const Out* scratch, int top, int columns, RowStart row_start,
                                   PlainSum plain_sum) {
    NO_UNROLL
    for (int i = lane_id(); i < 8 * kWarpWidth; i += kWarpSize) {
      const int r = i / kWarpWidth, c = i % kWarpWidth;
      Out* to = row_start(top + r);
      if (!to || c >= columns) continue;
      Out value = scratch[r * kScratchPitch + c];
      if constexpr (kMath == Math::kSplit) {
        if (!isfinite(value)) value = plain_sum(top + r, c);
      }
      to[c] = value;
    }
  }
};
