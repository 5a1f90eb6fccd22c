// The scans' floating-point elements, which are carried in float32 whatever they are stored in.
#define Value float
#define Quad vec4

const float INFINITY = uintBitsToFloat(0x7F800000u);

// By their bits, since a driver may take it that arithmetic never meets these.
bool is_nan(float value) { return (floatBitsToUint(value) & 0x7FFFFFFFu) > 0x7F800000u; }
bool is_infinite(float value) { return (floatBitsToUint(value) & 0x7FFFFFFFu) == 0x7F800000u; }

Quad read_quad(Address data, uint quad) { return load_quad(TYPE, data, quad); }

void write_quad(Address data, uint quad, Quad values) { store_quad(TYPE, data, quad, values); }

float read_element(Address data, uint place) {
  if (TYPE == FLOAT32) return Floats(data).at[place];
  return widen(TYPE, Indices(data).at[place / 2] >> (place % 2 * 16)).x;
}

Value read_carried(Address data, uint place) { return Floats(data).at[place]; }

void write_carried(Address data, uint place, Value value) { Floats(data).at[place] = value; }
