// Products, ragged or not. A workgroup takes one piece of one segment, and WIDTH of its columns.
#version 460
#include "layer/products.glsl"

struct Matmul {
  Address result, inputs, weights, bias, ptr, order;
  uint segments, rows, piece_rows, k, n, with_leftover;
  float leftover;
};
TABLE(Matmuls, Matmul);

void fill_leftover(Matmul own, Piece piece, uint left) {
  for (uint i = gl_LocalInvocationIndex; i < piece.rows * WIDTH; i += THREADS) {
    const uint row = row_at(own.order, piece.begin + i / WIDTH), column = left + i % WIDTH;
    if (column < own.n) store_element(TYPE, own.result, row * own.n + column, own.leftover);
  }
}

void main() {
  const Place place = find_place();
  const Matmul own = Matmuls(entries_at).at[place.entry];
  const uint k = own.k, n = own.n, across = ceil_div(n, WIDTH), left = place.group % across * WIDTH;
  const Segments segments = Segments(own.ptr, own.segments, own.rows, own.piece_rows);
  Piece piece;
  if (!find_piece(segments, own.with_leftover != 0, place.group / across, piece)) return;
  if (piece.rows == 0) return;
  if (piece.segment == own.segments) {
    fill_leftover(own, piece, left);
    return;
  }
  // Rows past the piece do no harm, since their results are not stored.
  const uint readable = READS_WHOLE_TILES ? own.rows - piece.begin : piece.rows;
  const Address none = Address(0);

  Product product;
  product.a = block_of(own.inputs, own.order, piece.begin, readable, 0, k);
  product.b = B_TRANSPOSED ? block_of(own.weights, none, piece.segment * n + left, n - left, 0, k)
                           : block_of(own.weights, none, piece.segment * k, k, left, n);
  product.depth = k;
  product.bias = block_of(own.bias, none, piece.segment, 1, left, n);
  product.result = block_of(own.result, own.order, piece.begin, piece.rows, left, n);
  product.is_partial = false;
  multiply(product);
}
