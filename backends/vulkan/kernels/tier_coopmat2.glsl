// NV cooperative matrices that span the workgroup: the driver stages and pipelines the loads.
//
// Loads that check their bounds are half as fast, so only the steps that need it use them. A tensor
// layout cannot follow an index: the host puts the rows in order while it stages them.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_NV_cooperative_matrix2 : require

layout(constant_id = 9) const uint UNROLL = 2;
layout(constant_id = 10) const bool VIA_SHARED = false;
const bool READS_WHOLE_TILES = true;

#define TileA coopmat<MatrixElement, gl_ScopeWorkgroup, HEIGHT, DEPTH, gl_MatrixUseA>
#define TileB coopmat<MatrixElement, gl_ScopeWorkgroup, DEPTH, WIDTH, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeWorkgroup, HEIGHT, WIDTH, gl_MatrixUseAccumulator>
#define Results coopmat<MatrixElement, gl_ScopeWorkgroup, HEIGHT, WIDTH, gl_MatrixUseAccumulator>
#define UNCHECKED gl_CooperativeMatrixClampModeUndefinedNV
#define CHECKED gl_CooperativeMatrixClampModeConstantNV

layout(buffer_reference, std430, buffer_reference_align = 16) buffer Elements {
  MatrixElement at[];
};
layout(buffer_reference, std430, buffer_reference_align = 16) buffer Partials { float at[]; };

// The mode is part of a layout's type, hence the macros. The masks change no value: they tell the
// compiler that it may move 16 bytes at a time.
#define START(block) ((block.top * block.pitch + block.left) & ~7u)
#define LAYOUT(mode, block)                                                                     \
  setTensorLayoutStrideNV(                                                                      \
      setTensorLayoutDimensionNV(createTensorLayoutNV(2, mode), block.rows, block.columns & ~7u), \
      block.pitch & ~7u, 1)
#define SLICE(mode, block, top, rows, left, columns) \
  sliceTensorLayoutNV(LAYOUT(mode, block), top, rows, left, columns)
#define TRANSPOSING createTensorViewNV(2, false, 1, 0)

#define ADD_STEP(mode, term)                                                            \
  {                                                                                     \
    TileA tile_a;                                                                       \
    TileB tile_b;                                                                       \
    if (A_TRANSPOSED) {                                                                 \
      coopMatLoadTensorNV(tile_a, a_data.at, START(a), SLICE(mode, a, term, DEPTH, 0, HEIGHT), \
                          TRANSPOSING);                                                 \
    } else {                                                                            \
      coopMatLoadTensorNV(tile_a, a_data.at, START(a), SLICE(mode, a, 0, HEIGHT, term, DEPTH)); \
    }                                                                                   \
    if (B_TRANSPOSED) {                                                                 \
      coopMatLoadTensorNV(tile_b, b_data.at, START(b), SLICE(mode, b, 0, WIDTH, term, DEPTH), \
                          TRANSPOSING);                                                 \
    } else {                                                                            \
      coopMatLoadTensorNV(tile_b, b_data.at, START(b), SLICE(mode, b, term, DEPTH, 0, WIDTH)); \
    }                                                                                   \
    sums = coopMatMulAdd(tile_a, tile_b, sums);                                         \
  }

#define STORE(mode, tile, target) \
  coopMatStoreTensorNV(tile, target.at, START(result), SLICE(mode, result, 0, HEIGHT, 0, WIDTH))

const uint VECTORS = WIDTH / 8;
shared uvec4 staged[VIA_SHARED ? HEIGHT * (VECTORS + 1) : 1];

void store(Block result, bool is_partial, Sums sums) {
  const bool is_whole = contains(result, HEIGHT - 1, WIDTH - 1);
  if (is_partial) {
    Partials partials = Partials(result.data);
    if (is_whole) {
      STORE(UNCHECKED, sums, partials);
    } else {
      STORE(CHECKED, sums, partials);
    }
  } else if (VIA_SHARED) {
    coopMatStore(Results(sums), staged, 0, VECTORS + 1, gl_CooperativeMatrixLayoutRowMajor);
    barrier();
    [[unroll]] for (uint first = 0; first < HEIGHT * VECTORS; first += THREADS) {
      const uint place = first + gl_LocalInvocationIndex, row = place / VECTORS, vector = place % VECTORS;
      if (contains(result, row, 8 * vector)) {
        Bytes16(result.data).at[offset_of(result, row, 8 * vector) / 8] = staged[row * (VECTORS + 1) + vector];
      }
    }
  } else {
    Elements elements = Elements(result.data);
    if (is_whole) {
      STORE(UNCHECKED, Results(sums), elements);
    } else {
      STORE(CHECKED, Results(sums), elements);
    }
  }
}

// Clamping to the edge of a single row repeats it down the tile.
Sums bias_tile(Block bias) {
  Elements data = Elements(bias.data);
  Results rows;
  coopMatLoadTensorNV(rows, data.at, START(bias),
                      SLICE(gl_CooperativeMatrixClampModeClampToEdgeNV, bias, 0, HEIGHT, 0, WIDTH));
  return Sums(rows);
}

void multiply(Product product) {
  const Block a = product.a, b = product.b;
  Elements a_data = Elements(a.data), b_data = Elements(b.data);
  const bool is_inside = (A_TRANSPOSED ? a.columns : a.rows) >= HEIGHT &&
                         (B_TRANSPOSED ? b.rows : b.columns) >= WIDTH;
  const uint rounds = is_inside ? product.depth / (UNROLL * DEPTH) : 0;

  Sums sums = Sums(0.0);
  [[dont_unroll]] for (uint i = 0; i < rounds; ++i) {
    [[unroll]] for (uint j = 0; j < UNROLL; ++j) ADD_STEP(UNCHECKED, (i * UNROLL + j) * DEPTH)
  }
  [[dont_unroll]] for (uint step = rounds * UNROLL; step * DEPTH < product.depth; ++step) {
    ADD_STEP(CHECKED, step * DEPTH)
  }
  if (HAS_BIAS) sums += bias_tile(product.bias);
  store(product.result, product.is_partial, sums);
}
