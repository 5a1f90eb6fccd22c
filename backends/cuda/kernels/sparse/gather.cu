// SpMM and SDDMM: sums and dot products of gathered rows.
#include "sparse/row_sums.cuh"

constexpr int kLength = LENGTH;

using Sums = RowSums<kLength>;
using Vector = Sums::Vector;

// A segment of up to kChunk entries is one team's work. A longer one is cut at the multiples of
// kChunk: the split that starts at each multiple is one team's work too, and `finish_sums` adds
// those splits to the segment's head in a fixed order.
struct SumArguments {
  T* out;
  const T* inputs;
  const i64* ptr;
  const Index* index;
  const Sum* weight;
  const bool* spoiled;
  i64* owners;     // of each multiple's split, or -1
  Sums* partials;  // of each multiple's split, a row
  i64 segments, multiples;
  int width, heads;
  int team_shift;
  float leftover;
  bool skips_spare;  // segments that start at the end of all are left unwritten

  INLINE int team() const { return threadIdx.x >> team_shift; }
  INLINE int teams() const { return kThreads >> team_shift; }
  INLINE int first_vector() const {
    return (blockIdx.y << team_shift) + threadIdx.x % (1 << team_shift);
  }
  INLINE int vector_step() const { return gridDim.y << team_shift; }
  INLINE int vectors() const { return width / kLength; }
  INLINE T* output(i64 segment, int vector) const {
    return row_of(out, segment, width) + vector * kLength;
  }
  INLINE bool is_spoiled(i64 segment) const { return spoiled && spoiled[segment]; }

  INLINE Sums add_entries(i64 begin, i64 end, int step, int vector) const {
    const int head = heads > 1 ? vector * kLength / (width / heads) : 0;
    Sums sums;
    sums.add_entries(
        inputs + vector * kLength, width, begin, end, step,
        [&](i64 j) { return index ? index[j] : Index(j); },
        [&](i64 j) { return weight ? weight[j * heads + head] : Sum(1); });
    return sums;
  }

  INLINE void add_segment(i64 segment) const {
    const i64 begin = ptr[segment], end = ptr[segment + 1];
    if (skips_spare && begin == ptr[segments]) return;
    for (int vector = first_vector(); vector < vectors(); vector += vector_step()) {
      if (is_spoiled(segment)) {
        UNROLL
        for (int i = 0; i < kLength; ++i) output(segment, vector)[i] = T(leftover);
      } else if (end - begin <= kChunk) {
        add_entries(begin, end, 1, vector).round_into(output(segment, vector));
      }
    }
  }

  INLINE void add_split(i64 split) const {
    const i64 begin = (split + 1) * kChunk;
    const i64 segment = count_below(ptr, segments, begin) - 1;
    const i64 end = ptr[segment + 1];
    const bool exists = begin < end && end - ptr[segment] > kChunk && !is_spoiled(segment);
    if (first_vector() == 0) owners[split] = exists ? segment : -1;
    if (!exists) return;
    for (int vector = first_vector(); vector < vectors(); vector += vector_step()) {
      partials[split * vectors() + vector] =
          add_entries(begin, min(begin + kChunk, end), 1, vector);
    }
  }
};

// The splits come first, since they take longest.
extern "C" __global__ __launch_bounds__(kThreads) void start_sums(const SumArguments a) {
  take_turn();
  const i64 task = i64(blockIdx.x) * a.teams() + a.team();
  if (task < a.multiples) {
    a.add_split(task);
  } else if (task - a.multiples < a.segments) {
    a.add_segment(task - a.multiples);
  }
}

// The block of a long segment's first split does the work.
extern "C" __global__ __launch_bounds__(kThreads) void finish_sums(const SumArguments a) {
  take_turn();
  constexpr int kBatch = 8;
  __shared__ Sum shares[kThreads][kLength];
  const i64 first = blockIdx.x, segment = a.owners[first];
  if (segment < 0 || (first > 0 && a.owners[first - 1] == segment)) return;
  const i64 last = (a.ptr[segment + 1] - 1) / kChunk - 1;
  const int lane = a.first_vector() - (blockIdx.y << a.team_shift);

  for (int vector = a.first_vector(); vector - lane < a.vectors(); vector += a.vector_step()) {
    Sums sums;
    if (vector < a.vectors()) {
      sums = a.add_entries(a.ptr[segment] + a.team(), (first + 1) * kChunk, a.teams(), vector);
      for (i64 split = first + a.team(); split <= last; split += kBatch * a.teams()) {
        Sums batch;
        UNROLL
        for (int i = 0; i < kBatch; ++i) {
          const i64 other = split + i * a.teams();
          if (other <= last) batch.add(a.partials[other * a.vectors() + vector].values);
        }
        sums.add(batch.values);
      }
    }
    for (int half = kThreads / 2; half >= 1 << a.team_shift; half /= 2) {
      UNROLL
      for (int i = 0; i < kLength; ++i) shares[threadIdx.x][i] = sums.values[i];
      __syncthreads();
      if (threadIdx.x < half) sums.add(shares[threadIdx.x + half]);
      __syncthreads();
    }
    if (a.team() == 0 && vector < a.vectors()) sums.round_into(a.output(segment, vector));
  }
}

struct DotArguments {
  Sum* out;
  const T *left, *right;
  const Index *left_index, *right_index;
  i64 entries;
  int width, heads;
  int team_shift;
};

// A team takes one head of one entry.
extern "C" __global__ __launch_bounds__(kThreads) void dot_rows(const DotArguments a) {
  const int team_size = 1 << a.team_shift, lane = threadIdx.x % team_size,
            depth = a.width / a.heads;
  const i64 task = (i64(blockIdx.x) * kThreads + threadIdx.x) >> a.team_shift;
  const i64 entry = task / a.heads;
  Sum sum = 0;
  if (entry < a.entries) {
    const int offset = (task - entry * a.heads) * depth;
    const T* left = row_of(a.left, a.left_index[entry], a.width) + offset;
    const T* right =
        row_of(a.right, a.right_index ? a.right_index[entry] : entry, a.width) + offset;
    for (int column = lane * kLength; column < depth; column += team_size * kLength) {
      const Vector x = *reinterpret_cast<const Vector*>(left + column);
      const Vector y = *reinterpret_cast<const Vector*>(right + column);
      UNROLL
      for (int i = 0; i < kLength; ++i) sum += Sum(x[i]) * Sum(y[i]);
    }
  }
  for (int distance = team_size / 2; distance > 0; distance /= 2) {
    sum += __shfl_xor_sync(kAllLanes, sum, distance);
  }
  if (entry < a.entries && lane == 0) a.out[task] = sum;
}
