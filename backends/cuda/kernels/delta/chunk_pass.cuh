// A pass over a sequence's chunks on tensor cores.
//
// Each *worker* warp keeps 16 columns of the state in registers, transposed, so all that it
// multiplies stays in its own lanes and it never waits for another worker. The *mover* warps keep
// kStages chunks coming into shared memory, and take away the results, which replace operands
// there. All meet once for each chunk. Rows start and end on vector boundaries.
#pragma once

#include "delta/patch.cuh"

constexpr int kWorkers = WORKERS;
constexpr int kStages = STAGES;
constexpr int kMoverThreads = MOVERS * kWarpSize;
constexpr int kThreads = kWorkers * kWarpSize + kMoverThreads;
constexpr int kStripWidth = kWorkers * kPatch;
constexpr int kKeyBands = kKeys / kPatch;

using KeyTile = Tile<kChunk, kKeys>;
using ValueTile = Tile<kChunk, kStripWidth>;

struct WarpState {
  Patch bands[kKeyBands];

  // Visits each value that is in the state, with its distance from the strip's corner.
  template <class Visit>
  INLINE void for_each(const Sizes& sizes, const Strip& strip, int worker, Visit visit) {
    UNROLL
    for (int band = 0; band < kKeyBands; ++band) {
      bands[band].for_each([&](float& value, int row, int column) {
        const int key = band * kPatch + column, own = worker * kPatch + row;
        if (key < sizes.keys && own < strip.columns) visit(value, key * sizes.width + own);
      });
    }
  }

  // sums += transpose(keys x state)
  INLINE void read(KeyTile& keys, Patch (&sums)[kTokenBands]) const {
    UNROLL
    for (int band = 0; band < kKeyBands; ++band) {
      const Left rounded = bands[band].left();
      UNROLL
      for (int i = 0; i < kTokenBands; ++i) sums[i].add_product(rounded, keys.right(i, band));
    }
  }

  INLINE void decay(float factor) {
    UNROLL
    for (int band = 0; band < kKeyBands; ++band) bands[band] = bands[band].times(factor);
  }

  // state += transpose(keys) x values, for band `i` of the tokens. `values` comes transposed.
  INLINE void write(KeyTile& keys, int i, const Left& values) {
    UNROLL
    for (int band = 0; band < kKeyBands; ++band) {
      bands[band].add_product(values, keys.right_transposed(i, band));
    }
  }
};

INLINE unsigned mover_thread() { return (threadIdx.x - kWorkers * kWarpSize) % kMoverThreads; }

template <int Count, class Visit>
INLINE void share_among_movers(Visit visit) {
  UNROLL
  for (int first = 0; first < Count; first += kMoverThreads) {
    if (first + mover_thread() < Count) visit(first + mover_thread());
  }
}

// A vector of a tile always has the same mover, which can thus refill it as soon as it has left.
template <int Rows, int Columns, class Visit>
INLINE void for_own_vectors(Tile<Rows, Columns>& tile, i64 pitch, int rows, int columns,
                            Visit visit) {
  constexpr int kAcross = Columns / kVector;
  constexpr int kLanesAcross = kAcross & -kAcross;  // the greatest power of two that divides it
  constexpr int kLanesDown = kMoverThreads / kLanesAcross;
  const int own_row = mover_thread() / kLanesAcross;
  const int own_column = mover_thread() % kLanesAcross * kVector;
  i64 offset = own_row * pitch + own_column;
  UNROLL
  for (int top = 0; top < Rows; top += kLanesDown, offset += kLanesDown * pitch) {
    if (Rows % kLanesDown != 0 && top + own_row >= Rows) break;
    UNROLL
    for (int left = 0; left < Columns; left += kLanesAcross * kVector) {
      visit(&tile.at[top + own_row][left + own_column], offset + left,
            top < rows - own_row && left < columns - own_column);
    }
  }
}

// What is past the `rows` and `columns` of the matrix reads as zero.
template <int Rows, int Columns>
INLINE void fetch_tile(Tile<Rows, Columns>& tile, const T* from, i64 pitch, int rows, int columns) {
  for_own_vectors(tile, pitch, rows, columns, [&](T* own, i64 offset, bool is_there) {
    copy_vector_or_zeros(own, from + offset, is_there);
  });
}

template <int Rows, int Columns>
INLINE void drain_tile(Tile<Rows, Columns>& tile, T* to, i64 pitch, int rows, int columns) {
  for_own_vectors(tile, pitch, rows, columns, [&](T* own, i64 offset, bool is_there) {
    const Words vector = *reinterpret_cast<Words*>(own);
    if (is_there) *reinterpret_cast<Words*>(to + offset) = vector;
  });
}

// Calls fetch(stage, step), advance(stage, state, worker) and drain(stage, step) for each step.
template <class Stage, class Arguments, class Fetch, class Advance, class Drain>
INLINE void run_pass(const Arguments& a, const Strip& strip, int steps, Fetch fetch,
                     Advance advance, Drain drain) {
  static_assert(sizeof(Stage) == STAGE_BYTES);
  extern __shared__ Words shared_memory[];
  const auto stage = [&](unsigned step) -> Stage& {
    return reinterpret_cast<Stage*>(shared_memory)[step % kStages];
  };
  const int warp = warp_id();
  if (warp >= kWorkers) {
    NO_UNROLL
    for (int step = 1 - kStages; step <= steps; ++step) {
      if (step >= 0) {
        await_copies_but_last<kStages - 2>();
        meet<kThreads>();  // this step's operands are whole, and so are the last one's results
      }
      if (step > 0) drain(stage(step - 1), step - 1);
      if (step + kStages - 1 < steps) fetch(stage(step + kStages - 1), step + kStages - 1);
      end_copy_group();
    }
    return;
  }
  WarpState state;
  if (a.initial) {
    const float* const initial = a.initial + strip.state;
    state.for_each(a.sizes, strip, warp, [&](float& value, int at) { value = initial[at]; });
  }
  meet<kThreads>();
  NO_UNROLL
  for (int step = 0; step < steps; ++step) {
    advance(stage(step), state, warp);
    meet<kThreads>();
  }
  float* const final = a.final + strip.state;
  state.for_each(a.sizes, strip, warp, [&](float& value, int at) { final[at] = value; });
}
