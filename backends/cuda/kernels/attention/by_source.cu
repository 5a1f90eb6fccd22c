// The second pass of attention's gradients. It finds each weight again from its target's Summary,
// and makes every gradient but d_query.
//
// A shared value's gradient is a sum over the heads, so its team takes them all. An additive score
// still has a key for each head, and then this pass runs twice: for d_value, and for the rest.
#include "attention/walk.cuh"

constexpr bool kMakesValues = !kShared || kAllHeads;
constexpr bool kMakesRest = !(kKeepsProducts && kAllHeads);
constexpr bool kMakesKeys = kMakesRest && !kKeyless;

// A gradient that is not made takes one word.
using ValueColumns = cutlass::platform::conditional<kMakesValues, Row, Scalar>::type;
using KeyColumns = cutlass::platform::conditional<kMakesKeys, KeyRow, Scalar>::type;

struct BySource {
  struct State {
    Sums<ValueColumns> d_value;
    Sums<KeyColumns> d_key;

    INLINE void merge(const State& other) {
      d_value.add(1, other.d_value);
      d_key.add(1, other.d_key);
    }

    INLINE void finish(const Tensors& tensors, i64 row, int head) const {
      const Operands& grads = tensors.term.grads;
      if (kMakesValues && grads.value) {
        ValueColumns::store(tensors.value(grads, row, head), tensors.a.value_width, tensors.column,
                            [&](int i) { return d_value[i]; });
      }
      if (kMakesKeys) {
        KeyColumns::store(tensors.key(grads, row, head), tensors.a.key_width, tensors.column,
                          [&](int i) { return d_key[i]; });
      }
    }
  };

  struct Gathered {
    Target target;
    Edge edge;
    Summary summary;
    KeyRow key;   // if the team takes all heads, and each has its own
    Sum product;  // if the pass by target has kept it
  };

  Tensors tensors;
  Dropout dropout;
  RowNumber row, first_target;
  Source source;
  Row vector;
  Sums<Row> d_vector;

  INLINE BySource(const Tensors& tensors, i64 row, int head, bool exists)
      : tensors(tensors),
        dropout(tensors.a),
        row(row),
        first_target(tensors.a.type_ptr[tensors.term.type]),
        source(tensors.load_source(row, head, exists, !kKeepsProducts)),
        vector(tensors.load_vector(head, exists)) {}

  static INLINE Segments segments(const Arguments& a, const Term& term) {
    return {a.back_ptr + term.first_source, term.sources, term.sources};
  }

  INLINE Link link(i64 entry, int head, bool exists) const {
    const Arguments& a = tensors.a;
    const Term& term = tensors.term;
    const RowNumber target = load_or_zero(a.back_index + entry, exists) - first_target;
    const RowNumber position = load_or_zero(a.back_order + entry, exists);
    const RowNumber edge =
        load_or_zero(a.order + position, exists && kHasEdgeRow) - term.first_edge;
    // The output may have fewer rows than the type has segments.
    return {i64(position), target, row, edge, head, exists && target < term.targets};
  }

  INLINE Gathered gather(const Link& link) const {
    return {tensors.load_target(link.target, link.head, link.exists, kMakesValues),
            tensors.load_edge(link),
            load_or_zero(tensors.summary(link.target, link.head), link.exists),
            tensors.load_source(link.source, link.head, link.exists && !kMakesRest, false).key,
            kKeepsProducts ? load_or_zero(tensors.product(link), link.exists) : 0};
  }

  INLINE void prefetch(const Link& link) const {
    if (link.exists) tensors.prefetch_target(link.target, link.head);
  }

