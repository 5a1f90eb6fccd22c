// The gated delta scan on cooperative matrices. With a chunk's tokens as rows, from the state S:
//
//   U = solver (V - since_start * K S)      or V, without beta
//   out = scale * (since_start * Q S + scores U)
//   S = since_start[last] * S + K' (until_end * U)
//
// delta_prepare.comp makes a record of what does not depend on S, for all chunks at once, and
// delta_chunked.comp then walks along each sequence.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require

layout(constant_id = 3) const uint CHUNK = 32;
layout(constant_id = 4) const uint SUBGROUP_SIZE = 32;
layout(constant_id = 5) const uint FRAGMENT_M = 16;
layout(constant_id = 6) const uint SIDE = 16;  // a fragment's N and K, so that sums can be operands
const uint SIDES = CHUNK / SIDE;

#define FragmentA coopmat<MatrixElement, gl_ScopeSubgroup, FRAGMENT_M, SIDE, gl_MatrixUseA>
#define FragmentB coopmat<MatrixElement, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, FRAGMENT_M, SIDE, gl_MatrixUseAccumulator>
const int BY_ROWS = gl_CooperativeMatrixLayoutRowMajor;
const int BY_COLUMNS = gl_CooperativeMatrixLayoutColumnMajor;

// A record holds the columns of `solver` and `scores`, then `since_start` and `until_end` in
// float32. A vector is 16 bytes.
const uint VECTOR = 8, COLUMN_VECTORS = CHUNK / VECTOR;
const uint MATRICES_VECTORS = 2 * CHUNK * COLUMN_VECTORS;
const uint RECORD_VECTORS = MATRICES_VECTORS + 2 * CHUNK / 4;

uint thread() { return gl_SubgroupID * SUBGROUP_SIZE + gl_SubgroupInvocationID; }

uvec4 narrow_vector(vec4 low, vec4 high) {
  return uvec4(narrow(TYPE, low.xy), narrow(TYPE, low.zw), narrow(TYPE, high.xy),
               narrow(TYPE, high.zw));
}

uvec4 fetch_vector(Address data, uint vector, bool is_inside) {
  if (!is_inside) return uvec4(0);
  return Bytes16(data).at[vector];
}
