// What one position of attention contributes for one head: its operands, and its score.
//
// A team of LANES neighbours in a subgroup takes one head, and each lane SLOTS vectors of it. A
// wider head is cut into tiles, each with a team of its own, which all work out the whole score.
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_KHR_shader_subgroup_shuffle : require
#define DENSE
#include "common.glsl"

const uint DOT = 0, ADDITIVE = 1, GATV2 = 2;

layout(constant_id = 2) const bool QUADS = false;
layout(constant_id = 3) const uint CHUNK = 128;
layout(constant_id = 4) const uint SUBGROUP_SIZE = 32;
layout(constant_id = 5) const uint LANES = 4;
layout(constant_id = 6) const uint SLOTS = 2;
layout(constant_id = 7) const bool IS_TILED = false;
layout(constant_id = 8) const uint SCORE = DOT;
layout(constant_id = 9) const bool KEYLESS = false;
layout(constant_id = 10) const bool SHARED = false;
layout(constant_id = 11) const bool HAS_EDGE = false;
layout(constant_id = 12) const bool ALL_HEADS = false;  // a team takes every head of its row
#include "layer/tables.glsl"
#include "layer/splits.glsl"

const uint TILE_WIDTH = LANES * SLOTS * LENGTH;

#define EACH_SLOT(i) [[unroll]] for (uint i = 0; i < SLOTS; ++i)

struct Attention {
  Address ptr, index, order, type_ptr, back_ptr, back_index, back_order, seed;
  uint index_words, heads, key_width, value_width, tiles, drop_below;
  float kept_factor, scale, slope;
};
TABLE(Attentions, Attention);

struct Term {
  Address result;  // or its gradient
  Address query, key, value, vector, bias, edge;
  Address d_query, d_key, d_value, d_vector, d_bias, d_edge;  // d_vector has a row for each source
  Address partials, summaries;
  uint targets, sources, type, first_source, first_edge, splits;
};
TABLE(Terms, Term);

// One head of one position. Its rows are counted within the term.
struct Link {
  uint position, target, source, edge, head;
};

Attention call;
Term term;
uint lane, tile;

// The lane's part of the operands. An additive score's query and key are one number each.
vec4 query[SLOTS], key[SLOTS], value[SLOTS], d_out[SLOTS], edge[SLOTS], vector[SLOTS];
float bias;

uint column_of(uint of_tile, uint slot) {
  return of_tile * TILE_WIDTH + (slot * LANES + lane) * LENGTH;
}

// Zeros past the head's end. There is no branch, which could part the team before a shuffle.
vec4 load_slot(Address data, uint row, uint width, uint column) {
  const vec4 values = load_at(TYPE, data, row * width + min(column, width - LENGTH));
  return mix(vec4(0), values, bvec4(column < width));
}

void store_slot(uint type, Address data, uint row, uint width, uint slot, vec4 values) {
  const uint column = column_of(tile, slot);
  if (column < width) store_at(type, data, row * width + column, values);
}

// A query, a key, or a gradient of one.
vec4 load_key(Address data, uint row, uint column) {
  if (SCORE == ADDITIVE) return vec4(load_element(TYPE, data, row), 0, 0, 0);
  return load_slot(data, row, call.key_width, column);
}

bool leads() { return lane == 0 && tile == 0; }

void store_key(Address data, uint row, uint slot, vec4 values) {
  if (SCORE != ADDITIVE) store_slot(TYPE, data, row, call.key_width, slot, values);
  else if (leads() && slot == 0) store_element(TYPE, data, row, values.x);
}

// Where a head lies, in units of its width.
uint by_head(uint row, Link link) { return row * call.heads + link.head; }
uint result_row(Link link) {
  return SHARED ? link.head * term.targets + link.target : by_head(link.target, link);
}
uint query_row(Link link) { return SCORE == DOT ? result_row(link) : by_head(link.target, link); }
uint value_row(Link link) { return SHARED ? link.source : by_head(link.source, link); }

uint edge_at(uint position) {
  if (!HAS_EDGE && !is_given(term.bias)) return 0;
  return index_at(call.order, call.index_words, position) - term.first_edge;
}

void load_target(Link link, uint of_tile) {
  EACH_SLOT(i) {
    const uint column = column_of(of_tile, i);
    query[i] = load_key(term.query, query_row(link), column);
    if (GOES_BACK) d_out[i] = load_slot(term.result, result_row(link), call.value_width, column);
  }
}

void load_source(Link link, uint of_tile) {
  EACH_SLOT(i) {
    const uint column = column_of(of_tile, i);
    value[i] = load_slot(term.value, value_row(link), call.value_width, column);
    key[i] = KEYLESS ? value[i] : load_key(term.key, by_head(link.source, link), column);
  }
}

