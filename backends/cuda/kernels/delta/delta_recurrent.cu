// The gated delta scan, token by token. A block keeps its strip of the state in registers from a
// sequence's first token to its last.

#include "delta/lane_state.cuh"

constexpr bool kHasBeta = HAS_BETA;

struct alignas(kVectorBytes) Tokens {
  Sum q[kRows][kKeys], k[kRows][kKeys], v[kRows][kStripWidth];
  Sum decay[kRows], beta[kRows];
};

// A decay near 1 is applied very many times, so its last bit matters.
INLINE Sum decay_of(Sum g) { return g > Sum(-0.25) ? 1 + expm1(g) : exp(g); }

extern "C" __global__ void __launch_bounds__(kThreads) delta_recurrent(const DeltaArguments a) {
  __shared__ Tokens tokens;
  const Sizes& sizes = a.sizes;
  const Strip strip = find_strip(sizes, kStripWidth);
  const i64 begin = a.ptr[strip.segment], end = a.ptr[strip.segment + 1];
  if (a.has_bad_ptr()) return fill_leftover(a);

  IncomingRows<kKeys> q, k;
  IncomingRows<kStripWidth> v;
  Sum g = 0, beta = 0;
  const i64 key_offset = a.key_offset(0, strip.head);
  const auto rows_from = [&](i64 first) { return int(min(end - first, i64(kRows))); };
  const auto fetch = [&](i64 first) {
    const int rows = rows_from(first);
    q.fetch(a.q + key_offset + first * a.key_pitch(), a.key_pitch(), rows, sizes.keys);
    k.fetch(a.k + key_offset + first * a.key_pitch(), a.key_pitch(), rows, sizes.keys);
    v.fetch(a.v + a.value_offset(first, strip), a.value_pitch(), rows, strip.columns);
    if (threadIdx.x < rows) {
      const i64 at = (first + threadIdx.x) * sizes.heads + strip.head;
      g = a.g[at];
      if constexpr (kHasBeta) beta = a.beta[at];
    }
  };

  fetch(begin);
  LaneState state;
  if (a.initial) state.load(a.initial + strip.state, sizes, strip);
  const Sum scale = a.scale;
  const int outputs = place_in_team() == 0 ? strip.columns - own_column() : 0;
  const bool is_whole = has_whole_runs(a.out, sizes.width);
  T* out = a.out + a.value_offset(begin, strip) + own_column();

  for (i64 first = begin; first < end; first += kRows) {
    __syncthreads();
    q.publish(tokens.q), k.publish(tokens.k), v.publish(tokens.v);
    if (threadIdx.x < kRows) {
      tokens.decay[threadIdx.x] = decay_of(g), tokens.beta[threadIdx.x] = beta;
    }
    __syncthreads();
    if (first + kRows < end) fetch(first + kRows);

    const int rows = rows_from(first);
    NO_UNROLL
    for (int row = 0; row < rows; ++row, out += a.value_pitch()) {
      const OwnKeys key(tokens.k[row]), query(tokens.q[row]);
      const Sum decay = tokens.decay[row];
      Run<Sum> update = own_values(tokens.v[row]);
      if constexpr (kHasBeta) {
        const Run<Sum> recalled = state.read(key);
        UNROLL
        for (int c = 0; c < kColumns; ++c) {
          update.at[c] = tokens.beta[row] * (update.at[c] - decay * recalled.at[c]);
        }
      }
      state.write(key, update, decay);
      Run<Sum> answer = state.read(query);
      UNROLL
      for (int c = 0; c < kColumns; ++c) answer.at[c] *= scale;
      store_run(out, answer, outputs, is_whole);
    }
  }
  state.store(a.final + strip.state, sizes, strip);
}
