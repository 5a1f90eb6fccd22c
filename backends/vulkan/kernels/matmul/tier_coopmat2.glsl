// NV cooperative matrices that span the workgroup: the driver stages and pipelines the loads.
//
// Loads that check their bounds are slower, so only the tiles that need it use them. A tensor
// layout cannot follow an index: the host puts the rows in order while it stages them.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_NV_cooperative_matrix2 : require

// The whole depth is one step. So B is loaded once, and the result may be many tiles high.
layout(constant_id = 9) const bool KEEPS_B = false;
// Results leave through shared memory as whole vectors, which pays while the tile is small.
layout(constant_id = 10) const bool VIA_SHARED = false;
const uint UNROLL = 2;
const bool READS_WHOLE_TILES = true;

#define TileA coopmat<MatrixElement, gl_ScopeWorkgroup, HEIGHT, DEPTH, gl_MatrixUseA>
#define TileB coopmat<MatrixElement, gl_ScopeWorkgroup, DEPTH, WIDTH, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeWorkgroup, HEIGHT, WIDTH, gl_MatrixUseAccumulator>
#ifdef MATRIX_BFLOAT16  // a shader may only name listed types, and accumulators of this are not
#define Results coopmat<MatrixElement, gl_ScopeWorkgroup, HEIGHT, WIDTH, gl_MatrixUseA>
#else
#define Results coopmat<MatrixElement, gl_ScopeWorkgroup, HEIGHT, WIDTH, gl_MatrixUseAccumulator>
#endif
#define UNCHECKED gl_CooperativeMatrixClampModeUndefinedNV
#define CHECKED gl_CooperativeMatrixClampModeConstantNV
#define REPEATING gl_CooperativeMatrixClampModeClampToEdgeNV

layout(buffer_reference, std430, buffer_reference_align = 16) buffer Elements {
  MatrixElement at[];
};
layout(buffer_reference, std430, buffer_reference_align = 16) buffer Partials { float at[]; };

const uint VECTOR = 8, VECTORS = WIDTH / VECTOR;
shared uvec4 staged[VIA_SHARED ? HEIGHT * (VECTORS + 1) : 1];

// The mode is part of a layout's type, hence the macros. The masks change no value: they tell the
// compiler that it may move 16 bytes at a time.
#define START(block) ((block.top * block.pitch + block.left) & ~7u)
#define SIZED(mode, block) \
  setTensorLayoutDimensionNV(createTensorLayoutNV(2, mode), block.rows, block.columns & ~7u)
#define SLICE(mode, block, row, height, column, width)                                   \
  sliceTensorLayoutNV(setTensorLayoutStrideNV(SIZED(mode, block), block.pitch & ~7u, 1), \
                      row, height, column, width)

// The place and size are those of the operand, however it is stored.
#define LOAD(mode, tile, block, transposed, row, height, column, width)    \
  {                                                                        \
    Elements source = Elements(block.data);                                \
    if (transposed) {                                                      \
      coopMatLoadTensorNV(tile, source.at, START(block),                   \
                          SLICE(mode, block, column, width, row, height),  \
                          createTensorViewNV(2, false, 1, 0));             \
    } else {                                                               \
      coopMatLoadTensorNV(tile, source.at, START(block),                   \
                          SLICE(mode, block, row, height, column, width)); \
    }                                                                      \
  }
#define LOAD_A(mode, tile, row, term) \
  LOAD(mode, tile, product.a, A_TRANSPOSED, row, HEIGHT, term, DEPTH)
#define LOAD_B(mode, tile, term) LOAD(mode, tile, product.b, B_TRANSPOSED, term, DEPTH, 0, WIDTH)

#define STORE(Target, tile, block)                                        \
  {                                                                       \
    Target target = Target(block.data);                                   \
    if (contains(block, HEIGHT - 1, WIDTH - 1)) {                         \
      coopMatStoreTensorNV(tile, target.at, START(block),                 \
                           SLICE(UNCHECKED, block, 0, HEIGHT, 0, WIDTH)); \
    } else {                                                              \
      coopMatStoreTensorNV(tile, target.at, START(block),                 \
                           SLICE(CHECKED, block, 0, HEIGHT, 0, WIDTH));   \
    }                                                                     \
  }

