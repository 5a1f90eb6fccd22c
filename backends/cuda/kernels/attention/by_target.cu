// The first pass of attention's gradients. It makes d_query and each target's Summary.
//
// With weights p, their gradients dp and delta = sum(p * dp), a score's gradient is
// p * (dp - delta). So with g for the score's derivative by the query,
//   d_query = sum(p * dp * g) - delta * sum(p * g),
// and one pass finds all three sums.
#include "attention/softmax.cuh"

struct QueryTotals {
  Sum dp = 0;
  Sums<KeyRow> dp_g, g;

  INLINE void scale(Sum factor) {
    dp *= factor;
    dp_g.scale(factor);
    g.scale(factor);
  }

  INLINE void add(Sum weight, const QueryTotals& other) {
    dp += weight * other.dp;
    dp_g.add(weight, other.dp_g);
    g.add(weight, other.g);
  }
};

struct ByTarget : TargetPass {
  INLINE ByTarget(const Tensors& tensors, i64 row, int head, bool exists)
      : TargetPass(tensors, row, head, exists, true) {}

  struct State : OnlineSoftmax<QueryTotals> {
    INLINE void finish(const Tensors& tensors, i64 row, int head) const {
      const Sum inverse = inverse_total(), delta = totals.dp * inverse;
      const Sum factor = inverse * Position::scale(tensors.a);
      if (tensors.column == 0) *tensors.summary(row, head) = {peak, inverse, delta, 0};
      // Unfused, the difference is exactly 0 for a target with one position.
      KeyRow::store(tensors.query(tensors.term.grads, row, head), tensors.a.key_width,
                    tensors.column, [&](int i) {
                      const Sum sum = totals.dp_g[i] - unfused_product(delta, totals.g[i]);
                      return total == 0 ? 0 : factor * sum;
                    });
    }
  };

  INLINE void add(State& state, const Link* links, const Gathered* gathered) const {
    Sum products[kInFlight], weights[kInFlight];
    UNROLL
    for (int i = 0; i < kInFlight; ++i) products[i] = position(gathered[i]).product();
    weigh(state, links, gathered, weights);
    UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (!links[i].exists) continue;
      if (kKeepsProducts && tensors.column == 0) *tensors.product(links[i]) = products[i];
      const Sum weighted = weights[i] * dropout.apply(links[i], products[i]);
      const Position own = position(gathered[i]);
      const auto g = [&](int c) { return own.by_query(c); };
      state.totals.dp += weighted;
      state.totals.dp_g.add(weighted, g);
      state.totals.g.add(weights[i], g);
    }
  }
};

extern "C" __global__ __launch_bounds__(kThreads, MIN_BLOCKS) void attention_by_target(
    const __grid_constant__ Arguments a) {
  take_turn();
  walk_rows<ByTarget>(a);
}

extern "C" __global__ __launch_bounds__(kThreads) void attention_by_target_hubs(
    const __grid_constant__ Arguments a) {
  take_turn();
  merge_hubs<ByTarget>(a);
}