void load_edge(Link link, uint of_tile) {
  bias = is_given(term.bias) ? Floats(term.bias).at[by_head(link.edge, link)] : 0;
  if (!HAS_EDGE) return;
  EACH_SLOT(i) edge[i] = load_key(term.edge, by_head(link.edge, link), column_of(of_tile, i));
}

void load_vector(Link link, uint of_tile) {
  if (SCORE != GATV2) return;
  EACH_SLOT(i) vector[i] = load_key(term.vector, link.head, column_of(of_tile, i));
}

void load_all(Link link, uint of_tile) {
  load_target(link, of_tile);
  load_source(link, of_tile);
  load_edge(link, of_tile);
  load_vector(link, of_tile);
}

// The pass by source subtracts a peak that the pass by target found, so both must get a score's
// very bits. Hence all that leads to one is `precise`.
vec4 gate(vec4 x) { return mix(vec4(call.slope), vec4(1), greaterThan(x, vec4(0))); }

vec4 leaky(vec4 x) {
  precise vec4 product = x * gate(x);
  return product;
}

// What `leaky` is applied to.
vec4 inner(uint i) {
  precise vec4 sum = query[i] + key[i];
  if (SCORE == ADDITIVE) sum.x += bias;
  if (HAS_EDGE) sum += edge[i];
  return sum;
}

vec4 key_of(uint i) { return HAS_EDGE ? key[i] + edge[i] : key[i]; }
vec4 value_of(uint i) { return HAS_EDGE && SCORE == DOT ? value[i] + edge[i] : value[i]; }

float total_of(vec4 parts) {
  precise float sum = QUADS ? (parts.x + parts.y) + (parts.z + parts.w) : parts.x;
  [[unroll]] for (uint step = 1; step < LANES; step *= 2) sum += subgroupShuffleXor(sum, step);
  return sum;
}

void add_slots(inout vec4 scores, inout vec4 products) {
  EACH_SLOT(i) {
    precise vec4 sum = scores;
    if (SCORE == DOT) sum = fma(query[i], key_of(i), sum);
    if (SCORE == GATV2) sum = fma(vector[i], leaky(inner(i)), sum);
    scores = sum;
    if (GOES_BACK) products = fma(d_out[i], value_of(i), products);
  }
}

// The score, and <d_out, value>, which is the gradient of the weight after dropout. The operands of
// the team's own tile must be loaded, and are so afterwards.
vec2 score_and_product(Link link) {
  vec4 scores = vec4(0), products = vec4(0);
  if (IS_TILED && (SCORE != ADDITIVE || GOES_BACK)) {
    const uint tiles = ceil_div(max(call.key_width, call.value_width), TILE_WIDTH);
    for (uint other = 0; other < tiles; ++other) {
      load_all(link, other);
      add_slots(scores, products);
    }
    load_all(link, tile);
  } else {
    add_slots(scores, products);
  }
  precise float score;
  if (SCORE == ADDITIVE) score = leaky(inner(0)).x;
  else score = (SCORE == DOT ? call.scale : 1) * total_of(scores) + bias;
  return vec2(score, GOES_BACK ? total_of(products) : 0);
}

// The score's derivatives, but for the factor `score_scale`.
float score_scale() { return SCORE == DOT ? call.scale : 1; }

vec4 by_query(uint i) {
  if (SCORE == DOT) return key_of(i);
  return SCORE == ADDITIVE ? gate(inner(i)) : vector[i] * gate(inner(i));
}

vec4 by_key(uint i) { return SCORE == DOT ? query[i] : by_query(i); }

// Not every device has 64-bit integers, so these are pairs with the lower half first.
uvec2 times(uvec2 a, uvec2 b) {
  uint high, low;
  umulExtended(a.x, b.x, high, low);
  return uvec2(low, high + a.x * b.y + a.y * b.x);
}

uvec2 plus(uvec2 a, uvec2 b) {
  uint carry;
  const uint low = uaddCarry(a.x, b.x, carry);
  return uvec2(low, a.y + b.y + carry);
}

uvec2 mixed(uvec2 z, uint bits) { return z ^ uvec2(z.x >> bits | z.y << 32 - bits, z.y >> bits); }

// What dropout multiplies a weight by. The random bits are SplitMix64's.
float kept_share(Link link) {
  if (!is_given(call.seed)) return 1;
  uvec2 z = plus(times(uvec2(link.position, 0), uvec2(call.heads, 0)), uvec2(link.head + 1, 0));
  z = plus(Bytes8(call.seed).at[0], times(z, uvec2(0x7F4A7C15u, 0x9E3779B9u)));
  z = times(mixed(z, 30), uvec2(0x1CE4E5B9u, 0xBF58476Du));
  z = times(mixed(z, 27), uvec2(0x133111EBu, 0x94D049BBu));
  return mixed(z, 31).y >= call.drop_below ? call.kept_factor : 0;
}
