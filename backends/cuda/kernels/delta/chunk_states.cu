// The pass over a sequence's chunks, on tensor cores. `chunk_pass.cuh` divides the work.

#include "delta/chunk_pass.cuh"

constexpr bool kHasExtra = HAS_EXTRA;

struct Stage {
  KeyTile reads, writes;
  ValueTile values;                // and then the updates
  Tile<kKeys, kStripWidth> extra;  // and then the state before the chunk
  float decay;
};

INLINE void advance(Stage& stage, WarpState& state, int worker) {
  Patch updates[kTokenBands];
  UNROLL
  for (int i = 0; i < kTokenBands; ++i) updates[i] = stage.values.transposed(i, worker);
  state.read(stage.reads, updates);
  const float decay = stage.decay;
  UNROLL
  for (int band = 0; band < kKeyBands; ++band) {
    const Patch extra = kHasExtra ? stage.extra.transposed(band, worker) : Patch();
    __syncwarp();
    stage.extra.store_transposed(band, worker, state.bands[band].left());
    state.bands[band] = extra.plus(decay, state.bands[band]);
  }
  UNROLL
  for (int i = 0; i < kTokenBands; ++i) state.write(stage.writes, i, updates[i].left());
  UNROLL
  for (int i = 0; i < kTokenBands; ++i) stage.values.store_transposed(i, worker, updates[i].left());
}

extern "C" __global__ void __launch_bounds__(kThreads) chunk_states(const ChunkArguments a) {
  const int keys = a.sizes.keys, width = a.sizes.width;
  const Strip strip = find_strip(a.sizes, kStripWidth);
  const ChunkOrder order(a, strip);
  const auto corner = [&](int step, int rows) { return order[step] * rows * width + strip.left; };

  const auto fetch = [&](Stage& stage, int step) {
    fetch_tile(stage.reads, a.reads + order[step] * kChunk * keys, keys, kChunk, keys);
    fetch_tile(stage.writes, a.writes + order[step] * kChunk * keys, keys, kChunk, keys);
    fetch_tile(stage.values, a.values + corner(step, kChunk), width, kChunk, strip.columns);
    if constexpr (kHasExtra) {
      fetch_tile(stage.extra, a.extra + corner(step, keys), width, keys, strip.columns);
    }
    if (mover_thread() == 0) copy_float(&stage.decay, a.decay + order[step]);
  };
  const auto drain = [&](Stage& stage, int step) {
    drain_tile(stage.values, a.updates + corner(step, kChunk), width, kChunk, strip.columns);
    drain_tile(stage.extra, a.states + corner(step, keys), width, keys, strip.columns);
  };
  run_pass<Stage>(a, strip, order.count, fetch, advance, drain);
}
