// The sums down the columns of each segment. An invocation takes one vector of columns.
//
// The phase PARTIALS sums each piece. The phase RESULTS adds the partials of the segments that have
// several, which the outer product may have left in its place.
#version 460
#define DENSE
#include "common.glsl"

layout(constant_id = 2) const bool QUADS = false;
layout(constant_id = 3) const uint INPUT_TYPE = FLOAT32;
#include "layer/tables.glsl"
#include "layer/pieces.glsl"

struct Columns {
  Address result, partials, inputs, ptr, order;
  uint segments, rows, piece_rows, width;
};
TABLE(AllColumns, Columns);

void main() {
  const Place place = find_place();
  const Columns own = AllColumns(entries_at).at[place.entry];
  const Segments segments = Segments(own.ptr, own.segments, own.rows, own.piece_rows);
  const uint element = task_at(place) * LENGTH;
  const uint number = element / own.width, column = element % own.width;
  vec4 sum = vec4(0);
  if (phase == PARTIALS) {
    Piece piece;
    if (!find_piece(segments, false, number, piece)) return;
    ADD_UP(sum, i, piece.begin, piece.begin + piece.rows,
           load_at(INPUT_TYPE, own.inputs, row_at(own.order, i) * own.width + column))
    if (piece.partial == NONE) store_at(TYPE, own.result, piece.segment * own.width + column, sum);
    else store_at(FLOAT32, own.partials, piece.partial * own.width + column, sum);
  } else if (number < own.segments) {
    const uint begin = start_of(segments, number), first = first_partial(segments, begin);
    const uint pieces = ceil_div(start_of(segments, number + 1) - begin, own.piece_rows);
    if (pieces <= 1) return;
    ADD_UP(sum, i, first, first + pieces, load_at(FLOAT32, own.partials, i * own.width + column))
    store_at(TYPE, own.result, element, sum);
  }
}
