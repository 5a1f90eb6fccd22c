// Ampere's instructions for small matrices and asynchronous copies, one function each.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common.cuh"

// Four registers, each with two neighbouring elements of an 8 x 8 matrix of half precision.
struct alignas(kVectorBytes) Words {
  unsigned at[4];
};

INLINE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

#define MMA(shape_and_types)                                                              \
  asm("mma.sync.aligned." shape_and_types                                                 \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                  \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                        \
      : "r"(left.at[0]), "r"(left.at[1]), "r"(left.at[2]), "r"(left.at[3]), "r"(right_0), \
        "r"(right_1))

// 16 x 8 sums += left x right. The first argument only names the operands' type; float is TF32.
INLINE void mma(__half, float* sums, const Words& left, unsigned right_0, unsigned right_1) {
  MMA("m16n8k16.row.col.f32.f16.f16.f32");
}
INLINE void mma(__nv_bfloat16, float* sums, const Words& left, unsigned right_0, unsigned right_1) {
  MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
}
INLINE void mma(float, float* sums, const Words& left, unsigned right_0, unsigned right_1) {
  MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
}

#undef MMA

INLINE unsigned to_tf32(float value) {
  unsigned bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

INLINE unsigned pack(__half, float low, float high) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
INLINE unsigned pack(__nv_bfloat16, float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE float2 unpack(__half, unsigned pair) {
  return __half22float2(reinterpret_cast<const __half2&>(pair));
}
INLINE float2 unpack(__nv_bfloat16, unsigned pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
}

INLINE unsigned transpose_matrix(unsigned pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Lane 8 * m + r points to row r of matrix m, here and in the next two.
INLINE Words load_matrices(const void* row) {
  Words words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "r"(shared_address(row)));
  return words;
}

INLINE Words load_matrices_transposed(const void* row) {
  Words words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "r"(shared_address(row)));
  return words;
}

INLINE void store_matrices_transposed(void* row, const Words& words) {
#if __CUDA_ARCH__ >= 900
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0, %1, %2, %3};"
               :
               : "r"(words.at[0]), "r"(words.at[1]), "r"(words.at[2]), "r"(words.at[3]),
                 "r"(shared_address(row)));
#else
  UNROLL
  for (int m = 0; m < 4; ++m) {
    const unsigned own_row = __shfl_sync(kAllLanes, shared_address(row), 8 * m + lane_id() / 4);
    const unsigned pair = transpose_matrix(words.at[m]);
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(own_row + lane_id() % 4 * 4), "r"(pair));
  }
#endif
}

// From global memory. The rest of the row, which is wanted next, comes as far as the L2 cache.
INLINE Words load_vector_or_zeros(const void* from, bool is_there) {
  Words words = {};
  if (is_there) {
    asm volatile("ld.global.nc.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
                 : "l"(from));
  }
  return words;
}

// Starts a copy from global to shared memory.
INLINE void copy_vector_or_zeros(void* to, const void* from, bool is_there) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(from), "r"(is_there ? kVectorBytes : 0)
               : "memory");
}

INLINE void copy_float(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

INLINE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Groups>
INLINE void await_copies_but_last() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Groups) : "memory");
}

// A barrier for the block that its warps may reach in different places of the code.
template <int Threads>
INLINE void meet() {
  asm volatile("bar.sync 1, %0;" ::"n"(Threads) : "memory");
}
