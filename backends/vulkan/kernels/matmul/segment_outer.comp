// The ragged outer product. A workgroup takes one piece of one segment and one tile of its K x N
// result. The pieces of a long segment leave float32 partials, which segment_sum adds in order.
#version 460
#include "common.glsl"
#include "matmul/product.glsl"

layout(push_constant) uniform Arguments {
  Address pieces, results, partials;
  Address inputs, input_index;
  Address grads, grad_index;
  uint k, n;
  uint first_group;
};

void main() {
  const uint group = first_group + gl_WorkGroupID.x;
  const uint across = ceil_div(n, WIDTH), tiles_per_piece = across * ceil_div(k, HEIGHT);
  const Piece piece = piece_at(pieces, group / tiles_per_piece);
  const uint top = group % tiles_per_piece / across * HEIGHT, left = group % across * WIDTH;

  Product product;
  product.a = block_of(inputs, input_index, piece.begin, piece.rows, top, k);
  product.b = block_of(grads, grad_index, piece.begin, piece.rows, left, n);
  product.depth = piece.rows;
  product.is_partial = piece.partial != NONE;
  const Address target = product.is_partial ? partials : results;
  const uint matrix = product.is_partial ? piece.partial : piece.segment;
  product.result = block_of(target, Address(0), matrix * k + top, k - top, left, n);
  multiply(product);
}
