// From [A, B, C] to [B, A, C]. An invocation takes one vector of the result.
#version 460
#define DENSE
#include "common.glsl"

layout(constant_id = 2) const bool QUADS = false;
#include "layer/tables.glsl"

struct Move {
  Address result, inputs;
  uint a, b, c;
};
TABLE(Moves, Move);

void main() {
  const Place place = find_place();
  const Move move = Moves(entries_at).at[place.entry];
  const uint element = task_at(place) * LENGTH, row = element / move.c;
  if (row >= move.a * move.b) return;
  const uint source = (row % move.a * move.b + row / move.a) * move.c + element % move.c;
  store_at(TYPE, move.result, element, load_at(TYPE, move.inputs, source));
}
