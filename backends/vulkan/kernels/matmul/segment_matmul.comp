// The ragged product. A workgroup takes one piece of one segment, and WIDTH columns of the result.
// A piece has at most HEIGHT rows, unless the tier says otherwise. The workgroups that share one
// are neighbours, so its rows stay in cache.
#version 460
#include "common.glsl"
#include "matmul/product.glsl"

layout(push_constant) uniform Arguments {
  Address pieces;
  Address results, result_index;
  Address inputs, input_index;
  Address weights, bias;
  uint rows, k, n;
  uint first_group;
};

void main() {
  const uint group = first_group + gl_WorkGroupID.x, across = ceil_div(n, WIDTH);
  const Piece piece = piece_at(pieces, group / across);
  const uint left = group % across * WIDTH;
  // Rows past the piece do no harm, since their results are not stored.
  const uint readable = READS_WHOLE_TILES ? rows - piece.begin : piece.rows;

  Product product;
  product.a = block_of(inputs, input_index, piece.begin, readable, 0, k);
  product.b = B_TRANSPOSED ? block_of(weights, Address(0), piece.segment * n + left, n - left, 0, k)
                           : block_of(weights, Address(0), piece.segment * k, k, left, n);
  product.depth = k;
  product.bias = block_of(bias, Address(0), piece.segment, 1, left, n);
  product.result = block_of(results, result_index, piece.begin, piece.rows, left, n);
  product.is_partial = false;
  multiply(product);
}
