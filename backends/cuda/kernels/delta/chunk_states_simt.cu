// The pass over a sequence's chunks, in plain arithmetic. A block keeps two strips in registers:
// the state, which each row of a chunk reads, and the sum of what the rows write.

#include "delta/lane_state.cuh"

struct alignas(kVectorBytes) Rows {
  Sum reads[kRows][kKeys], writes[kRows][kKeys], values[kRows][kStripWidth];
};

extern "C" __global__ void __launch_bounds__(kThreads) chunk_states(const ChunkArguments a) {
  __shared__ Rows rows;
  const Sizes& sizes = a.sizes;
  const Strip strip = find_strip(sizes, kStripWidth);
  const ChunkOrder order(a, strip);

  IncomingRows<kKeys> reads, writes;
  IncomingRows<kStripWidth> values;
  const auto fetch = [&](i64 step, int row) {
    const i64 first = order[step] * a.chunk_rows + row;
    reads.fetch(a.reads + first * sizes.keys, sizes.keys, kRows, sizes.keys);
    writes.fetch(a.writes + first * sizes.keys, sizes.keys, kRows, sizes.keys);
    values.fetch(a.values + first * sizes.width + strip.left, sizes.width, kRows, strip.columns);
  };

  if (order.count > 0) fetch(0, 0);
  LaneState state;
  if (a.initial) state.load(a.initial + strip.state, sizes, strip);
  const int outputs = place_in_team() == 0 ? strip.columns - own_column() : 0;
  const bool is_whole = has_whole_runs(a.updates, sizes.width);

  for (i64 step = 0; step < order.count; ++step) {
    const i64 chunk = order[step], corner = chunk * sizes.keys * sizes.width + strip.left;
    const Sum decay = a.decay[chunk];
    LaneState written;
    if (a.extra) written.load(a.extra + corner, sizes, strip);
    state.store(a.states + corner, sizes, strip);
    T* to = a.updates + chunk * a.chunk_rows * sizes.width + strip.left + own_column();

    for (int next = kRows; next <= a.chunk_rows; next += kRows) {
      __syncthreads();
      reads.publish(rows.reads), writes.publish(rows.writes), values.publish(rows.values);
      __syncthreads();
      const bool is_last = next == a.chunk_rows;
      if (step + is_last < order.count) fetch(step + is_last, is_last ? 0 : next);
#pragma unroll 2
      for (int row = 0; row < kRows; ++row, to += sizes.width) {
        const Run<Sum> value = own_values(rows.values[row]);
        Run<Sum> update = state.read(OwnKeys(rows.reads[row]));
        UNROLL
        for (int c = 0; c < kColumns; ++c) update.at[c] += value.at[c];
        written.write(OwnKeys(rows.writes[row]), update);
        store_run(to, update, outputs, is_whole);
      }
    }
    state.decay_and_add(decay, written);
  }
  state.store(a.final + strip.state, sizes, strip);
}
