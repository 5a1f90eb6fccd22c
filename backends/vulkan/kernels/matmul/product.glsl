// One workgroup's share of a matrix product: a HEIGHT x WIDTH tile, summed DEPTH terms at a time.
//
// An op describes its tile as a Product, and the tier that it is compiled for supplies `multiply`.

layout(constant_id = 2) const uint HEIGHT = 64;
layout(constant_id = 3) const uint WIDTH = 64;
layout(constant_id = 4) const uint DEPTH = 16;
layout(constant_id = 5) const bool A_TRANSPOSED = false;  // stored with the depth down its rows
layout(constant_id = 6) const bool B_TRANSPOSED = false;  // stored with the depth along its rows
layout(constant_id = 7) const bool INDEXED = false;       // whether any Block may have an index
layout(constant_id = 8) const bool HAS_BIAS = false;

// A part of a row-major matrix, as it is stored. What lies past its size reads as zero.
struct Block {
  Address data, index;
  uint pitch;
  uint top, left;
  uint rows, columns;
};

struct Product {
  Block a, b;
  uint depth;
  Block bias;  // one row
  Block result;
  bool is_partial;  // the result stays in float32
};

// From `left` to the end of the rows, which hold `width` elements before padding.
Block block_of(Address data, Address index, uint top, uint rows, uint left, uint width) {
  return Block(data, index, padded(width), top, left, rows, padded(width) - left);
}

bool contains(Block block, uint row, uint column) {
  return row < block.rows && column < block.columns;
}

uint offset_of(Block block, uint row, uint column) {
  const uint stored_row = INDEXED ? row_at(block.index, block.top + row) : block.top + row;
  return stored_row * block.pitch + block.left + column;
}

#ifdef DENSE
// Element by element, for rows that are not whole quads.
vec4 load_loosely(Block block, uint row, uint column) {
  vec4 values = vec4(0);
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    if (contains(block, row, column + i)) {
      values[i] = load_element(TYPE, block.data, offset_of(block, row, column + i));
    }
  }
  return values;
}

void store_loosely(Product product, uint row, uint column, vec4 values) {
  const uint type = product.is_partial ? FLOAT32 : TYPE;
  const uint start = offset_of(product.result, row, column);
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    if (contains(product.result, row, column + i)) {
      store_element(type, product.result.data, start + i, values[i]);
    }
  }
}
#endif

vec4 bias_quad(Product product, uint column) {
#ifdef DENSE
  if (!QUADS) return load_loosely(product.bias, 0, column);
#endif
  return load_quad(TYPE, product.bias.data, offset_of(product.bias, 0, column) / 4);
}

#if defined(TIER_COOPMAT2)
#include "matmul/tier_coopmat2.glsl"
#elif defined(TIER_COOPMAT)
#include "matmul/tier_coopmat.glsl"
#else
#include "matmul/tier_tiled.glsl"
#endif
