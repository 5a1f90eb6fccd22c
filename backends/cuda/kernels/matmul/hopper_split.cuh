// Full-accuracy float32 on wgmma. Each operand is split into a big and a small TF32 part, and
// three products stand for one: small x small is below float32's rounding.
//
// The first warpgroup fetches, the second splits the left tile in shared memory, and the other two
// multiply. They load the right tile into registers and split it there, so it may lie either way
// and no operand is split ahead of the kernel.
#pragma once

#include "matmul/hopper_instructions.cuh"

static_assert(kSplits && kWidth == 128);

constexpr int kSplitThreads = (2 + kConsumers) * kGroupSize;
constexpr int kFewRows = 16;
constexpr int kSmallOffset = kHeight * kLineBytes;  // from a big part of the left tile to its small

INLINE unsigned small_part(float value, unsigned big) {
  return round_to_tf32(value - __uint_as_float(big));
}

// The right operand's tile. Its lines are reordered so that the loads of a warp meet in no bank.
template <Major Layout>
struct RightTile {
  static constexpr bool kByTerm = Layout == Major::MN;
  static constexpr int kLines = kByTerm ? kDepth : kWidth;
  using Lines = Tile<kLines, kWidth / kLines>;

  static INLINE int line_of(int row) {
    if constexpr (kByTerm) return (row & ~7) + row % 4 * 2 + row / 4 % 2;
    return (row & ~15) + row % 2 * 8 + row / 2 % 8;
  }

  static INLINE void fetch(Shared tile, const float* matrix, int width,
                           const Positions<kLines>& positions, int left) {
    Lines::copy(tile, line_of(positions.line(0)), matrix, width, positions, left);
  }

  // The lane's term among the i-th four, of an even column and of the next.
  static INLINE float2 load(Shared tile, int i, int column) {
    auto offset = [](int row, int place) {
      return swizzled(line_of(row), place / kVector) + place % kVector * unsigned(sizeof(float));
    };
    const int term = lane_id() % 4;
    if constexpr (kByTerm) {
      const Shared box = tile + column / kDepth * Lines::kBoxBytes;
      return at<float2>(box + offset(i % 2 * 4 + term, column % kDepth) + i / 2 * kSwizzleBytes);
    } else {  // the next column is eight lines on
      const Shared first = (tile + offset(column, term)) ^ i * kVectorBytes;
      return {at<float>(first), at<float>(first + kSwizzleBytes)};
    }
  }
};

// A warpgroup makes 64 columns of the block's tile, as the rows of a transposed product. A lane
// holds two neighbouring columns of every fourth pair of rows. Only the first Height rows are made,
// which is kHeight or kFewRows.
template <Major Right, int Height = kHeight>
struct SplitSums {
  using Instruction = cute::conditional_t<Height == kFewRows, gmma::MMA_64x16x8_F32TF32TF32_RS_TN<>,
                                          gmma::INSTRUCTION<>>;
  static constexpr int kRows = Height / 4, kLoads = 2 * kInstructionsPerStep;

  const int warp;  // among those that multiply
  float values[2 * kRows];
  float step_sums[2 * kRows];
  float column_sums[2];

  INLINE int column() const { return 16 * warp + lane_id() / 4 * 2; }
  static INLINE int row(int i) { return i / 2 * 8 + lane_id() % 4 * 2 + i % 2; }
  INLINE float& value(int i, int c) { return values[i / 2 * 4 + 2 * c + i % 2]; }

  // Starts from initial(column), and adds so many steps to the first `columns`.
  template <class Initial>
  INLINE void add_up(Ring& ring, int steps, int columns, bool sums_columns, Initial initial) {
    UNROLL
    for (int c = 0; c < 2; ++c) {
      const float first = initial(column() + c);
      UNROLL
      for (int i = 0; i < kRows; ++i) value(i, c) = first;
    }
    NO_UNROLL
    for (; steps > 0; --steps) {
      ring.drain([&] {
        if (warp / 4 * 64 < columns) add(ring, sums_columns);
      });
    }
  }

