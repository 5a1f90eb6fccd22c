// The gated delta scan on tensor cores. `delta_prepare` takes all chunks at once, and then
// `delta_pass` takes each sequence's in turn, dividing the work as `chunk_pass.cuh` says:
//   u   = solver (v - since_start * k S), or v without beta
//   out = scale * since_start * q S + scores u
//   S   = since_start[last] * S + k' (until_end * u)
// No state but the last reaches global memory.

#include "chunk_pass.cuh"
#include "delta_prepare.cuh"

struct Stage {
  KeyTile q, k;
  ValueTile v;  // and then the output
  Prepared prepared;
};

// Every patch here is transposed: a row is a column of the state, and a column is a token.
INLINE void advance(Stage& stage, WarpState& state, int worker, float scale) {
  Prepared& prepared = stage.prepared;
  Patch updates[kTokenBands], recalled[kTokenBands], answers[kTokenBands];
  if constexpr (kHasBeta) state.read(stage.k, recalled);
  state.read(stage.q, answers);
  state.decay(prepared.since_start[kChunk - 1]);

  UNROLL
  for (int j = 0; j < kTokenBands; ++j) {
    const Patch values = stage.v.transposed(j, worker);
    if constexpr (kHasBeta) {
      const Patch decayed = recalled[j].times_columns(prepared.since_start + j * kPatch);
      const Left errors = values.plus(-1, decayed).left();
      UNROLL
      for (int i = j; i < kTokenBands; ++i) updates[i].add_product(errors, prepared.solver(i, j));
    } else {
      updates[j] = values;
    }
    answers[j] = answers[j].times_columns(prepared.since_start + j * kPatch);
    answers[j].for_each([&](float& value, int, int) { value *= scale; });
  }
  UNROLL
  for (int j = 0; j < kTokenBands; ++j) {
    const Left rounded = updates[j].left();
    UNROLL
    for (int i = j; i < kTokenBands; ++i) answers[i].add_product(rounded, prepared.scores(i, j));
    state.write(stage.k, j, updates[j].times_columns(prepared.until_end + j * kPatch).left());
  }
  __syncwarp();
  UNROLL
  for (int i = 0; i < kTokenBands; ++i) stage.v.store_transposed(i, worker, answers[i].left());
}

extern "C" __global__ void __launch_bounds__(kThreads) delta_pass(const DeltaArguments a) {
  const Strip strip = find_strip(a.sizes, kStripWidth);
  const i64 begin = a.ptr[strip.segment], length = a.ptr[strip.segment + 1] - begin;
  if (a.has_bad_ptr()) return fill_leftover(a);

  const i64 first_slot = (begin >> kChunkShift) + strip.segment;
  const i64 first_key = a.key_offset(begin, strip.head), first_value = a.value_offset(begin, strip);
  const auto rows = [&](i64 step) { return int(min(length - step * kChunk, i64(kChunk))); };
  const auto values = [&](i64 step) { return first_value + step * kChunk * a.value_pitch(); };

  const auto fetch = [&](Stage& stage, i64 step) {
    const i64 keys = first_key + step * kChunk * a.key_pitch();
    fetch_tile(stage.q, a.q + keys, a.key_pitch(), rows(step), a.sizes.keys);
    fetch_tile(stage.k, a.k + keys, a.key_pitch(), rows(step), a.sizes.keys);
    fetch_tile(stage.v, a.v + values(step), a.value_pitch(), rows(step), strip.columns);
    const i64 task = (first_slot + step) * a.sizes.heads + strip.head;
    const auto from = reinterpret_cast<Words*>(static_cast<Prepared*>(a.workspace) + task);
    share_among_movers<sizeof(Prepared) / kVectorBytes>([&](unsigned i) {
      copy_vector_or_zeros(reinterpret_cast<Words*>(&stage.prepared) + i, from + i, true);
    });
  };
  const auto drain = [&](Stage& stage, i64 step) {
    drain_tile(stage.v, a.out + values(step), a.value_pitch(), rows(step), strip.columns);
  };
  const float scale = a.scale;
  run_pass<Stage>(
      a, strip, ceil_div(length, kChunk), fetch,
      [&](Stage& stage, WarpState& state, int worker) { advance(stage, state, worker, scale); },
      drain);
}
