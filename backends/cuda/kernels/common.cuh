// What every kernel shares: integer types, the warp, and 16-byte alignment.
#pragma once

using i64 = long long;
using u64 = unsigned long long;

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffffu;
constexpr int kVectorBytes = 16;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

INLINE int lane_id() { return threadIdx.x % kWarpSize; }

// The shuffle tells the compiler that the value is the same across the warp.
INLINE int warp_id() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0); }

// On Hopper a kernel can start while the one before it ends, which hides the time of a launch. It
// then calls this before it touches memory, and must not mark its pointers `__restrict__`: such
// loads may be moved ahead of the wait.
INLINE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start, once every block of this one has said so or ended.
INLINE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

INLINE void take_turn() { await_previous_kernel(), admit_next_kernel(); }

template <class Integer>
INLINE constexpr Integer ceil_div(Integer count, int size) {
  return (count + size - 1) / size;
}

// Whether every row of a matrix starts and ends on a multiple of so many bytes.
template <int Bytes = kVectorBytes, class T>
INLINE bool has_aligned_rows(const T* matrix, int width) {
  return ((reinterpret_cast<i64>(matrix) | width * sizeof(T)) % Bytes) == 0;
}

constexpr int kLineBytes = 128;

INLINE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Unsigned, with a narrow pitch, this takes two instructions.
template <class T>
INLINE T* row_of(T* matrix, i64 row, int width) {
  const unsigned pitch = width * sizeof(T);
  return reinterpret_cast<T*>(reinterpret_cast<u64>(matrix) + u64(row) * pitch);
}

// How many of the sorted values are less than `bound`.
template <class Value>
INLINE i64 count_below(const Value* values, i64 length, i64 bound) {
  i64 low = 0, high = length;
  while (low < high) {
    const i64 middle = (low + high) >> 1;
    if (values[middle] < bound) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// The last index below `count` for which `holds` is true. It must be true for 0, and stay false
// once it is false. A whole warp calls this, and probes 32 indices at a time.
template <class Predicate>
INLINE i64 find_last(i64 count, Predicate holds) {
  i64 first = 0;
  while (count > 1) {
    const i64 step = (count + kWarpSize - 1) >> 5, probe = lane_id() * step;
    const int hits = __popc(__ballot_sync(kAllLanes, probe < count && holds(first + probe)));
    const i64 skipped = max(hits - 1, 0) * step;
    first += skipped;
    count = min(step, count - skipped);
  }
  return first;
}

// The entry of a table that has this block. Each entry's `first_block` says where its blocks start.
template <class Entry>
INLINE const Entry& owner_of_block(const Entry* table, int count) {
  int low = 0, high = count;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    (table[middle].first_block <= blockIdx.x ? low : high) = middle;
  }
  return table[low];
}