void store_via_shared(Block result, Results tile) {
  coopMatStore(tile, staged, 0, VECTORS + 1, gl_CooperativeMatrixLayoutRowMajor);
  barrier();
  [[unroll]] for (uint first = 0; first < HEIGHT * VECTORS; first += THREADS) {
    const uint place = first + gl_LocalInvocationIndex, row = place / VECTORS;
    const uint column = place % VECTORS * VECTOR;
    if (contains(result, row, column)) {
      Bytes16(result.data).at[offset_of(result, row, column) / VECTOR] = staged[place + row];
    }
  }
  barrier();
}

#ifdef MATRIX_BFLOAT16
// NVIDIA's conversion cuts off, which would shrink every result. NaN and infinity stay as they are.
float round_at(const in uint row, const in uint column, const in float sum) {
  const float half_step = uintBitsToFloat(floatBitsToUint(sum) & 0xFF800000u) / 256;
  return uintBitsToFloat(floatBitsToUint(sum + half_step) & 0xFFFF0000u);
}
#endif

void store(Block result, bool is_partial, Sums sums) {
#ifdef MATRIX_BFLOAT16
  if (!is_partial) coopMatPerElementNV(sums, sums, round_at);
#endif
  if (is_partial) {
    STORE(Partials, sums, result)
  } else if (VIA_SHARED) {
    store_via_shared(result, Results(sums));
  } else {
    STORE(Elements, Results(sums), result)
  }
}

#ifdef MATRIX_BFLOAT16
float bias_at(const in uint row, const in uint column, const in float zero, const in Address data,
              const in uint start, const in uint columns) {
  const uint place = start + min(column, columns - 1);
  return widen(BFLOAT16, Indices(data).at[place / 2] >> (place % 2 * 16)).x;
}
#endif

// The bias in every row, or zeros.
Sums first_sums(Block bias) {
  if (!HAS_BIAS) return Sums(0.0);
#ifdef MATRIX_BFLOAT16  // an operand cannot be converted to an accumulator
  Sums rows = Sums(0.0);
  coopMatPerElementNV(rows, rows, bias_at, bias.data, START(bias), bias.columns);
  return rows;
#else
  Results rows;
  LOAD(REPEATING, rows, bias, false, 0, HEIGHT, 0, WIDTH)
  return Sums(rows);
#endif
}

bool has_full_width(Block b) { return (B_TRANSPOSED ? b.rows : b.columns) >= WIDTH; }

uint height_of(Block a) { return A_TRANSPOSED ? a.columns : a.rows; }

void multiply_keeping_b(Product product) {
  const bool has_full_depth = product.depth == DEPTH;
  TileB b;
  if (has_full_depth && has_full_width(product.b)) {
    LOAD_B(UNCHECKED, b, 0)
  } else {
    LOAD_B(CHECKED, b, 0)
  }
  const Sums bias = first_sums(product.bias);
  Block result = product.result;
  [[dont_unroll]] for (uint top = 0; top < product.result.rows; top += HEIGHT) {
    TileA a;
    if (has_full_depth && top + HEIGHT <= height_of(product.a)) {
      LOAD_A(UNCHECKED, a, top, 0)
    } else {
      LOAD_A(CHECKED, a, top, 0)
    }
    store(result, product.is_partial, coopMatMulAdd(a, b, bias));
    result.top += HEIGHT;
    result.rows -= HEIGHT;
  }
}

void multiply_in_steps(Product product) {
  const bool is_inside = height_of(product.a) >= HEIGHT && has_full_width(product.b);
  const uint rounds = is_inside ? product.depth / (UNROLL * DEPTH) : 0;
  Sums sums = first_sums(product.bias);
  [[dont_unroll]] for (uint i = 0; i < rounds; ++i) {
    [[unroll]] for (uint j = 0; j < UNROLL; ++j) {
      TileA a;
      TileB b;
      LOAD_A(UNCHECKED, a, 0, (i * UNROLL + j) * DEPTH)
      LOAD_B(UNCHECKED, b, (i * UNROLL + j) * DEPTH)
      sums = coopMatMulAdd(a, b, sums);
    }
  }
  [[dont_unroll]] for (uint step = rounds * UNROLL; step * DEPTH < product.depth; ++step) {
    TileA a;
    TileB b;
    LOAD_A(CHECKED, a, 0, step * DEPTH)
    LOAD_B(CHECKED, b, step * DEPTH)
    sums = coopMatMulAdd(a, b, sums);
  }
  store(product.result, product.is_partial, sums);
}

void multiply(Product product) {
  if (KEEPS_B) {
    multiply_keeping_b(product);
  } else {
    multiply_in_steps(product);
  }
}
