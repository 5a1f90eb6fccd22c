// Segmented scans and linear recurrences down the rows of a matrix, in one pass over memory.
//
// A block copies a tile of rows x columns to shared memory, where each thread walks kItems rows of one
// column twice: first for their effect, then, knowing all that came before, for the results. The tiles
// take no notice of the segments, so the work is even whatever their sizes.
#include <cutlass/arch/memory_sm80.h>

#include "scan_tree.cuh"

constexpr int kItems = ITEMS;  // odd, which spreads the threads over the memory banks
constexpr int kVector = kVectorBytes / sizeof(T);
constexpr int kTileSize = kThreads * kItems;
static_assert(kItems <= 33, "a thread's marks must lie within two words");

struct Arguments {
  T* out;
  const T *values, *gates, *initial;
  const i64* ptr;
  int* statuses;  // after the ticket counter
  Value* fields;
  i64 batches, length, segments;  // the matrix has batches x length rows; `ptr` runs over `length`
  int width, heads;
  int columns, groups;
  unsigned row_tiles, column_tiles, nodes;
  int reverse, exclusive;
  float leftover;

  INLINE i64 segment_at(i64 position) const { return count_below(ptr, segments, position + 1) - 1; }
};

struct Tile {
  const Arguments& a;
  i64 top;
  int left, rows;

  // Calls visit(offset in the tile, row, column) for every Step-th element that is in the matrix.
  template <int Step, class Visit>
  INLINE void for_each(Visit visit) const {
    const int row_step = kThreads * Step / a.columns, column_step = kThreads * Step % a.columns;
    int row = threadIdx.x * Step / a.columns, column = threadIdx.x * Step % a.columns;
    for (int i = threadIdx.x * Step; row < rows; i += kThreads * Step) {
      if (left + column < a.width) visit(i, row, column);
      row += row_step, column += column_step;
      if (column >= a.columns) column -= a.columns, ++row;
    }
  }

  // Calls move(offset in the tile, address), on whole vectors if that can be done.
  template <class Element, class MoveVector, class MoveElement>
  INLINE void copy(Element* matrix, MoveVector move_vector, MoveElement move_element) const {
    Element* const corner = row_of(matrix + left, top, a.width);
    const bool is_one_run = a.columns == a.width;
    if (is_one_run ? has_aligned_rows(corner, rows * a.width) : has_aligned_rows(corner, a.width)) {
      for_each<kVector>([&](int i, int r, int c) { move_vector(i, row_of(corner + c, unsigned(r), a.width)); });
    } else {
      for_each<1>([&](int i, int r, int c) { move_element(i, row_of(corner + c, unsigned(r), a.width)); });
    }
  }

  static INLINE void fetch_element(T* to, const T* from) {
    if constexpr (sizeof(T) >= 4) {
      cutlass::arch::cp_async<sizeof(T)>(to, from);
    } else {
      *to = *from;
    }
  }

  INLINE void fetch(T* tile, const T* matrix) const {
    using cutlass::arch::CacheOperation;
    copy(matrix,
         [&](int i, const T* from) { cutlass::arch::cp_async<kVectorBytes, CacheOperation::Global>(tile + i, from); },
         [&](int i, const T* from) { fetch_element(tile + i, from); });
  }

  INLINE void fetch_gates(T* tile) const {
    if (a.heads == a.width) return fetch(tile, a.gates);
    const int depth = a.width / a.heads;
    for_each<1>([&](int i, int r, int c) {
      fetch_element(tile + i, row_of(a.gates, top + r, a.heads) + (left + c) / depth);
    });
  }

  INLINE void store(const T* tile) const {
    copy(a.out, [&](int i, T* to) { *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(tile + i); },
         [&](int i, T* to) { *to = tile[i]; });
  }

  // Sets bit j if a segment starts at row j of the tile, or just past its end.
  INLINE void mark_starts(unsigned* marks) const {
    const i64 batch = top / a.length, position = top - batch * a.length;
    const i64 first = find_last(a.segments, [&](i64 s) { return a.ptr[s] <= position; });
    for (i64 i = first + threadIdx.x;; i += kThreads) {
      const i64 later = i < a.segments ? 0 : i / a.segments;
      const i64 row = later * a.length + a.ptr[i - later * a.segments] - position;
      if (row > rows) break;
      if (row >= 0) atomicOr(&marks[row / 32], 1u << row % 32);
    }
  }
};

