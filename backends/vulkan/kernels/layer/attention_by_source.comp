// The second pass of attention's gradients. It finds each weight again from its target's summary,
// and makes every gradient but d_query.
//
// A shared value's gradient is a sum over the heads, so its team takes them all. An additive score
// still has a key for each head, and then this pass runs twice: for d_value, and for the rest.
#version 460
#define GOES_BACK true
#include "layer/attention.glsl"

const bool MAKES_VALUES = !SHARED || ALL_HEADS, MAKES_REST = !(ALL_HEADS && SCORE == ADDITIVE);
const uint STATE = 2 * SLOTS;

vec4 state[STATE];
#define d_values(i) state[i]
#define d_keys(i) state[SLOTS + i]  // GATv2 has no key, and keeps d_vector there

uint first_target;

uint row_count() { return term.sources; }
Rows rows_of_pass() { return Rows(call.back_ptr, term.first_source, term.sources); }

Link link_of(uint source, uint head) { return Link(0, 0, source, 0, head); }

void start(uint source, uint head) {
  [[unroll]] for (uint i = 0; i < STATE; ++i) state[i] = vec4(0);
  first_target = offset_at(call.type_ptr, term.type);
  load_source(link_of(source, head), tile);
  load_vector(link_of(source, head), tile);
}

void add_head(Link link) {
  load_target(link, tile);
  load_edge(link, tile);
  if (ALL_HEADS && !KEYLESS) load_source(link, tile);
  const vec4 summary = load_quad(FLOAT32, term.summaries, by_head(link.target, link));
  const vec2 found = score_and_product(link);
  const float weight = exp(found.x - summary.x) * summary.y, share = kept_share(link);
  const float dropped = weight * share, d_score = weight * (share * found.y - summary.z);
  const float scaled = d_score * score_scale();

  // A target whose scores are all -inf adds nothing, whatever its operands.
  const bool counts = summary.y != 0;
  if (counts) {
    EACH_SLOT(i) {
      if (MAKES_VALUES) d_values(i) += dropped * d_out[i];
      if (KEYLESS) d_values(i) += scaled * by_key(i);
      else if (MAKES_REST) d_keys(i) += scaled * by_key(i);
      if (SCORE == GATV2) d_keys(i) += d_score * leaky(inner(i));
    }
  }
  if (MAKES_REST && is_given(term.d_bias) && leads()) {
    const float gradient = SCORE == ADDITIVE ? d_score * by_query(0).x : d_score;
    Floats(term.d_bias).at[by_head(link.edge, link)] = counts ? gradient : 0;
  }
  if (HAS_EDGE && is_given(term.d_edge)) {
    EACH_SLOT(i) {
      const vec4 gradient = scaled * by_key(i) + (SCORE == DOT ? dropped * d_out[i] : vec4(0));
      store_key(term.d_edge, by_head(link.edge, link), i, counts ? gradient : vec4(0));
    }
  }
}

void add(uint source, uint head, uint entry) {
  const uint target = index_at(call.back_index, call.index_words, entry) - first_target;
  const uint position = index_at(call.back_order, call.index_words, entry);
  if (target >= term.targets) return;  // the output may have fewer rows than the type has segments
  const uint end = ALL_HEADS ? call.heads : head + 1, edge_row = edge_at(position);
  for (uint own = head; own < end; ++own) add_head(Link(position, target, source, edge_row, own));
}

void merge(vec4 other[STATE]) {
  [[unroll]] for (uint i = 0; i < STATE; ++i) state[i] += other[i];
}

void finish(uint source, uint head) {
  const Link link = link_of(source, head);
  const uint row = by_head(source, link);
  EACH_SLOT(i) {
    if (MAKES_VALUES && is_given(term.d_value)) {
      store_slot(TYPE, term.d_value, value_row(link), call.value_width, i, d_values(i));
    }
    if (MAKES_REST && !KEYLESS) store_key(term.d_key, row, i, d_keys(i));
    if (SCORE == GATV2) store_slot(FLOAT32, term.d_vector, row, call.key_width, i, d_keys(i));
  }
}

#include "layer/attention_walk.glsl"