  INLINE void add(State& state, const Link* links, const Gathered* gathered) {
    Sum scores[kInFlight], products[kInFlight];
    UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const Source head = {kMakesRest ? source.key : gathered[i].key, source.value};
      const Position own = {tensors.a, gathered[i].target, head, gathered[i].edge, vector};
      scores[i] = own.score();
      products[i] = kKeepsProducts ? gathered[i].product : own.product();
    }
    UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      add_position(state, links[i], gathered[i], scores[i], products[i]);
    }
  }

  INLINE void add_position(State& state, const Link& link, const Gathered& gathered, Sum score,
                           Sum product) {
    const Position own = {tensors.a, gathered.target, source, gathered.edge, vector};
    const Summary& summary = gathered.summary;
    const Sum weight = exponential(score - summary.peak) * summary.inverse_total;
    const Sum dropped = dropout.apply(link, weight);
    const Sum d_score = weight * (dropout.apply(link, product) - summary.delta);
    const Sum scaled = d_score * Position::scale(tensors.a);
    const auto d_out = [&](int i) { return gathered.target.d_out[i]; };
    const auto by_key = [&](int i) { return own.by_key(i); };

    // Padding adds nothing. Nor does a target whose scores are all -inf, whatever its operands.
    const bool counts = summary.inverse_total != 0;
    if (counts) {
      if (kMakesValues) state.d_value.add(dropped, d_out);
      if (kKeyless) state.d_value.add(scaled, by_key);
      if (kMakesKeys) state.d_key.add(scaled, by_key);
      if (kScore == kGatv2) d_vector.add(d_score, [&](int i) { return own.by_vector(i); });
    }

    if (!link.exists) return;
    const Operands& grads = tensors.term.grads;
    if (kHasBias && kMakesRest && grads.bias && tensors.column == 0) {
      *tensors.bias(grads, link) = counts ? d_score * own.by_bias() : 0;
    }
    if (kHasEdge && grads.edge) {
      Row::store(tensors.edge(grads, link), tensors.a.key_width, tensors.column, [&](int i) {
        const Sum sum = scaled * by_key(i);
        return !counts ? 0 : Position::kEdgeInValue ? sum + dropped * d_out(i) : sum;
      });
    }
  }
};

// Adds up d_vector over the block's rows, and leaves that for `attention_d_vector`.
INLINE void store_share(const Arguments& a, const Sums<Row>& d_vector) {
  __shared__ Sum sums[kLength][kThreads];
  const Place place(a);
  UNROLL
  for (int slot = 0; slot < kSlots; ++slot) {
    if (slot > 0) __syncthreads();
    UNROLL
    for (int i = 0; i < kLength; ++i) sums[i][threadIdx.x] = d_vector[slot * kLength + i];
    __syncthreads();
    const int column = place.column + slot * kSlotColumns;
    if (place.is_idle || column >= a.key_width) continue;
    NO_UNROLL
    for (int i = place.row; i < kLength; i += a.block_rows) {
      Sum sum = 0;
      for (int row = 0; row < a.block_rows; ++row) {
        sum += sums[i][row * a.block_heads * kLanes + place.thread];
      }
      a.shares[i64(place.head * a.key_width + column + i) * a.blocks + blockIdx.x] = sum;
    }
  }
}

extern "C" __global__ __launch_bounds__(kThreads, MIN_BLOCKS) void attention_by_source(
    const __grid_constant__ Arguments a) {
  take_turn();
  const BySource pass = walk_rows<BySource>(a);
  if (kScore == kGatv2) store_share(a, pass.d_vector);
}

extern "C" __global__ __launch_bounds__(kThreads) void attention_by_source_hubs(
    const __grid_constant__ Arguments a) {
  take_turn();
  merge_hubs<BySource>(a);
}

// A block adds up the shares of one column. The grid's depth counts the terms.
extern "C" __global__ __launch_bounds__(kThreads) void attention_d_vector(
    const __grid_constant__ Arguments a) {
  take_turn();
  constexpr int kBatch = 16;
  __shared__ Sum sums[kThreads];
  const Term& term = a.terms[blockIdx.y];
  const i64 end = blockIdx.y + 1 < a.term_count ? a.terms[blockIdx.y + 1].first_block : a.blocks;
  const Sum* shares = a.shares + i64(blockIdx.x) * a.blocks;
  Sum sum = 0;
  for (i64 first = term.first_block + threadIdx.x; first < end; first += kBatch * kThreads) {
    Sum batch = 0;
    UNROLL
    for (int i = 0; i < kBatch; ++i) {
      batch += first + i * kThreads < end ? shares[first + i * kThreads] : 0;
    }
    sum += batch;
  }
  for (int half = kThreads / 2; half > 0; half /= 2) {
    if (threadIdx.x < 2 * half) sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x < half) sum += sums[threadIdx.x + half];
  }
  if (threadIdx.x == 0) term.grads.vector[blockIdx.x] = T(sum);
}
