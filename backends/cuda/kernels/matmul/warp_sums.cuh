// A warp's kWarpHeight x kWarpWidth sums in registers, and their way out to global memory.
#pragma once

#include <cutlass/arch/memory.h>

#include "matmul/tiling.cuh"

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

  // Writes the first rows x columns sums, row r to row_start(r). Each band passes through the
  // warp's `scratch`, so that the stores are whole rows. plain_sum(r, c) recomputes one sum.
  template <class Out, class RowStart, class PlainSum>
  INLINE void store(Out* scratch, int rows, int columns, bool aligned, RowStart row_start,
                    PlainSum plain_sum) {
    const bool is_sound = !needs_repair();
    if (aligned && is_sound) {
      constexpr int kLength = kVectorBytes / sizeof(Out), kPerRow = kWarpWidth / kLength;
      const int c = lane_id() % kPerRow * kLength, own_rows = c < columns ? rows : 0;
      by_bands(scratch, [&](int top) {
        UNROLL
        for (int pass = 0; pass < 8 * kPerRow / kWarpSize; ++pass) {
          const int r = pass * (kWarpSize / kPerRow) + lane_id() / kPerRow;
          const uint4 vector = *reinterpret_cast<const uint4*>(scratch + r * kScratchPitch + c);
          cutlass::arch::global_store<uint4, kVectorBytes>(vector, row_start(top + r) + c,
                                                           top + r < own_rows);
        }
      });
      return;
    }
    by_bands(scratch, [&](int top) {
      if (is_sound) return store_band(scratch, top, rows, columns, row_start);
      NO_UNROLL
      for (int i = lane_id(); i < 8 * kWarpWidth; i += kWarpSize) {
        const int r = i / kWarpWidth, c = i % kWarpWidth;
        if (top + r >= rows || c >= columns) continue;
        Out value = scratch[r * kScratchPitch + c];
        if (!isfinite(Sum(value))) value = Out(plain_sum(top + r, c));
        row_start(top + r)[c] = value;
      }
    });
  }

  // For rows that are not made of whole vectors.
  template <class Out, class RowStart>
  static INLINE void store_band(const Out* scratch, int top, int rows, int columns,
                                RowStart row_start) {
    constexpr int kBatch = 4;
    NO_UNROLL
    for (int first = 0; first < 8; first += kBatch) {
      Out *starts[kBatch], values[kBatch][kWarpWidth / kWarpSize];
      UNROLL
      for (int r = 0; r < kBatch; ++r) {
        starts[r] = row_start(top + first + r) + lane_id();
        UNROLL
        for (int c = 0; c < kWarpWidth; c += kWarpSize)
          values[r][c / kWarpSize] = scratch[(first + r) * kScratchPitch + c + lane_id()];
      }
      UNROLL
      for (int r = 0; r < kBatch; ++r) {
        UNROLL
        for (int c = 0; c < kWarpWidth; c += kWarpSize) {
          if (top + first + r < rows && c + lane_id() < columns)
            starts[r][c] = values[r][c / kWarpSize];
        }
      }
    }
  }

  // Rounds each band into `scratch`, and calls drain(its first row).
  template <class Out, class Drain>
  INLINE void by_bands(Out* scratch, Drain drain) {
    using Pair = cutlass::AlignedArray<Out, 2>;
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
      drain(8 * band);
      __syncwarp();
    }
  }
};
