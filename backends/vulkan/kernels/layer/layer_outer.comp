// Outer products, ragged or not. A workgroup takes one piece of one segment, and one tile of its
// K x N result. The pieces of a long segment leave partials, which layer_columns adds.
#version 460
#include "layer/products.glsl"

struct Outer {
  Address result, partials, inputs, grads, ptr, order;
  uint segments, rows, piece_rows, k, n;
};
TABLE(Outers, Outer);

void main() {
  const Place place = find_place();
  const Outer own = Outers(entries_at).at[place.entry];
  const uint k = own.k, n = own.n, across = ceil_div(n, WIDTH);
  const uint tiles_per_piece = across * ceil_div(k, HEIGHT), tile = place.group % tiles_per_piece;
  const uint top = tile / across * HEIGHT, left = tile % across * WIDTH;
  const Segments segments = Segments(own.ptr, own.segments, own.rows, own.piece_rows);
  Piece piece;
  if (!find_piece(segments, false, place.group / tiles_per_piece, piece)) return;

  Product product;
  product.a = block_of(own.inputs, own.order, piece.begin, piece.rows, top, k);
  product.b = block_of(own.grads, own.order, piece.begin, piece.rows, left, n);
  product.depth = piece.rows;
  product.is_partial = piece.partial != NONE;
  const Address target = product.is_partial ? own.partials : own.result;
  const uint matrix = product.is_partial ? piece.partial : piece.segment;
  product.result = block_of(target, Address(0), matrix * k + top, k - top, left, n);
  multiply(product);
}
