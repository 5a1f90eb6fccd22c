// The gated delta scan on tensor cores. `delta_prepare` takes all chunks at once, and then
// `delta_pass` takes each sequence's in turn, dividing the work as `chunk_pass.cuh` says:
//   errors = solver (v - since_start * k S), or v without beta
//   out    = scale * since_start * q S + scores errors
//   S      = since_start[last] * S + k' (until_end * errors)
// No state but the last reaches global memory.

#include "delta/delta_pass.cuh"

struct Stage {
  KeyTile q, k;
  ValueTile v;  // and then the output
  Prepared prepared;
};

INLINE void advance(Stage& stage, WarpState& state, int worker, float scale) {
  Prepared& prepared = stage.prepared;
  Patch errors[kTokenBands], recalled[kTokenBands], answers[kTokenBands];
  if constexpr (kHasBeta) state.read(stage.k, recalled);
  state.read(stage.q, answers);
  state.decay(prepared.since_start[kChunk - 1]);
  find_errors(errors, recalled, stage.v, prepared, worker);
  UNROLL
  for (int i = 0; i < kTokenBands; ++i) {
    answers[i] = answers[i].times_columns(prepared.since_start + i * kPatch).times(scale);
    UNROLL
    for (int j = 0; j <= i; ++j) answers[i].add_product(errors[j].left(), prepared.scores(i, j));
    state.write(stage.k, i, errors[i].times_columns(prepared.until_end + i * kPatch).left());
  }
  store_results(stage.v, answers, worker);
}

extern "C" __global__ void __launch_bounds__(kThreads) delta_pass(const DeltaArguments a) {
  const Strip strip = find_strip(a.sizes, kStripWidth);
  const Sequence sequence(a, strip);
  if (a.has_bad_ptr()) return fill_leftover(a);

  const float scale = a.scale;
  run_pass<Stage>(
      a, strip, sequence.chunks(),
      [&](Stage& stage, int chunk) {
        sequence.fetch(stage.q, a.q, chunk), sequence.fetch(stage.k, a.k, chunk);
        sequence.fetch(stage.v, stage.prepared, chunk);
      },
      [&](Stage& stage, WarpState& state, int worker) { advance(stage, state, worker, scale); },
      [&](Stage& stage, int chunk) { sequence.drain(stage.v, chunk); });
}
