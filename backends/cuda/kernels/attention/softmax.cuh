// What the two passes by target share: a softmax that takes its scores as they come.
#pragma once

#include "attention/walk.cuh"

// `totals` are sums with the weights exp(score - peak), and are scaled down when the peak rises.
template <class Totals>
struct OnlineSoftmax {
  // The lowest finite number, so that a score of -inf gets a weight of 0 and not NaN.
  Sum peak = sizeof(Sum) == 8 ? -0x1.fffffffffffffp1023 : -0x1.fffffep127;
  Sum total = 0;
  Totals totals;

  // Passes over a NaN, which spoils the total when it is added.
  INLINE void raise_peak(Sum score) {
    const Sum raised = fmax(peak, score), factor = exponential(peak - raised);
    peak = raised;
    total *= factor;
    totals.scale(factor);
  }

  INLINE void merge(const OnlineSoftmax& other) {
    raise_peak(other.peak);
    const Sum factor = exponential(other.peak - peak);
    total += factor * other.total;
    totals.add(factor, other.totals);
  }

  INLINE Sum inverse_total() const { return total == 0 ? 0 : 1 / total; }
};

struct TargetPass {
  struct Gathered {
    Source source;
    Edge edge;
  };

  Tensors tensors;
  Dropout dropout;
  Target target;
  Row vector;

  INLINE TargetPass(const Tensors& tensors, i64 row, int head, bool exists, bool with_d_out = false)
      : tensors(tensors),
        dropout(tensors.a),
        target(tensors.load_target(row, head, exists, with_d_out)),
        vector(tensors.load_vector(head, exists)) {}

  static INLINE Segments segments(const Arguments& a, const Term& term) {
    const i64 first = a.type_ptr[term.type];
    return {a.ptr + first, min(term.targets, a.type_ptr[term.type + 1] - first), term.targets};
  }

  INLINE Link link(i64 position, int head, bool exists) const {
    const Term& term = tensors.term;
    const RowNumber source = load_or_zero(tensors.a.index + position, exists) - term.first_source;
    const RowNumber edge =
        load_or_zero(tensors.a.order + position, exists && kHasEdgeRow) - term.first_edge;
    return {position, 0, source, edge, head, exists};
  }

  INLINE Gathered gather(const Link& link) const {
    return {tensors.load_source(link.source, link.head, link.exists, true),
            tensors.load_edge(link)};
  }

  INLINE void prefetch(const Link& link) const {
    if (link.exists) tensors.prefetch_source(link.source, link.head);
  }

  INLINE Position position(const Gathered& gathered) const {
    return {tensors.a, target, gathered.source, gathered.edge, vector};
  }

  // Adds a batch's weights to the total, and gives them. The peak rises once for all of them.
  template <class Totals>
  INLINE void weigh(OnlineSoftmax<Totals>& softmax, const Link* links, const Gathered* gathered,
                    Sum* weights) const {
    Sum scores[kInFlight], peak = softmax.peak;
    UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      scores[i] = position(gathered[i]).score();
      if (links[i].exists) peak = fmax(peak, scores[i]);
    }
    softmax.raise_peak(peak);
    UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      weights[i] = links[i].exists ? exponential(scores[i] - peak) : 0;
      softmax.total += weights[i];
    }
  }
};
