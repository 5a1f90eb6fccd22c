// What one position contributes for one head: its operands, its score and the score's derivatives.
//
// The pass by source subtracts a peak that the pass by target found, so both must get a score's
// very bits. Hence nothing here leaves it to the compiler whether to fuse a product into a sum.
#pragma once

#include "attention/arguments.cuh"

using KeyRow = cutlass::platform::conditional<kScore == kAdditive, Scalar, Row>::type;

INLINE float unfused_product(float x, float y) { return __fmul_rn(x, y); }
INLINE double unfused_product(double x, double y) { return __dmul_rn(x, y); }
INLINE float exponential(float x) { return __expf(x); }
INLINE double exponential(double x) { return exp(x); }

// One head of one position. Its rows are counted within the term.
struct Link {
  i64 position;
  RowNumber target, source, edge;
  int head;
  bool exists;  // or else it only pads a batch
};

struct Target {
  KeyRow query;
  Row d_out;
};

struct Source {
  KeyRow key;
  Row value;
};

struct Edge {
  Sum bias;
  Row features;
};

// Finds a lane's columns in a term's operands, or in their gradients.
struct Tensors {
  const Arguments& a;
  const Term& term;
  int column;
  i64 product_offset;  // from a position to its row of `products`

  INLINE Tensors(const Arguments& a, const Term& term, int column)
      : a(a),
        term(term),
        column(column),
        product_offset(kKeepsProducts ? term.first_product - a.ptr[a.type_ptr[term.type]] : 0) {}

  template <class Columns>
  INLINE T* by_head(T* matrix, RowNumber row, int head, int width) const {
    return row_of(matrix + head * width + Columns::offset(column), row, a.heads * width);
  }
  INLINE T* heads_first(T* matrix, RowNumber target, int head) const {
    return row_of(matrix + column, head * term.targets + target, a.value_width);
  }

  INLINE T* out(RowNumber target, int head) const {
    return kShared ? heads_first(term.out, target, head)
                   : by_head<Row>(term.out, target, head, a.value_width);
  }
  INLINE T* query(const Operands& of, RowNumber target, int head) const {
    return kShared && kScore == kDot ? heads_first(of.query, target, head)
                                     : by_head<KeyRow>(of.query, target, head, a.key_width);
  }
  INLINE T* key(const Operands& of, RowNumber source, int head) const {
    return by_head<KeyRow>(of.key, source, head, a.key_width);
  }
  INLINE T* value(const Operands& of, RowNumber source, int head) const {
    return kShared ? row_of(of.value + column, source, a.value_width)
                   : by_head<Row>(of.value, source, head, a.value_width);
  }
  INLINE T* edge(const Operands& of, const Link& link) const {
    return by_head<Row>(of.edge, link.edge, link.head, a.key_width);
  }
  INLINE Sum* bias(const Operands& of, const Link& link) const {
    return row_of(of.bias + link.head, link.edge, a.heads);
  }
  INLINE Summary* summary(RowNumber target, int head) const {
    return row_of(a.summaries + term.first_summary * a.heads + head, target, a.heads);
  }
  INLINE Sum* product(const Link& link) const {
    return a.products + (product_offset + link.position) * a.heads + link.head;
  }

  INLINE Target load_target(RowNumber row, int head, bool exists, bool with_d_out) const {
    return {KeyRow(query(term.given, row, head), a.key_width, column, exists),
            Row(out(row, head), a.value_width, column, exists && with_d_out)};
  }

  INLINE Source load_source(RowNumber row, int head, bool exists, bool with_value) const {
    const Row values(value(term.given, row, head), a.value_width, column, exists && with_value);
#if KEYLESS
    return {values, values};
#else
    return {KeyRow(key(term.given, row, head), a.key_width, column, exists), values};
#endif
  }

  INLINE Edge load_edge(const Link& link) const {
    return {load_or_zero(bias(term.given, link), kHasBias && link.exists),
            Row(edge(term.given, link), a.key_width, column, kHasEdge && link.exists)};
  }

  INLINE Row load_vector(int head, bool exists) const {
    return Row(by_head<Row>(term.given.vector, 0, head, a.key_width), a.key_width, column,
               kScore == kGatv2 && exists);
  }

