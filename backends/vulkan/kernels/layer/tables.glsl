// What the shaders of whole layers share. Each takes all edge types at once, from a table.
//
// Tensors lie as on the host, with no padding. With QUADS, which each shader declares, every width
// is a multiple of 4 and every address aligned. Without, a vec4 holds one element, in its x.

layout(push_constant) uniform Arguments {
  Address header_at, entries_at, terms_at;
  Address starts_at;  // each entry's first workgroup
  uint entry_count;
  uint phase;
  uint first_group;
};

// A long sum takes two dispatches. The first leaves partials, and the second adds them in order.
const uint PARTIALS = 0, RESULTS = 1;
const uint LENGTH = QUADS ? 4 : 1;

#define TABLE(Name, Row) \
  layout(buffer_reference, std430, buffer_reference_align = 8) readonly buffer Name { Row at[]; }

// Adds `term`, which depends on `i`, to `sum`. A few loads are in flight at once.
#define ADD_UP(sum, i, begin, end, term)               \
  for (uint done = begin; done < end; done += 4) {     \
    vec4 batch = vec4(0);                              \
    [[unroll]] for (uint step = 0; step < 4; ++step) { \
      const uint i = done + step;                      \
      if (i < end) batch += term;                      \
    }                                                  \
    sum += batch;                                      \
  }

struct Place {
  uint entry, group;  // the group is counted within the entry
};

Place find_place() {
  const uint group = first_group + gl_WorkGroupID.x;
  uint low = 0, high = entry_count;
  while (high - low > 1) {
    const uint middle = (low + high) / 2;
    if (Indices(starts_at).at[middle] <= group) low = middle; else high = middle;
  }
  return Place(low, group - Indices(starts_at).at[low]);
}

uint task_at(Place place) { return place.group * THREADS + gl_LocalInvocationIndex; }

// Offsets are int64, of which the lower half is enough.
uint offset_at(Address ptr, uint place) { return Indices(ptr).at[2 * place]; }

// `words` is 1 for int32 and 2 for int64.
uint index_at(Address index, uint words, uint place) { return Indices(index).at[words * place]; }

// The word of a 16-bit element, whose tensor may start in the middle of one.
struct Half {
  Address words;
  uint word, shift;
};

Half half_at(Address data, uint element) {
  const uint place = element + (data.x >> 1 & 1);
  return Half(Address(data.x & ~3u, data.y), place / 2, place % 2 * 16);
}

float load_element(uint type, Address data, uint element) {
  if (type == FLOAT32) return Floats(data).at[element];
  const Half own = half_at(data, element);
  return widen(type, Indices(own.words).at[own.word] >> own.shift).x;
}

// Not every device can store 16 bits. Atomics leave the word's other half to its own writer.
void store_element(uint type, Address data, uint element, float value) {
  if (type == FLOAT32) {
    Floats(data).at[element] = value;
    return;
  }
  const Half own = half_at(data, element);
  atomicAnd(Indices(own.words).at[own.word], ~(0xFFFFu << own.shift));
  atomicOr(Indices(own.words).at[own.word], (narrow(type, vec2(value)) & 0xFFFFu) << own.shift);
}

vec4 load_at(uint type, Address data, uint element) {
  if (QUADS) return load_quad(type, data, element / 4);
  return vec4(load_element(type, data, element), 0, 0, 0);
}

void store_at(uint type, Address data, uint element, vec4 values) {
  if (QUADS) store_quad(type, data, element / 4, values);
  else store_element(type, data, element, values.x);
}