  INLINE void add(const Ring& ring, bool sums_columns) {
    unsigned big[2 * kLoads], small[2 * kLoads];
    UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const float2 pair = RightTile<Right>::load(ring.right(), i, column());
      UNROLL
      for (int c = 0; c < 2; ++c) {
        const float term = c ? pair.y : pair.x;
        if (sums_columns) column_sums[c] += term;
        big[2 * i + c] = round_to_tf32(term), small[2 * i + c] = small_part(term, big[2 * i + c]);
        cute::warpgroup_fence_operand(big[2 * i + c]);
        cute::warpgroup_fence_operand(small[2 * i + c]);
      }
    }
    auto multiply = [&](const unsigned* right, Shared left, bool is_first) {
      UNROLL
      for (int i = 0; i < kInstructionsPerStep; ++i, right += 4) {
        issue<Instruction>(step_sums, cuda::std::make_index_sequence<2 * kRows>(),
                           i > 0 || !is_first, right[0], right[1], right[2], right[3],
                           describe<Major::K>(left, i));
      }
    };
    // The tensor cores round towards zero, which would bias a long sum. So they add up one step
    // only, with the small products first.
    auto multiply_all = [&] {
      multiply(small, ring.left(), true);
      multiply(big, ring.left() + kSmallOffset, false);
      multiply(big, ring.left(), false);
    };
    ring.prepared().wait(ring.lap);
    run_batch(step_sums, multiply_all, [] {});
    UNROLL
    for (int i = 0; i < 2 * kRows; ++i) values[i] += step_sums[i];
  }

  INLINE void store_column_sums(float* to, int columns) {
    UNROLL
    for (int c = 0; c < 2; ++c) {
      for (int step = 1; step < 4; step *= 2)
        column_sums[c] += __shfl_xor_sync(kAllLanes, column_sums[c], step);
      if (lane_id() % 4 == 0 && column() + c < columns) to[column() + c] = column_sums[c];
    }
  }

  // Writes the first rows x columns sums to `out`, whose rows have `n` elements. The whole warp
  // calls out_row(i, r) for a row r that lies in the same eight as row(i).
  template <class OutRow>
  INLINE void store(float* out, int n, int rows, int columns, OutRow out_row) {
    if (!has_aligned_rows<sizeof(float2)>(out, n)) return store_singly(out, n, rows, columns, out_row);
    UNROLL
    for (int i = 0; i < kRows; ++i) {
      float* const to = row_of(out + column(), out_row(i, row(i)), n);
      if (row(i) < rows && column() < columns)
        __stwb(reinterpret_cast<float2*>(to), {value(i, 0), value(i, 1)});
    }
  }

  // For a whole tile of consecutive rows with aligned pairs, whose stores need no tests.
  INLINE void store_whole(float* tile, int n) {
    float* const first = row_of(tile + column(), row(0), n);
    UNROLL
    for (int i = 0; i < kRows; ++i) {
      float* const to = row_of(first, i / 2 * 8 + i % 2, n);
      __stwb(reinterpret_cast<float2*>(to), {value(i, 0), value(i, 1)});
    }
  }

  // Neighbouring lanes trade a value, so that each has one column of two rows. A store then fills
  // a stretch of a row, and not every other element of one.
  template <class OutRow>
  INLINE void store_singly(float* out, int n, int rows, int columns, OutRow out_row) {
    const int odd = lane_id() % 2, own = column() + odd;
    UNROLL
    for (int i = 0; i < kRows; ++i) {
      const float traded = __shfl_xor_sync(kAllLanes, odd ? value(i, 0) : value(i, 1), 1);
      UNROLL
      for (int second = 0; second < 2; ++second) {
        const int r = row(i) + 2 * (second - odd);
        float* const to = row_of(out + own, out_row(i, r), n);
        if (r < rows && own < columns) *to = second == odd ? value(i, second) : traded;
      }
    }
    __syncwarp();  // `repair` reads what a neighbour has stored
  }

  // Splitting makes NaN of any infinity, so a stored sum that is not finite is done again the plain
  // way: element(r, c) is where it lies, and plain_sum(r, c) its value.
  template <class Element, class PlainSum>
  INLINE void repair(int rows, int columns, Element element, PlainSum plain_sum) {
    float zeros[4] = {};
    UNROLL
    for (int i = 0; i < 2 * kRows; ++i) zeros[i % 4] += values[i] * 0;
    if (zeros[0] + zeros[1] + zeros[2] + zeros[3] == 0) return;
    NO_UNROLL
    for (int i = 0; i < 2 * kRows; ++i) {
      const int r = row(i / 2), c = column() + i % 2;
      if (r < rows && c < columns && !isfinite(*element(r, c))) *element(r, c) = plain_sum(r, c);
    }
  }
};

// Runs a block. for_each_task(visit) must call visit(task) for each of the block's tasks, which
// are all of the class Task: a `SplitProduct` or a `SplitOuter`.
template <class Task, class ForEachTask>
INLINE void run_split_block(ForEachTask for_each_task) {
  Ring ring;
  take_turn();
  if (const int warp = warp_id(); warp < 4) {
    keep_registers<72>();
    for_each_task([&](const Task& task) { task.fetch(ring); });
    ring.await_own_copies();
  } else if (warp < 8) {
    keep_registers<56>();
    for_each_task([&](const Task& task) {
      NO_UNROLL
      for (int steps = task.steps(); steps > 0; --steps, ring.advance()) {
        ring.full().wait(ring.lap);
        Task::split_quarter(ring.left() + (warp - 4) * (kSmallOffset / 4));
        fence_for_engines();
        ring.prepared().arrive_as_warp();
      }
    });
  } else {
    keep_registers<192>();
    for_each_task([&](const Task& task) { task.multiply(ring, warp - 8); });
  }
}
