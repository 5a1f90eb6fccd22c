// What the scans with a matrix state share. A block carries a strip of one state's columns along
// a whole sequence, since no column of a state depends on another.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common.cuh"

using T = ELEMENT;
using Sum = SUM;

struct Sizes {
  i64 segments;
  int heads, keys, width;  // a state is keys x width
  int strips;
};

struct Strip {
  i64 segment;
  int head;
  int left, columns;  // `columns` reaches to the state's edge, which may be past the strip's
  i64 state;          // where the strip starts among the first or the final states
};

// The strips of a head are neighbours, so they find each other's keys in the cache.
INLINE Strip find_strip(const Sizes& sizes, int strip_width) {
  const unsigned matrix = blockIdx.x / sizes.strips;
  const int left = blockIdx.x % sizes.strips * strip_width;
  return {matrix / sizes.heads, int(matrix % sizes.heads), left, sizes.width - left,
          i64(matrix) * sizes.keys * sizes.width + left};
}

struct DeltaArguments {
  T* out;
  Sum* final;
  const T *q, *k, *v;
  const Sum *g, *beta;
  const i64* ptr;
  const Sum* initial;
  void* workspace;
  Sizes sizes;
  i64 tokens;
  double scale;
  int key_heads;
  float leftover;

  INLINE i64 key_pitch() const { return i64(key_heads) * sizes.keys; }
  INLINE i64 value_pitch() const { return i64(sizes.heads) * sizes.width; }
  INLINE i64 key_offset(i64 token, int head) const {
    return (token * key_heads + head / (sizes.heads / key_heads)) * sizes.keys;
  }
  INLINE i64 value_offset(i64 token, const Strip& strip) const {
    return (token * sizes.heads + strip.head) * sizes.width + strip.left;
  }
  INLINE bool has_bad_ptr() const { return ptr[sizes.segments] != tokens; }
};

template <class Element>
INLINE void fill_with_grid(Element* to, i64 count, float value) {
  const i64 threads = i64(gridDim.x) * blockDim.x;
  NO_UNROLL
  for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += threads) {
    to[i] = Element(value);
  }
}

INLINE void fill_leftover(const DeltaArguments& a) {
  fill_with_grid(a.out, a.tokens * a.value_pitch(), a.leftover);
  fill_with_grid(a.final, a.sizes.segments * a.sizes.keys * a.value_pitch(), a.leftover);
}

struct ChunkArguments {
  T *states, *updates;
  Sum* final;
  const T *reads, *writes, *values;
  const Sum* decay;
  const T* extra;
  const i64* ptr;
  const Sum* initial;
  Sizes sizes;
  int chunk_rows;
  int reverse;
};

// The matrices of one head's chunks, numbered in the order that the pass visits them.
struct ChunkOrder {
  i64 first, stride, count;

  INLINE ChunkOrder(const ChunkArguments& a, const Strip& strip) {
    const i64 begin = a.ptr[strip.segment], end = a.ptr[strip.segment + 1];
    first = (a.reverse ? end - 1 : begin) * a.sizes.heads + strip.head;
    stride = a.reverse ? -a.sizes.heads : a.sizes.heads;
    count = end - begin;
  }

  INLINE i64 operator[](i64 step) const { return first + step * stride; }
};
