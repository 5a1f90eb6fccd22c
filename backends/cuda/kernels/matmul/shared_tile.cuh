// Tiles of the operands in shared memory, and the pipeline that keeps them coming.
#pragma once

#include <cutlass/arch/memory_sm80.h>
#include <cutlass/layout/tensor_op_multiplicand_sm75.h>

#include "matmul/tiling.cuh"

using Vector = cutlass::AlignedArray<T, kVector>;

// A copy of Rows x Columns elements of a row-major matrix. The product sums along its rows if
// SumsAlongRows, else down its columns; CUTLASS has a conflict-free layout for each.
template <int Rows, int Columns, bool SumsAlongRows>
struct SharedTile {
  static constexpr bool kSumsAlongRows = SumsAlongRows;
  static constexpr int kBits = 8 * sizeof(T);
  static constexpr int kLine = kLineBytes / sizeof(T);
  static constexpr int kCrosswise = SumsAlongRows || Columns < kLine ? Columns : kLine;
  static constexpr int kPitch = kMath == Math::kSimt ? Columns + kVector : Columns;
  static constexpr int kSize = Rows * kPitch;

  // Each thread copies the same vector of columns from every kRowsPerPass-th row.
  static constexpr int kVectorsPerRow = Columns / kVector;
  static constexpr int kRowsPerPass = kThreads / kVectorsPerRow;
  static constexpr int kPasses = Rows / kRowsPerPass;
  static constexpr int kSwizzlePeriod = kBits == 32 && !SumsAlongRows ? 4 : 8;
  static_assert(kThreads % kVectorsPerRow == 0 && Rows % kRowsPerPass == 0);
  static_assert(kMath == Math::kSimt || kRowsPerPass % kSwizzlePeriod == 0);
  static_assert(kMath == Math::kSimt || Columns % kCrosswise == 0);

  static INLINE int offset(int row, int column) {
    using namespace cutlass::layout;
    if constexpr (kMath == Math::kSimt) {
      return row * kPitch + column;
    } else if constexpr (SumsAlongRows) {
      return TensorOpMultiplicandCrosswise<kBits, kCrosswise>(kPitch)({column, row});
    } else {
      return TensorOpMultiplicandCongruous<kBits, kCrosswise>(kPitch)({column, row});
    }
  }

  const int first_row = threadIdx.x / kVectorsPerRow;
  const int column = threadIdx.x % kVectorsPerRow * kVector;
  const int first_offset = offset(first_row, column);

  INLINE T* own_vector(T* tile, int pass) const {
    return tile + first_offset + pass * kRowsPerPass * kPitch;
  }

  // Starts copying the columns from `left` on. Tile row r is the matrix's row source_row(r), which
  // all lanes call together. Rows from `rows` on, and columns past the matrix, read as zero.
  template <class SourceRow>
  INLINE void fetch(T* tile, const T* matrix, int width, int left, int rows,
                    SourceRow source_row) const {
    const T* const from = matrix + (left + column);
    const int count = width - (left + column), own_rows = count > 0 ? rows - first_row : 0;
    if (has_aligned_rows(matrix, width)) {
      UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        cutlass::arch::cp_async_zfill<kVectorBytes, cutlass::arch::CacheOperation::Global>(
            own_vector(tile, pass),
            row_of(from, source_row(first_row + pass * kRowsPerPass), width),
            pass * kRowsPerPass < own_rows);
      }
      return;
    }
    auto start = [&](int pass) {
      return row_of(from, source_row(first_row + pass * kRowsPerPass), width);
    };
    auto length = [&](int pass) { return pass * kRowsPerPass < own_rows ? count : 0; };
    const unsigned low_bits = reinterpret_cast<u64>(matrix) | width * sizeof(T);
    if (low_bits % 8 == 0) return fetch_in_parts<8>(tile, start, length);
    if constexpr (sizeof(T) <= 4) {
      if (low_bits % 4 == 0) return fetch_in_parts<4>(tile, start, length);
    }
    if constexpr (sizeof(T) == 2) fetch_by_elements(tile, start, length);
  }

  template <int Bytes, class Start, class Length>
  INLINE void fetch_in_parts(T* tile, Start start, Length length) const {
#pragma unroll 2
    for (int pass = 0; pass < kPasses; ++pass) {
      const T* const from = start(pass);
      UNROLL
      for (int i = 0; i < kVector; i += Bytes / sizeof(T)) {
        cutlass::arch::cp_async_zfill<Bytes>(own_vector(tile, pass) + i, from + i,
                                             i < length(pass));
      }
    }
  }

  // Too narrow for an asynchronous copy, so several passes share one wait for memory.
  template <class Start, class Length>
  INLINE void fetch_by_elements(T* tile, Start start, Length length) const {
    constexpr int kBatch = kPasses < 4 ? kPasses : 4;
    NO_UNROLL
    for (int first = 0; first < kPasses; first += kBatch) {
      unsigned short bits[kBatch][kVector];
      UNROLL
      for (int pass = 0; pass < kBatch; ++pass) {
        const auto* const from = reinterpret_cast<const unsigned short*>(start(first + pass));
        UNROLL
        for (int i = 0; i < kVector; ++i)
          bits[pass][i] = i < length(first + pass) ? __ldca(from + i) : 0;
      }
      UNROLL
      for (int pass = 0; pass < kBatch; ++pass) {
        auto pair = [&](int i) { return bits[pass][i] | unsigned(bits[pass][i + 1]) << 16; };
        *reinterpret_cast<uint4*>(own_vector(tile, first + pass)) = {pair(0), pair(2), pair(4),
                                                                     pair(6)};
      }
    }
  }
};

// Calls fetch(stage) and consume(stage) `steps` times each, with fetch running kStages - 1 ahead.
template <class Fetch, class Consume>
INLINE void run_pipeline(int steps, Fetch fetch, Consume consume) {
  int filling = 0, ready = 0;
  NO_UNROLL
  for (int step = 1 - kStages; step < steps; ++step) {
    if (step >= 0) {
      cutlass::arch::cp_async_wait<kStages - 2>();
      __syncthreads();  // this step's tiles are whole, and the last step's are free
    }
    if (step + kStages - 1 < steps) fetch(filling);
    cutlass::arch::cp_async_fence();
    filling = filling + 1 == kStages ? 0 : filling + 1;
    if (step >= 0) {
      consume(ready);
      ready = ready + 1 == kStages ? 0 : ready + 1;
    }
  }
}
