// What every shader shares: buffers by address, the element types, and pieces of segments.
//
// The host keeps each buffer within 2 GiB, so 32 bits are enough for every offset. It pads each row
// to a multiple of 8 elements, so that every access is a whole, aligned vector. The shaders of
// whole layers define DENSE: they take rows without padding, and orders as int64.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_EXT_control_flow_attributes : require

// The matrix tiers need the element type at compile time.
#if defined(MATRIX_FLOAT16)
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#define MatrixElement float16_t
#elif defined(MATRIX_BFLOAT16)
#extension GL_EXT_bfloat16 : require
#define MatrixElement bfloat16_t
#endif

#define Address uvec2

const uint FLOAT32 = 0, FLOAT16 = 1, BFLOAT16 = 2;
const uint NONE = 0xFFFFFFFFu;

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint TYPE = FLOAT32;
const uint THREADS = gl_WorkGroupSize.x;

struct Piece {
  uint begin, rows;
  uint segment;
  uint partial;  // where its float32 sum goes, or NONE if that is the segment's whole result
};

layout(buffer_reference, std430, buffer_reference_align = 16) buffer Bytes16 { uvec4 at[]; };
layout(buffer_reference, std430, buffer_reference_align = 8) buffer Bytes8 { uvec2 at[]; };
layout(buffer_reference, std430, buffer_reference_align = 4) buffer Floats { float at[]; };
layout(buffer_reference, std430, buffer_reference_align = 4) buffer Indices { uint at[]; };

bool is_given(Address address) { return address != Address(0); }

uint ceil_div(uint count, uint size) { return (count + size - 1) / size; }

#ifdef DENSE
uint padded(uint width) { return width; }
#else
uint padded(uint width) { return (width + 7) & ~7u; }
#endif

Piece piece_at(Address pieces, uint place) {
  const uvec4 fields = Bytes16(pieces).at[place];
  return Piece(fields.x, fields.y, fields.z, fields.w);
}

uint row_at(Address index, uint position) {
#ifdef DENSE
  return is_given(index) ? Indices(index).at[2 * position] : position;
#else
  return is_given(index) ? Indices(index).at[position] : position;
#endif
}

// To the nearest, ties to even, with the lowest `dropped` bits left zero.
uint rounded_bits(float value, uint dropped) {
  const uint bits = floatBitsToUint(value), mask = (1u << dropped) - 1;
  const bool is_nan = (bits & 0x7FFFFFFFu) > 0x7F800000u;
  return is_nan ? 0x7FC00000u : (bits + (mask >> 1) + (bits >> dropped & 1)) & ~mask;
}

// packHalf2x16 may round toward zero, so it gets values that need no rounding.
float rounded_to_float16(float value) {
  const uint bits = rounded_bits(value, 13), size = bits & 0x7FFFFFFFu;
  const bool overflows = size > floatBitsToUint(65504.0) && size < 0x7F800000u;
  return uintBitsToFloat(overflows ? bits & 0x80000000u | 0x7F800000u : bits);
}

uint narrow(uint type, vec2 pair) {
  if (type == BFLOAT16) return rounded_bits(pair.x, 16) >> 16 | rounded_bits(pair.y, 16);
#ifdef MATRIX_FLOAT16
  return packFloat2x16(f16vec2(pair));
#else
  return packHalf2x16(vec2(rounded_to_float16(pair.x), rounded_to_float16(pair.y)));
#endif
}

vec2 widen(uint type, uint pair) {
  if (type == FLOAT16) return unpackHalf2x16(pair);
  return uintBitsToFloat(uvec2(pair << 16, pair & 0xFFFF0000u));
}

// A quad is four neighbouring elements.
vec4 load_quad(uint type, Address data, uint quad) {
  if (type == FLOAT32) return uintBitsToFloat(Bytes16(data).at[quad]);
  const uvec2 pairs = Bytes8(data).at[quad];
  return vec4(widen(type, pairs.x), widen(type, pairs.y));
}

void store_quad(uint type, Address data, uint quad, vec4 values) {
  if (type == FLOAT32) {
    Bytes16(data).at[quad] = floatBitsToUint(values);
  } else {
    Bytes8(data).at[quad] = uvec2(narrow(type, values.xy), narrow(type, values.zw));
  }
}
