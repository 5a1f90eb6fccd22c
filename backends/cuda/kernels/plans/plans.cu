// Builds plans from unchecked offsets and keys, and reports what is wrong without stopping the GPU.
#include "plans/faults.cuh"

// One block.
extern "C" __global__ void check_ptr(const PtrCheck check) {
  take_turn();
  check.passes();
}

struct IndexArguments {
  i64* out;
  bool* spoiled;
  const i64 *index, *ptr;
  u64* first_bad;  // of each block of `copy_index`
  i64 length, segments, rows, blocks;
  Reporter reporter;

  INLINE bool is_bad(i64 position) const { return u64(index[position]) >= u64(rows); }
};

extern "C" __global__ void copy_index(const IndexArguments a) {
  take_turn();
  __shared__ u64 first_bad;
  if (threadIdx.x == 0) first_bad = a.length;
  __syncthreads();
  const i64 first = i64(blockIdx.x) * blockDim.x + threadIdx.x, step = i64(gridDim.x) * blockDim.x;
#pragma unroll 4
  for (i64 i = first; i < a.length; i += step) {
    if (a.is_bad(i)) atomicMin(&first_bad, i);
    a.out[i] = a.is_bad(i) ? 0 : a.index[i];
  }
  const bool bad_ptr = a.ptr[a.segments] != a.length;
  for (i64 s = first; s < a.segments; s += step) a.spoiled[s] = bad_ptr;
  __syncthreads();
  if (threadIdx.x == 0) a.first_bad[blockIdx.x] = first_bad;
}

// One block, which has nothing to do unless an index was bad.
extern "C" __global__ void spoil_segments(const IndexArguments a) {
  take_turn();
  __shared__ u64 first_bad;
  if (threadIdx.x == 0) first_bad = a.length;
  __syncthreads();
  for (i64 block = threadIdx.x; block < a.blocks; block += blockDim.x) {
    if (a.first_bad[block] < a.length) atomicMin(&first_bad, a.first_bad[block]);
  }
  __syncthreads();
  const i64 bad = first_bad;
  if (bad == a.length) return;
  if (threadIdx.x == 0) a.reporter.report(kRange, bad, a.index[bad], a.rows);
  for (i64 i = bad + threadIdx.x; i < a.ptr[a.segments]; i += blockDim.x) {
    if (a.is_bad(i)) a.spoiled[count_below(a.ptr, a.segments, i + 1) - 1] = true;
  }
}

struct GroupArguments {
  i64 *ptr, *order;
  const i64* keys;
  int* workspace;
  i64 length, segments;
  i64 span;  // the keys of one warp
  Reporter reporter;

  // Keys that are out of range share one more bin.
  INLINE int bin_at(i64 i) const { return min(u64(keys[i]), u64(segments)); }

  INLINE i64 warp_begin() const {
    return (blockIdx.x * (blockDim.x / kWarpSize) + warp_id()) * span;
  }

  INLINE void count_span(int* counts) const {
    const i64 begin = warp_begin(), end = min(begin + span, length);
#pragma unroll 8
    for (i64 i = begin + lane_id(); i < end; i += kWarpSize) atomicAdd(&counts[bin_at(i)], 1);
  }

  INLINE void report(i64 position) const {
    reporter.report(kRange, position, keys[position], segments);
  }
};

// A stable counting sort, for as many bins as fit in shared memory. First each block counts its
// keys into a row of the workspace; a grid of one block skips this.
extern "C" __global__ void count_keys(const GroupArguments a) {
  take_turn();
  extern __shared__ int counts[];
  const int bins = a.segments + 1;
  for (int bin = threadIdx.x; bin < bins; bin += blockDim.x) counts[bin] = 0;
  __syncthreads();
  a.count_span(counts);
  __syncthreads();
  for (int bin = threadIdx.x; bin < bins; bin += blockDim.x) {
    a.workspace[blockIdx.x * bins + bin] = counts[bin];
  }
}

// Turns counts into the sum of those before each. One warp calls this.
INLINE void exclusive_sum(int* counts, int length) {
  int carried = 0;
  for (int first = 0; first < length; first += kWarpSize) {
    const int i = first + lane_id(), own = i < length ? counts[i] : 0;
    int sum = own;
    UNROLL
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane_id() >= distance) sum += earlier;
    }
    if (i < length) counts[i] = carried + sum - own;
    carried += __shfl_sync(kAllLanes, sum, kWarpSize - 1);
  }
}

// Then each warp learns where its keys of each bin start, and places them in order.
extern "C" __global__ void place_keys(const GroupArguments a) {
  take_turn();
  extern __shared__ int starts[];  // of the bins; then a row for each warp, of places within them
  const int bins = a.segments + 1, warps = blockDim.x / kWarpSize;
  int* const places = starts + (1 + warp_id()) * bins;
  for (int bin = lane_id(); bin < bins; bin += kWarpSize) places[bin] = 0;
  __syncwarp();
  a.count_span(places);
  __syncthreads();

  for (int bin = threadIdx.x; bin < bins; bin += blockDim.x) {
    int before = 0, after = 0;
#pragma unroll 16
    for (int block = 0; block < gridDim.x; ++block) {
      const int count = block == blockIdx.x ? 0 : a.workspace[block * bins + bin];
      before += block < blockIdx.x ? count : 0;
      after += block < blockIdx.x ? 0 : count;
    }
    for (int warp = 1; warp <= warps; ++warp) {
      const int count = starts[warp * bins + bin];
      starts[warp * bins + bin] = before;
      before += count;
    }
    starts[bin] = before + after;
  }
  __syncthreads();
  if (warp_id() == 0) exclusive_sum(starts, bins);
  __syncthreads();
  if (blockIdx.x == 0) {
    for (int bin = threadIdx.x; bin < bins; bin += blockDim.x) a.ptr[bin] = starts[bin];
  }

  const i64 begin = a.warp_begin(), end = min(begin + a.span, a.length);
  for (i64 first = begin; first < end; first += kWarpSize) {
    const i64 i = first + lane_id();
    const int bin = i < end ? a.bin_at(i) : -1;
    const unsigned peers = __match_any_sync(kAllLanes, bin);
    const int rank = __popc(peers & ((1u << lane_id()) - 1));
    if (bin >= 0) {
      const int place = places[bin] + rank;
      a.order[starts[bin] + place] = i;
      if (bin == a.segments && place == 0) a.report(i);
    }
    __syncwarp();
    if (bin >= 0 && rank == 0) places[bin] += __popc(peers);
    __syncwarp();
  }
}

// For more bins than that, a radix sort runs between these two kernels.
extern "C" __global__ void write_bins(const GroupArguments a) {
  const i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < a.length) a.workspace[i] = a.bin_at(i);
}

extern "C" __global__ void find_offsets(const GroupArguments a) {
  const i64 bin = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (bin > a.segments) return;
  const i64 offset = count_below(a.workspace, a.length, bin);
  a.ptr[bin] = offset;
  if (bin == a.segments && offset < a.length) a.report(a.order[offset]);
}
