// One step of a warp's product: sums += left tile x right tile, from shared memory.
#pragma once

#include "matmul/shared_tile.cuh"
#include "matmul/warp_sums.cuh"

#if TENSOR_CORES

#include <cutlass/gemm/warp/default_mma_tensor_op.h>

template <class LeftTile, class RightTile>
class WarpGemm {
  static constexpr int kBits = LeftTile::kBits;
  static constexpr int kInstructionDepth = 256 / kBits;

  using LeftLayout = typename cutlass::platform::conditional<
      LeftTile::kSumsAlongRows,
      cutlass::layout::RowMajorTensorOpMultiplicandCrosswise<kBits, LeftTile::kCrosswise>,
      cutlass::layout::ColumnMajorTensorOpMultiplicandCongruous<kBits, LeftTile::kCrosswise>>::type;
  using RightLayout = typename cutlass::platform::conditional<
      RightTile::kSumsAlongRows,
      cutlass::layout::ColumnMajorTensorOpMultiplicandCrosswise<kBits, RightTile::kCrosswise>,
      cutlass::layout::RowMajorTensorOpMultiplicandCongruous<kBits, RightTile::kCrosswise>>::type;
  using Mma = typename cutlass::gemm::warp::DefaultMmaTensorOp<
      cutlass::gemm::GemmShape<kWarpHeight, kWarpWidth, kDepth>,
      cutlass::gemm::GemmShape<16, 8, kInstructionDepth>, T, LeftLayout, T, RightLayout, float,
      cutlass::layout::RowMajor>::Type;
  using Instruction = typename Mma::ArchMmaOperator;

  typename Mma::IteratorA first_left;
  typename Mma::IteratorB first_right;

  // values = big + small, to 22 bits. The tensor cores drop the rest of small.
  template <class Fragment>
  static INLINE void split(const T* values, Fragment& big, Fragment& small) {
    constexpr unsigned kHalfUnit = 0x1000, kTf32Bits = 0xffffe000;
    UNROLL
    for (int i = 0; i < Fragment::kElements; ++i) {
      const unsigned rounded = (__float_as_uint(values[i]) + kHalfUnit) & kTf32Bits;
      big[i] = cutlass::tfloat32_t::bitcast(rounded);
      small[i] =
          cutlass::tfloat32_t::bitcast(__float_as_uint(values[i] - __uint_as_float(rounded)));
    }
  }

  static INLINE void add_split(WarpSums& sums, const T* left, const T* right) {
    typename Instruction::FragmentA left_big[WarpSums::kPatchesDown],
        left_small[WarpSums::kPatchesDown];
    UNROLL
    for (int m = 0; m < WarpSums::kPatchesDown; ++m)
      split(left + 4 * m, left_big[m], left_small[m]);
    UNROLL
    for (int n = 0; n < kUsedWidth / 8; ++n) {
      typename Instruction::FragmentB right_big, right_small;
      split(right + 2 * n, right_big, right_small);
      UNROLL
      for (int m = 0; m < WarpSums::kPatchesDown; ++m) {
        // The tensor cores round towards zero, which would bias a long sum: that one stays outside.
        typename Instruction::FragmentC patch;
        patch.clear();
        Instruction()(patch, left_small[m], right_big, patch);
        Instruction()(patch, left_big[m], right_small, patch);
        Instruction()(patch, left_big[m], right_big, patch);
        UNROLL
        for (int i = 0; i < 4; ++i) sums.at(2 * m + i / 2, n, i % 2) += patch[i];
      }
    }
  }

 public:
  INLINE WarpGemm(T* left_tiles, T* right_tiles, const WarpPlace& place)
      : first_left({left_tiles, LeftLayout(LeftTile::kPitch)}, lane_id()),
        first_right({right_tiles, RightLayout(RightTile::kPitch)}, lane_id()) {
    first_left.add_tile_offset({place.row / kWarpHeight, 0});
    first_right.add_tile_offset({0, place.column / kWarpWidth});
  }

  INLINE void add(WarpSums& sums, int left_index, int right_index) const {
    auto left = first_left;
    auto right = first_right;
    left.add_pointer_offset(left_index * LeftTile::kSize);
    right.add_pointer_offset(right_index * RightTile::kSize);
    UNROLL
    for (int k = 0; k < kDepth; k += kInstructionDepth, ++left, ++right) {
      typename Mma::FragmentA a;
      typename Mma::FragmentB b;
      left.load(a);
      right.load(b);
      if constexpr (kMath == Math::kSplit) {
        add_split(sums, a.data(), b.data());
      } else {
        typename Mma::TransformedFragmentA rounded_a;
        typename Mma::TransformedFragmentB rounded_b;
        Mma().transform(rounded_a, rounded_b, a, b);
        Mma()(sums.values, rounded_a, rounded_b, sums.values);
      }
    }
  }
};

#else

template <class LeftTile, class RightTile>
class WarpGemm {
  const T *left_tiles, *right_tiles;
  const WarpPlace place;

  // Term k of the tile's line `line`, whichever way the tile lies.
  template <class Tile>
  static INLINE Sum term(const T* tiles, int index, int line, int k) {
    const int offset = Tile::kSumsAlongRows ? Tile::offset(line, k) : Tile::offset(k, line);
    return Sum(tiles[index * Tile::kSize + offset]);
  }

 public:
  INLINE WarpGemm(T* left_tiles, T* right_tiles, const WarpPlace& place)
      : left_tiles(left_tiles), right_tiles(right_tiles), place(place) {}

  INLINE void add(WarpSums& sums, int left_index, int right_index) const {
#pragma unroll 4
    for (int k = 0; k < kDepth; ++k) {
      sums.for_each([&](Sum& sum, int row, int column) {
        sum += term<LeftTile>(left_tiles, left_index, place.row + row, k) *
               term<RightTile>(right_tiles, right_index, place.column + column, k);
      });
    }
  }
};

#endif
