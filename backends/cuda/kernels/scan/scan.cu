// Segmented scans and linear recurrences down the rows of a matrix, in one pass over memory.
//
// A block copies a tile of rows x columns to shared memory, where each thread walks kItems rows of
// one column twice: first for their effect, then, knowing all that came before, for the results.
// The tiles take no notice of the segments, so the work is even whatever their sizes.
#include <cutlass/arch/memory_sm80.h>

#include "scan/scan_tree.cuh"

constexpr int kItems = ITEMS;  // odd, which spreads the threads over the memory banks
constexpr int kVector = kVectorBytes / sizeof(T);
constexpr int kTileSize = kThreads * kItems;
static_assert(kItems <= 33, "a thread's marks must lie within two words");

struct Arguments {
  T* out;
  const T *values, *gates, *initial;
  const i64* ptr;
  unsigned* marks;      // a bit for each row that starts a segment; null if there is only one
  u64 *tree, *tickets;  // zero at first
  i64 batches, length, segments;  // the matrix has batches x length rows; `ptr` runs over `length`
  int width, heads;
  int columns, groups_per_warp;
  unsigned row_tiles, column_tiles, nodes;
  unsigned lead;  // how many row tiles ahead a block prefetches
  int radix_bits;
  int reverse, exclusive;
  float leftover;

  INLINE i64 segment_at(i64 position) const { return count_below(ptr, segments, position + 1) - 1; }

  // Bit i says whether row first + i starts a segment. The row past the last does.
  INLINE u64 starts_from(i64 first) const {
    const i64 rows = batches * length;
    if (first > rows) return 0;
    const u64 ends = u64(first == 0) | (rows - first < 64 ? 1ULL << (rows - first) : 0);
    if (!marks) return ends;
    return (u64(marks[first / 32 + 1]) << 32 | marks[first / 32]) >> first % 32 | ends;
  }
};

// The tickets lie last in the workspace, which starts with the tree.
extern "C" __global__ void clear(const __grid_constant__ Arguments a) {
  take_turn();
  const i64 step = i64(gridDim.x) * blockDim.x;
  for (u64* word = a.tree + blockIdx.x * blockDim.x + threadIdx.x; word <= a.tickets; word += step)
    *word = 0;
}

extern "C" __global__ void mark_starts(const __grid_constant__ Arguments a) {
  take_turn();
  const i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= a.batches * a.segments) return;
  const i64 batch = i < a.segments ? 0 : i / a.segments, segment = i - batch * a.segments;
  const i64 row = batch * a.length + a.ptr[segment];
  if (a.ptr[segment] < a.ptr[segment + 1]) atomicOr(&a.marks[row / 32], 1u << row % 32);
}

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
    if (a.columns == a.width && has_aligned_rows(corner, rows * a.width)) {
#pragma unroll 4
      for (int i = threadIdx.x * kVector; i < rows * a.width; i += kThreads * kVector) {
        move_vector(i, corner + i);
      }
    } else if (has_aligned_rows(corner, a.width)) {
      for_each<kVector>(
          [&](int i, int r, int c) { move_vector(i, row_of(corner + c, unsigned(r), a.width)); });
    } else {
      await_previous_kernel();  // these go through the L1 cache, which may be stale until then
      for_each<1>(
          [&](int i, int r, int c) { move_element(i, row_of(corner + c, unsigned(r), a.width)); });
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
    copy(
        matrix,
        [&](int i, const T* from) {
          cutlass::arch::cp_async<kVectorBytes, CacheOperation::Global>(tile + i, from);
        },
        [&](int i, const T* from) { fetch_element(tile + i, from); });
  }

  INLINE void fetch_gates(T* tile) const {
    if (a.heads == a.width) return fetch(tile, a.gates);
    await_previous_kernel();  // as in `copy`
    const int depth = a.width / a.heads;
    for_each<1>([&](int i, int r, int c) {
      fetch_element(tile + i, row_of(a.gates, top + r, a.heads) + (left + c) / depth);
    });
  }

  INLINE void prefetch(const T* matrix) const {
    const T* const corner = row_of(matrix + left, top, a.width);
    const int stride = a.columns == a.width ? kLineBytes / sizeof(T) : a.width;
    for (i64 i = i64(threadIdx.x) * stride; i < i64(rows) * a.width; i += i64(kThreads) * stride) {
      prefetch_to_l2(corner + i);
    }
  }

  INLINE void store(const T* tile) const {
    copy(
        a.out,
        [&](int i, T* to) {
          *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(tile + i);
        },
        [&](int i, T* to) { *to = tile[i]; });
  }
};

// A thread's kItems elements, in the order of the scan. Rows and columns past the matrix hold
// anything, which the last mark keeps from the rest.
struct Walk {
  const Arguments& a;
  T* values;
  i64 first_row;
  int column, stride;
  u64 begins;  // bit i: the i-th element begins a segment

  INLINE Stretch plain(int i) const {
    return {Value(values[i * stride]), kGated ? Value(values[kTileSize + i * stride]) : 1};
  }

  INLINE Stretch marked(int i) const {
    Stretch element = plain(i);
    element.restarts = begins >> i & 1;
    return element;
  }

  INLINE Stretch with_initial(int i) const {
    Stretch element = marked(i);
    if (kGated && a.initial && element.restarts) {
      const i64 row = a.reverse ? first_row - i : first_row + i, batch = row / a.length;
      if (batch < a.batches && column < a.width) {
        const i64 state = a.segment_at(row - batch * a.length) * a.batches + batch;
        element.value =
            advance(Value(row_of(a.initial, state, a.width)[column]), element.gate, element.value);
      }
    }
    return element;
  }

