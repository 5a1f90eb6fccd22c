// KHR cooperative matrices, in the shape and subgroup size that the device lists.
//
// The subgroups form a grid, and each sums its part of the tile as DOWN x ACROSS fragments. Which
// invocation holds which element is the driver's secret, so the results leave through shared
// memory, a row of fragments at a time, to be written as whole vectors.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require

layout(constant_id = 9) const uint GRID_COLUMNS = 2;
layout(constant_id = 10) const uint SUBGROUP_SIZE = 32;
layout(constant_id = 11) const uint FRAGMENT_M = 16;
layout(constant_id = 12) const uint FRAGMENT_N = 16;
layout(constant_id = 13) const uint FRAGMENT_K = 16;
const uint SUBGROUPS = THREADS / SUBGROUP_SIZE;
const uint PART_HEIGHT = HEIGHT / (SUBGROUPS / GRID_COLUMNS), PART_WIDTH = WIDTH / GRID_COLUMNS;
const uint DOWN = PART_HEIGHT / FRAGMENT_M, ACROSS = PART_WIDTH / FRAGMENT_N;
const bool READS_WHOLE_TILES = false;

#define FragmentA coopmat<MatrixElement, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_K, gl_MatrixUseA>
#define FragmentB coopmat<MatrixElement, gl_ScopeSubgroup, FRAGMENT_K, FRAGMENT_N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_N, gl_MatrixUseAccumulator>
const int BY_ROWS = gl_CooperativeMatrixLayoutRowMajor;
const int BY_COLUMNS = gl_CooperativeMatrixLayoutColumnMajor;

// Every row in shared memory ends in a spare vector, which spreads a column over the banks.
const uint VECTOR = 8;
const uint A_ROWS = A_TRANSPOSED ? DEPTH : HEIGHT, A_VECTORS = HEIGHT * DEPTH / A_ROWS / VECTOR;
const uint B_ROWS = B_TRANSPOSED ? WIDTH : DEPTH, B_VECTORS = WIDTH * DEPTH / B_ROWS / VECTOR;
const uint B_START = A_ROWS * (A_VECTORS + 1);
const uint OPERAND_SLOTS = B_START + B_ROWS * (B_VECTORS + 1);
const uint RESULT_PITCH = PART_WIDTH / 4 + 1, RESULT_SLOTS = SUBGROUPS * FRAGMENT_M * RESULT_PITCH;
shared uvec4 tiles[OPERAND_SLOTS > RESULT_SLOTS ? OPERAND_SLOTS : RESULT_SLOTS];

#include "matmul/shared_tiles.glsl"

uvec4 load_vector(Address data, uint offset) { return Bytes16(data).at[offset / VECTOR]; }

uint slot_of(uint row, uint vector, uint vectors_per_row) {
  return row * (vectors_per_row + 1) + vector;
}

FragmentA fragment_of_a(uint row, uint term) {
  FragmentA a;
  if (A_TRANSPOSED) {
    coopMatLoad(a, tiles, slot_of(term, row / VECTOR, A_VECTORS), A_VECTORS + 1, BY_COLUMNS);
  } else {
    coopMatLoad(a, tiles, slot_of(row, term / VECTOR, A_VECTORS), A_VECTORS + 1, BY_ROWS);
  }
  return a;
}

FragmentB fragment_of_b(uint term, uint column) {
  FragmentB b;
  if (B_TRANSPOSED) {
    const uint slot = B_START + slot_of(column, term / VECTOR, B_VECTORS);
    coopMatLoad(b, tiles, slot, B_VECTORS + 1, BY_COLUMNS);
  } else {
    const uint slot = B_START + slot_of(term, column / VECTOR, B_VECTORS);
    coopMatLoad(b, tiles, slot, B_VECTORS + 1, BY_ROWS);
  }
  return b;
}

// Writes the row of fragments that this subgroup has left at `start`.
void store_rows(Product product, uint start, uint top, uint left) {
  const uint QUADS = PART_WIDTH / 4;
  [[unroll]] for (uint first = 0; first < FRAGMENT_M * QUADS; first += SUBGROUP_SIZE) {
    const uint place = first + gl_SubgroupInvocationID, r = place / QUADS, q = place % QUADS;
    const uint row = top + r, column = left + 4 * q;
    if (r < FRAGMENT_M && contains(product.result, row, column)) {
      vec4 values = uintBitsToFloat(tiles[start + r * RESULT_PITCH + q]);
      if (HAS_BIAS) values += bias_quad(product, column);
      const uint quad = offset_of(product.result, row, column) / 4;
      store_quad(product.is_partial ? FLOAT32 : TYPE, product.result.data, quad, values);
    }
  }
}

void multiply(Product product) {
  const uint top = gl_SubgroupID / GRID_COLUMNS * PART_HEIGHT;
  const uint left = gl_SubgroupID % GRID_COLUMNS * PART_WIDTH;
  Sums sums[DOWN * ACROSS];
  [[unroll]] for (uint i = 0; i < DOWN * ACROSS; ++i) sums[i] = Sums(0.0);

  fetch(product, 0);
  for (uint done = 0; done < product.depth; done += DEPTH) {
    publish();
    if (done + DEPTH < product.depth) fetch(product, done + DEPTH);
    [[unroll]] for (uint term = 0; term < DEPTH; term += FRAGMENT_K) {
      FragmentA a[DOWN];
      [[unroll]] for (uint i = 0; i < DOWN; ++i) a[i] = fragment_of_a(top + i * FRAGMENT_M, term);
      [[unroll]] for (uint j = 0; j < ACROSS; ++j) {
        const FragmentB b = fragment_of_b(term, left + j * FRAGMENT_N);
        [[unroll]] for (uint i = 0; i < DOWN; ++i) {
          sums[i * ACROSS + j] = coopMatMulAdd(a[i], b, sums[i * ACROSS + j]);
        }
      }
    }
    barrier();
  }

  const uint start = gl_SubgroupID * FRAGMENT_M * RESULT_PITCH;
  [[unroll]] for (uint i = 0; i < DOWN; ++i) {
    [[unroll]] for (uint j = 0; j < ACROSS; ++j) {
      coopMatStore(sums[i * ACROSS + j], tiles, start + j * FRAGMENT_N / 4, RESULT_PITCH, BY_ROWS);
    }
    subgroupBarrier();
    store_rows(product, start, top + i * FRAGMENT_M, left);
    subgroupBarrier();
  }
}
