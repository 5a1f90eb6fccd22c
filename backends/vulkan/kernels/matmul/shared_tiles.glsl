// Brings one step of both operands into shared memory, in the orientation they are stored in.
//
// `fetch` starts the loads into registers and `publish` ends them, so a tier multiplies one step
// while the next is on its way. The tier says how a vector is loaded and where it is kept.

uvec4 load_vector(Address data, uint offset);
uint slot_of(uint row, uint vector, uint vectors_per_row);

const uint A_LOADS = (A_ROWS * A_VECTORS + THREADS - 1) / THREADS;
const uint B_LOADS = (B_ROWS * B_VECTORS + THREADS - 1) / THREADS;

uvec4 fetched_a[A_LOADS], fetched_b[B_LOADS];

// The row, and the vector within it, of this invocation's i-th load.
uvec2 own_place(uint i, uint vectors_per_row) {
  const uint place = i * THREADS + gl_LocalInvocationIndex;
  return uvec2(place / vectors_per_row, place % vectors_per_row);
}

uvec4 fetch_vector(Block block, uvec2 place, uint first_term, bool depth_is_down) {
  const uint row = place.x + (depth_is_down ? first_term : 0);
  const uint column = place.y * VECTOR + (depth_is_down ? 0 : first_term);
#ifdef DENSE
  if (!QUADS) return floatBitsToUint(load_loosely(block, row, column));
#endif
  if (!contains(block, row, column)) return uvec4(0);
  return load_vector(block.data, offset_of(block, row, column));
}

void fetch(Product product, uint first_term) {
  [[unroll]] for (uint i = 0; i < A_LOADS; ++i) {
    fetched_a[i] = fetch_vector(product.a, own_place(i, A_VECTORS), first_term, A_TRANSPOSED);
  }
  [[unroll]] for (uint i = 0; i < B_LOADS; ++i) {
    fetched_b[i] = fetch_vector(product.b, own_place(i, B_VECTORS), first_term, !B_TRANSPOSED);
  }
}

void publish() {
  [[unroll]] for (uint i = 0; i < A_LOADS; ++i) {
    const uvec2 place = own_place(i, A_VECTORS);
    if (place.x < A_ROWS) tiles[slot_of(place.x, place.y, A_VECTORS)] = fetched_a[i];
  }
  [[unroll]] for (uint i = 0; i < B_LOADS; ++i) {
    const uvec2 place = own_place(i, B_VECTORS);
    if (place.x < B_ROWS) tiles[B_START + slot_of(place.x, place.y, B_VECTORS)] = fetched_b[i];
  }
  barrier();
}