  // Calls visit(i, element) for each, in the cheapest way that is right for the whole warp.
  template <class Visit>
  INLINE void for_each(bool has_marks, Visit visit) const {
    if (!has_marks) return in_batches([&](int i) { return plain(i); }, visit);
    if (!kGated || !a.initial) return in_batches([&](int i) { return marked(i); }, visit);
    NO_UNROLL
    for (int i = 0; i < kItems; ++i) visit(i, with_initial(i));
  }

  // The compiler cannot move a load above a store to the same tile.
  template <class Read, class Visit>
  static INLINE void in_batches(Read read, Visit visit) {
    constexpr int kBatch = 8;
    UNROLL
    for (int first = 0; first < kItems; first += kBatch) {
      Stretch batch[kBatch];
      UNROLL
      for (int i = first; i < min(first + kBatch, kItems); ++i) batch[i - first] = read(i);
      UNROLL
      for (int i = first; i < min(first + kBatch, kItems); ++i) visit(i, batch[i - first]);
    }
  }

  INLINE Stretch effect(bool has_marks) const {
    Stretch own;
    for_each(has_marks, [&](int i, const Stretch& element) {
      const bool is_first = i == 0 || element.restarts;
      own.value = is_first ? element.value : advance(own.value, element.gate, element.value);
      own.gate *= element.gate;
    });
    own.restarts = begins != 0;
    if (own.restarts || own.gate == own.gate) return own;
    own = {};  // the gates may have overflowed before a zero
    NO_UNROLL
    for (int i = 0; i < kItems; ++i) own = own.then(plain(i));
    return own;
  }

  INLINE void write(Value running, bool has_marks) const {
    for_each(has_marks, [&](int i, const Stretch& element) {
      const Value previous = element.restarts ? identity() : running;
      running = element.restarts ? element.value : advance(running, element.gate, element.value);
      values[i * stride] = T(!kGated && a.exclusive ? previous : running);
    });
  }
};

extern "C" __global__ __launch_bounds__(kThreads,
                                        MIN_BLOCKS) void scan(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(kVectorBytes) char shared_bytes[];
  T* const values = reinterpret_cast<T*>(shared_bytes);  // the gates follow

  const Crew crew = {a.columns, a.groups_per_warp};
  const int height = crew.groups() * kItems;
  auto tile_of = [&](unsigned turn, unsigned strip) {
    const i64 top = i64(a.reverse ? a.row_tiles - 1 - turn : turn) * height;
    return Tile{a, top, int(strip) * a.columns, int(min(a.batches * a.length - top, i64(height)))};
  };

  // `mark_starts` admits this kernel only when all before it have ended, so the ticket and the
  // vectors, which both come from the L2 cache, need not wait for it. `clear` they must wait for.
  if (!a.marks) await_previous_kernel();

  // CUDA may start blocks in any order. With tickets, a block waits only for ones that are running.
  __shared__ unsigned ticket;
  unsigned drawn = 0;
  if (threadIdx.x == 0) drawn = atomicAdd(a.tickets, 1);
  // Keeps device memory busy while blocks wait for each other, and evens out those waits.
  if (const unsigned ahead = blockIdx.x / a.column_tiles + a.lead;
      a.lead > 0 && ahead < a.row_tiles) {
    const Tile later = tile_of(ahead, blockIdx.x % a.column_tiles);
    later.prefetch(a.values);
    if (kGated && a.heads == a.width) later.prefetch(a.gates);
  }
  if (threadIdx.x == 0) ticket = drawn;
  __syncthreads();

  const unsigned turn = ticket / a.column_tiles, strip = ticket % a.column_tiles;
  const Tile tile = tile_of(turn, strip);
  const i64 top = tile.top;
  tile.fetch(values, a.values);
  if constexpr (kGated) tile.fetch_gates(values + kTileSize);
  cutlass::arch::cp_async_fence();
  await_previous_kernel();  // `mark_starts`, which writes nothing but the marks

  const int lowest =
      crew.is_member() ? (a.reverse ? crew.groups() - 1 - crew.group : crew.group) * kItems : 0;
  const int first = a.reverse ? lowest + kItems - 1 : lowest;
  const u64 starts = a.starts_from(top + lowest + a.reverse);
  const Walk walk = {
      a,
      values + first * a.columns + crew.column,
      top + first,
      tile.left + crew.column,
      a.reverse ? -a.columns : a.columns,
      a.reverse ? __brevll(starts) >> (64 - kItems) : starts & ((1ULL << kItems) - 1)};
  const bool has_marks = __any_sync(kAllLanes, walk.begins != 0);
  const bool bad_ptr = a.ptr[a.segments] != a.length;
  cutlass::arch::cp_async_wait<0>();
  __syncthreads();
  if (bad_ptr) {
    tile.for_each<1>(
        [&](int, int r, int c) { row_of(a.out, top + r, a.width)[tile.left + c] = T(a.leftover); });
    return;
  }

  Stretch before, all;
  crew.join(walk.effect(has_marks), before, all);
  const Tree tree = {crew, a.tree + i64(strip) * a.nodes * a.columns * Message::kWords, turn,
                     a.row_tiles, a.radix_bits};
  const Value carried = tree.exchange(all).then(before).value;
  if (crew.is_member()) walk.write(carried, has_marks);
  __syncthreads();
  tile.store(values);
}
