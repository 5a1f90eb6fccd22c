// The gated delta scan's gradients on tensor cores. After `delta_prepare`:
// - `delta_replay` passes forwards, and keeps the errors and the state before each chunk;
// - `delta_rewind` passes backwards, gives the gradients of v and of the first state, and keeps
//   that of the state after each chunk;
// - `delta_finish` takes all chunks at once, and gives the rest.

#include "delta/delta_finish.cuh"
#include "delta/delta_pass.cuh"

struct PassArguments {
  DeltaArguments scan;  // going backwards, its v, out, initial and final are gradients
  T* states;
};

struct Stage {
  KeyTile q, k;
  ValueTile v;  // and then the result
  Tile<kKeys, kStripWidth> state;
  Prepared prepared;
};

INLINE void keep_and_decay(Stage& stage, WarpState& state, int worker) {
  UNROLL
  for (int band = 0; band < kKeyBands; ++band) {
    stage.state.store_transposed(band, worker, state.bands[band].left());
  }
  state.decay(stage.prepared.since_start[kChunk - 1]);
}

INLINE void replay(Stage& stage, WarpState& state, int worker) {
  Patch errors[kTokenBands], recalled[kTokenBands];
  if constexpr (kHasBeta) state.read(stage.k, recalled);
  keep_and_decay(stage, state, worker);
  find_errors(errors, recalled, stage.v, stage.prepared, worker);
  UNROLL
  for (int i = 0; i < kTokenBands; ++i) {
    state.write(stage.k, i, errors[i].times_columns(stage.prepared.until_end + i * kPatch).left());
  }
  store_results(stage.v, errors, worker);
}

// d_v = solver' (until_end * k dS + scores' d_out)
// dS  = since_start[last] * dS + q' (scale * since_start * d_out) - k' (since_start * d_v)
INLINE void rewind(Stage& stage, WarpState& state, int worker, float scale) {
  Prepared& prepared = stage.prepared;
  Patch d_out[kTokenBands], d_errors[kTokenBands], d_v[kTokenBands];
  state.read(stage.k, d_errors);
  keep_and_decay(stage, state, worker);
  UNROLL
  for (int j = kTokenBands - 1; j >= 0; --j) {
    d_out[j] = stage.v.transposed(j, worker);
    d_errors[j] = d_errors[j].times_columns(prepared.until_end + j * kPatch);
    UNROLL
    for (int i = j; i < kTokenBands; ++i) {
      d_errors[j].add_product(d_out[i].left(), prepared.scores(i, j).transposed());
    }
    const float* const decays = prepared.since_start + j * kPatch;
    state.write(stage.q, j, d_out[j].times_columns(decays).times(scale).left());
    if constexpr (kHasBeta) {
      UNROLL
      for (int i = j; i < kTokenBands; ++i) {
        d_v[j].add_product(d_errors[i].left(), prepared.solver(i, j).transposed());
      }
      state.write(stage.k, j, d_v[j].times_columns(decays).times(-1).left());
    }
  }
  store_results(stage.v, kHasBeta ? d_v : d_errors, worker);
}

template <bool Backwards, class Advance>
INLINE void pass_and_keep_states(const PassArguments& arguments, Advance advance) {
  const DeltaArguments& a = arguments.scan;
  const Strip strip = find_strip(a.sizes, kStripWidth);
  const Sequence sequence(a, strip);
  if (a.has_bad_ptr()) return fill_leftover(a);

  const int chunks = sequence.chunks(), keys = a.sizes.keys, width = a.sizes.width;
  const auto fetch = [&](Stage& stage, int step) {
    const int chunk = Backwards ? chunks - 1 - step : step;
    if constexpr (Backwards) sequence.fetch(stage.q, a.q, chunk);
    sequence.fetch(stage.k, a.k, chunk);
    sequence.fetch(stage.v, stage.prepared, chunk);
  };
  const auto drain = [&](Stage& stage, int step) {
    const int chunk = Backwards ? chunks - 1 - step : step;
    sequence.drain(stage.v, chunk);
    T* const to = arguments.states + sequence.task(chunk) * keys * width + strip.left;
    drain_tile(stage.state, to, width, keys, strip.columns);
  };
  run_pass<Stage>(a, strip, chunks, fetch, advance, drain);
}

extern "C" __global__ void __launch_bounds__(kThreads) delta_replay(const PassArguments a) {
  pass_and_keep_states<false>(a, replay);
}

extern "C" __global__ void __launch_bounds__(kThreads) delta_rewind(const PassArguments a) {
  const float scale = a.scan.scale;
  pass_and_keep_states<true>(
      a, [&](Stage& stage, WarpState& state, int worker) { rewind(stage, state, worker, scale); });
}
