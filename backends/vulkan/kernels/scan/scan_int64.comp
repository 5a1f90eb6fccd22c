// The running sum, product, maximum or minimum of int64; see scan_passes.glsl. Not every device
// has 64-bit integers, so a value is its low and its high word.
#version 460
#include "common.glsl"

#define Value uvec2
#define Quad uvec2[4]

const uint SUM = 0, PROD = 1, MAX = 2, MIN = 3;
layout(constant_id = 5) const uint OP = SUM;

Quad read_quad(Address data, uint quad) {
  const uvec4 first = Bytes16(data).at[2 * quad], second = Bytes16(data).at[2 * quad + 1];
  return Quad(first.xy, first.zw, second.xy, second.zw);
}

void write_quad(Address data, uint quad, Quad values) {
  Bytes16(data).at[2 * quad] = uvec4(values[0], values[1]);
  Bytes16(data).at[2 * quad + 1] = uvec4(values[2], values[3]);
}

Value read_carried(Address data, uint place) { return Bytes8(data).at[place]; }

void write_carried(Address data, uint place, Value value) { Bytes8(data).at[place] = value; }

Value identity() {
  if (OP == SUM) return Value(0, 0);
  if (OP == PROD) return Value(1, 0);
  // Not `?:`, which Mesa 26.2 gets wrong between constant vectors.
  if (OP == MAX) return Value(0, 0x80000000u);
  return Value(0xFFFFFFFFu, 0x7FFFFFFFu);
}

Value join(Value earlier, Value later) {
  uint low, carry;
  if (OP == SUM) {
    low = uaddCarry(earlier.x, later.x, carry);
    return Value(low, earlier.y + later.y + carry);
  }
  if (OP == PROD) {
    umulExtended(earlier.x, later.x, carry, low);
    return Value(low, earlier.x * later.y + earlier.y * later.x + carry);
  }
  const bool rises = earlier.y == later.y ? earlier.x < later.x : int(earlier.y) < int(later.y);
  return rises == (OP == MAX) ? later : earlier;
}

#include "scan/scan_passes.glsl"