  INLINE void prefetch_target(RowNumber row, int head) const {
    KeyRow::prefetch(query(term.given, row, head), a.key_width, column);
    Row::prefetch(out(row, head), a.value_width, column);
  }

  INLINE void prefetch_source(RowNumber row, int head) const {
    if (!kKeyless) KeyRow::prefetch(key(term.given, row, head), a.key_width, column);
    Row::prefetch(value(term.given, row, head), a.value_width, column);
  }
};

// What dropout multiplies a weight by. The random bits are SplitMix64's.
struct Dropout {
  const Arguments& a;
  u64 seed;

  INLINE explicit Dropout(const Arguments& a) : a(a), seed(kHasDropout ? *a.seed : 0) {}

  INLINE Sum apply(const Link& link, Sum value) const {
    if (!kHasDropout) return value;
    u64 z = seed + u64(link.position * a.heads + link.head + 1) * 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return unfused_product(value, i64((z ^ z >> 31) >> 32) >= a.drop_below ? a.kept_factor : 0);
  }
};

// The formulas. `i` counts a lane's columns.
struct Position {
  const Arguments& a;
  const Target& target;
  const Source& source;
  const Edge& edge;
  const Row& vector;

  static constexpr bool kEdgeInValue = kHasEdge && kScore == kDot;

  template <bool kAdds>
  static INLINE Sum plus(Sum x, Sum y) {
    return kAdds ? x + y : x;
  }

  // What the score's derivatives by the query and by the key have yet to be multiplied by.
  static INLINE Sum scale(const Arguments& a) { return kScore == kDot ? a.scale : 1; }

  INLINE Sum gate(Sum x) const { return x > 0 ? 1 : a.slope; }
  INLINE Sum leaky(Sum x) const { return unfused_product(x, gate(x)); }

  // What `leaky` is applied to.
  INLINE Sum inner(int i) const {
    const Sum ends = target.query[i] + source.key[i];
    return kScore == kAdditive ? plus<kHasBias>(ends, edge.bias)
                               : plus<kHasEdge>(ends, edge.features[i]);
  }

  // The whole warp must call this and `product`.
  INLINE Sum score() const { return score(target.query, source.key); }

  INLINE Sum score(const Scalar&, const Scalar&) const { return leaky(inner(0)); }

  INLINE Sum score(const Row& query, const Row& key) const {
    const Sum product = dot_product(a.key_width, [&](int number, Sum& sum) {
      const Vector q = query.vector(number), k = key.vector(number);
      const Vector e = edge.features.vector(number), w = vector.vector(number);
      UNROLL
      for (int i = 0; i < kLength; ++i) {
        sum = kScore == kDot
                  ? fma(Sum(q[i]), plus<kHasEdge>(Sum(k[i]), Sum(e[i])), sum)
                  : fma(Sum(w[i]), leaky(plus<kHasEdge>(Sum(q[i]) + Sum(k[i]), Sum(e[i]))), sum);
      }
    });
    return plus<kHasBias>(unfused_product(scale(a), product), edge.bias);
  }

  INLINE Sum by_query(int i) const {
    if (kScore == kDot) return plus<kHasEdge>(source.key[i], edge.features[i]);
    return kScore == kAdditive ? gate(inner(i)) : vector[i] * gate(inner(i));
  }
  INLINE Sum by_key(int i) const { return kScore == kDot ? target.query[i] : by_query(i); }
  INLINE Sum by_bias() const { return kScore == kAdditive ? by_query(0) : 1; }
  INLINE Sum by_vector(int i) const { return leaky(inner(i)); }

  INLINE Sum value(int i) const { return plus<kEdgeInValue>(source.value[i], edge.features[i]); }

  // <d_out, value>, which is the gradient of the weight after dropout.
  INLINE Sum product() const {
    return dot_product(a.value_width, [&](int number, Sum& sum) {
      const Vector d = target.d_out.vector(number), v = source.value.vector(number);
      const Vector e = edge.features.vector(number);
      UNROLL
      for (int i = 0; i < kLength; ++i) {
        sum = fma(Sum(d[i]), plus<kEdgeInValue>(Sum(v[i]), Sum(e[i])), sum);
      }
    });
  }
};
