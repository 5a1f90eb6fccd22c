// Plain float32 arithmetic, for any device.
//
// The tile is cut into 4 x 4 squares. The invocations form a grid that is laid over the squares
// again and again, so neighbours read and write neighbouring quads.

layout(constant_id = 9) const uint GRID_COLUMNS = 16;
const uint GRID_ROWS = THREADS / GRID_COLUMNS;
const uint DOWN = HEIGHT / 4 / GRID_ROWS, ACROSS = WIDTH / 4 / GRID_COLUMNS;
const bool READS_WHOLE_TILES = false;

const uint VECTOR = 4;
const uint A_ROWS = A_TRANSPOSED ? DEPTH : HEIGHT, A_VECTORS = HEIGHT * DEPTH / A_ROWS / VECTOR;
const uint B_ROWS = B_TRANSPOSED ? WIDTH : DEPTH, B_VECTORS = WIDTH * DEPTH / B_ROWS / VECTOR;
const uint B_START = A_ROWS * A_VECTORS + A_ROWS / 4;
shared uvec4 tiles[B_START + B_ROWS * B_VECTORS + B_ROWS / 4];

#include "matmul/shared_tiles.glsl"

uvec4 load_vector(Address data, uint offset) {
  return floatBitsToUint(load_quad(TYPE, data, offset / 4));
}

// A gap after every fourth row puts squares that lie above each other in different banks.
uint slot_of(uint row, uint vector, uint vectors_per_row) {
  return row * vectors_per_row + vector + row / 4;
}

// Indexed by row, then column.
mat4 square_at(uint start, uint vectors_per_row, uint down, uint across, bool transposed) {
  const uint first = start + slot_of(4 * (transposed ? across : down), transposed ? down : across,
                                     vectors_per_row);
  mat4 square;
  [[unroll]] for (uint r = 0; r < 4; ++r) {
    square[r] = uintBitsToFloat(tiles[first + r * vectors_per_row]);
  }
  return transposed ? transpose(square) : square;
}

void add_product(inout mat4 sum, mat4 a, mat4 b) {
  [[unroll]] for (uint r = 0; r < 4; ++r) {
    [[unroll]] for (uint term = 0; term < 4; ++term) sum[r] += a[r][term] * b[term];
  }
}

void store_square(Product product, uint top, uint column, mat4 square) {
  if (!contains(product.result, top, column)) return;
  const vec4 bias = HAS_BIAS ? bias_quad(product, column) : vec4(0);
  [[unroll]] for (uint r = 0; r < 4; ++r) {
    if (top + r < product.result.rows) {
#ifdef DENSE
      if (!QUADS) {
        store_loosely(product, top + r, column, square[r] + bias);
        continue;
      }
#endif
      const uint quad = offset_of(product.result, top + r, column) / 4;
      store_quad(product.is_partial ? FLOAT32 : TYPE, product.result.data, quad, square[r] + bias);
    }
  }
}

void multiply(Product product) {
  const uint y = gl_LocalInvocationIndex / GRID_COLUMNS, x = gl_LocalInvocationIndex % GRID_COLUMNS;
  mat4 sums[DOWN * ACROSS];
  [[unroll]] for (uint i = 0; i < DOWN * ACROSS; ++i) sums[i] = mat4(0);

  fetch(product, 0);
  for (uint done = 0; done < product.depth; done += DEPTH) {
    publish();
    if (done + DEPTH < product.depth) fetch(product, done + DEPTH);
    for (uint step = 0; step < DEPTH / 4; ++step) {
      mat4 b[ACROSS];
      [[unroll]] for (uint j = 0; j < ACROSS; ++j) {
        b[j] = square_at(B_START, B_VECTORS, step, x + j * GRID_COLUMNS, B_TRANSPOSED);
      }
      [[unroll]] for (uint i = 0; i < DOWN; ++i) {
        const mat4 a = square_at(0, A_VECTORS, y + i * GRID_ROWS, step, A_TRANSPOSED);
        [[unroll]] for (uint j = 0; j < ACROSS; ++j) add_product(sums[i * ACROSS + j], a, b[j]);
      }
    }
    barrier();
  }

  [[unroll]] for (uint i = 0; i < DOWN; ++i) {
    [[unroll]] for (uint j = 0; j < ACROSS; ++j) {
      const uint top = 4 * (y + i * GRID_ROWS), column = 4 * (x + j * GRID_COLUMNS);
      store_square(product, top, column, sums[i * ACROSS + j]);
    }
  }
}
