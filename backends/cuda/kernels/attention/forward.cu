// Attention over edges, in one pass by target.
#include "attention/softmax.cuh"

struct Forward : TargetPass {
  using TargetPass::TargetPass;

  struct State : OnlineSoftmax<Sums<Row>> {
    INLINE void finish(const Tensors& tensors, i64 row, int head) const {
      const Sum inverse = inverse_total();
      Row::store(tensors.out(row, head), tensors.a.value_width, tensors.column,
                 [&](int i) { return totals[i] * inverse; });
    }
  };

  INLINE void add(State& state, const Link* links, const Gathered* gathered) const {
    Sum weights[kInFlight];
    weigh(state, links, gathered, weights);
    UNROLL
    for (int i = 0; i < kInFlight; ++i) {  // padding adds zeros with a weight of 0
      const Position own = position(gathered[i]);
      state.totals.add(dropout.apply(links[i], weights[i]), [&](int c) { return own.value(c); });
    }
  }
};

extern "C" __global__ __launch_bounds__(kThreads, MIN_BLOCKS) void attention_forward(
    const __grid_constant__ Arguments a) {
  take_turn();
  walk_rows<Forward>(a);
}

extern "C" __global__ __launch_bounds__(kThreads) void attention_forward_hubs(
    const __grid_constant__ Arguments a) {
  take_turn();
  merge_hubs<Forward>(a);
}