extern "C" __global__ __launch_bounds__(kThreads, MIN_BLOCKS) void scan(const __grid_constant__ Arguments a) {
  __shared__ __align__(kVectorBytes) char tiles[(kGated ? 2 : 1) * kTileSize * sizeof(T)];
  __shared__ unsigned marks[kTileSize / 32 + 2], ticket;
  T *const values = reinterpret_cast<T*>(tiles), *const gates = values + kTileSize;

  // Tiles go out in the order in which blocks start, so no block waits for one that has not.
  if (threadIdx.x == 0) ticket = atomicAdd(a.statuses - 1, 1);
  for (int i = threadIdx.x; i < kTileSize / 32 + 2; i += kThreads) marks[i] = 0;
  const bool bad_ptr = a.ptr[a.segments] != a.length;
  __syncthreads();
  const unsigned turn = ticket / a.column_tiles, strip = ticket % a.column_tiles;
  const int height = a.groups * kItems;
  const i64 top = i64(a.reverse ? a.row_tiles - 1 - turn : turn) * height;
  const Tile tile = {a, top, int(strip) * a.columns, int(min(a.batches * a.length - top, i64(height)))};
  if (bad_ptr) {
    tile.for_each<1>([&](int, int r, int c) { row_of(a.out, top + r, a.width)[tile.left + c] = T(a.leftover); });
    return;
  }
  tile.fetch(values, a.values);
  if constexpr (kGated) tile.fetch_gates(gates);
  cutlass::arch::cp_async_fence();
  tile.mark_starts(marks);
  cutlass::arch::cp_async_wait<0>();
  __syncthreads();

  // This thread's rows, in the order of the scan. Bit i says that the i-th of them begins a segment.
  const Crew crew = {a.columns, a.groups};
  const int lowest = crew.is_member() ? (a.reverse ? a.groups - 1 - crew.group : crew.group) * kItems : 0;
  const int first_row = a.reverse ? lowest + kItems - 1 : lowest, direction = a.reverse ? -1 : 1;
  const int first_mark = lowest + a.reverse, column = tile.left + crew.column;
  u64 begins = (u64(marks[first_mark / 32 + 1]) << 32 | marks[first_mark / 32]) >> first_mark % 32;
  if (a.reverse) begins = __brevll(begins) >> (64 - kItems);

  // Rows and columns past the matrix hold anything, which the last mark keeps from the rest.
  auto walk = [&](auto visit) {
    if (!crew.is_member()) return;
    int offset = first_row * a.columns + crew.column;
#pragma unroll 11
    for (int i = 0; i < kItems; ++i, offset += direction * a.columns) {
      Stretch element = {Value(values[offset]), kGated ? Value(gates[offset]) : 1, int(begins >> i & 1)};
      if (kGated && a.initial && element.restarts) {
        const int row = first_row + direction * i;
        if (row < tile.rows && column < a.width) {
          const i64 batch = (top + row) / a.length, segment = a.segment_at(top + row - batch * a.length);
          const Value initial = Value(row_of(a.initial, segment * a.batches + batch, a.width)[column]);
          element.value = advance(initial, element.gate, element.value);
        }
      }
      visit(offset, element);
    }
  };

  Stretch own, before, all;
  walk([&](int, const Stretch& element) { own = own.then(element); });
  crew.join(own, before, all);
  const i64 first_node = i64(strip) * a.nodes;
  const Tree tree = {a.statuses + first_node, a.fields + first_node * a.columns * Tree::kFields, a.row_tiles};
  Value running = tree.exchange(crew, turn, all).then(before).value;
  walk([&](int offset, const Stretch& element) {
    const Value previous = element.restarts ? identity() : running;
    running = element.restarts ? element.value : advance(running, element.gate, element.value);
    values[offset] = T(a.exclusive ? previous : running);
  });
  __syncthreads();
  tile.store(values);
}
