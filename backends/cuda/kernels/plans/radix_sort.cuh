// A stable sort by the whole of a cooperative grid, so that all its passes are one launch.
//
// Each block owns one stretch of the positions. For each digit of the keys, from the lowest: the
// blocks count their digits; each works out where its keys of every digit start; and each places
// its keys there in order, a tile at a time.
#pragma once

#include <cooperative_groups.h>

#include "common.cuh"

using Index = INDEX;
using Count = COUNT;  // unsigned and as wide, as the atomics want it

constexpr int kThreads = THREADS;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kDigitBits = DIGIT_BITS;  // at most
constexpr int kBins = 1 << kDigitBits;
constexpr int kKeysPerThread = 4;
static_assert(kBins <= kThreads && kWarps <= kWarpSize);

INLINE void sync_grid() { cooperative_groups::this_grid().sync(); }
INLINE i64 grid_thread() { return i64(blockIdx.x) * kThreads + threadIdx.x; }
INLINE i64 grid_threads() { return i64(gridDim.x) * kThreads; }

struct Stretch {
  i64 begin, end;

  INLINE explicit Stretch(i64 length) {
    const i64 share = ceil_div(length, gridDim.x);
    begin = min(blockIdx.x * share, length), end = min(begin + share, length);
  }
};

// The sum of the values of the threads before this one, and that of all. The whole block calls it.
INLINE Count sum_before(Count value, Count& total) {
  __shared__ Count of_warps[kWarpSize];
  auto scan_warp = [](Count sum) {
    UNROLL
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const Count earlier = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane_id() >= distance) sum += earlier;
    }
    return sum;
  };
  const int warp = warp_id();
  const Count within_warp = scan_warp(value);
  if (lane_id() == kWarpSize - 1) of_warps[warp] = within_warp;
  __syncthreads();
  const Count own = lane_id() < kWarps ? of_warps[lane_id()] : 0, through = scan_warp(own);
  __syncthreads();
  total = __shfl_sync(kAllLanes, through, kWarpSize - 1);
  return __shfl_sync(kAllLanes, through - own, warp) + within_warp - value;
}

struct Digit {
  int shift, bits;
  INLINE int bins() const { return 1 << bits; }
  INLINE int of(Index key) const { return (key >> shift) & (bins() - 1); }
};

struct SortStorage {
  Count counts[kBins];   // of the block's stretch, and then of the whole grid
  Count cursors[kBins];  // where the block's next key of each digit goes
  unsigned short in_tile[kWarps][kBins];  // each warp's counts, and then those of the ones before
};

struct Sorter {
  Index *keys, *spare_keys;    // workspace; the sorted keys end in `keys`
  Index *order, *spare_order;  // and their former places in `order`
  Count* counts;               // workspace: a row of kBins for each block

  // Sorts the keys `key_at(i)`, from 0 to `largest`. It ends with a barrier for the whole grid.
  template <class KeyAt>
  INLINE void sort(i64 length, i64 largest, KeyAt key_at) const {
    __shared__ SortStorage shared;
    const int bits = max(64 - __clzll(largest), 1), passes = ceil_div(bits, kDigitBits);
    const Stretch own(length);
    for (int pass = 0; pass < passes; ++pass) {
      const Digit digit = {pass * ceil_div(bits, passes), ceil_div(bits, passes)};
      const bool ends_in_place = (passes - pass) % 2 == 1;
      Index* const from_keys = ends_in_place ? spare_keys : keys;
      const Index* const from_order = pass == 0 ? nullptr : ends_in_place ? spare_order : order;
      if (pass == 0) {  // each thread counts the keys that it has just written
        for (i64 i = own.begin + threadIdx.x; i < own.end; i += kThreads) from_keys[i] = key_at(i);
      }
      count_digits(shared, digit, own, from_keys);
      sync_grid();
      find_cursors(shared, digit);
      for (i64 first = own.begin; first < own.end; first += kThreads * kKeysPerThread) {
        place_tile(shared, digit, first, own.end, from_keys, from_order,
                   ends_in_place ? keys : spare_keys, ends_in_place ? order : spare_order);
      }
      sync_grid();
    }
  }

  INLINE void count_digits(SortStorage& shared, Digit digit, Stretch own, const Index* from) const {
    if (threadIdx.x < kBins) shared.counts[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll 4
    for (i64 i = own.begin + threadIdx.x; i < own.end; i += kThreads) {
      atomicAdd(&shared.counts[digit.of(from[i])], 1);
    }
    __syncthreads();
    if (threadIdx.x < digit.bins()) {
      counts[blockIdx.x * kBins + threadIdx.x] = shared.counts[threadIdx.x];
      shared.counts[threadIdx.x] = shared.cursors[threadIdx.x] = 0;
    }
  }

  INLINE void find_cursors(SortStorage& shared, Digit digit) const {
    const int bin = threadIdx.x & (digit.bins() - 1), first_block = threadIdx.x >> digit.bits;
    Count before = 0, all = 0;
#pragma unroll 8
    for (int block = first_block; block < gridDim.x; block += kThreads >> digit.bits) {
      const Count count = counts[block * kBins + bin];
      before += block < blockIdx.x ? count : 0, all += count;
    }
    if (all) atomicAdd(&shared.cursors[bin], before), atomicAdd(&shared.counts[bin], all);
    __syncthreads();
    const bool has_bin = threadIdx.x < digit.bins();
    const Count start = sum_before(has_bin ? shared.counts[threadIdx.x] : 0, all);
    if (has_bin) shared.cursors[threadIdx.x] += start;
  }

  // The lanes that have a key with the same digit as this one's.
  INLINE static unsigned peers(Digit digit, int own, bool has_key) {
    unsigned lanes = __ballot_sync(kAllLanes, has_key);
    for (int bit = 0; bit < digit.bits; ++bit) {
      const unsigned ones = __ballot_sync(kAllLanes, own >> bit & 1);
      lanes &= own >> bit & 1 ? ones : ~ones;
    }
    return lanes;
  }

  INLINE static void place_tile(SortStorage& shared, Digit digit, i64 first, i64 end,
                                const Index* from_keys, const Index* from_order, Index* to_keys,
                                Index* to_order) {
    unsigned short* const of_warp = shared.in_tile[warp_id()];
    const i64 own_first = first + warp_id() * kWarpSize * kKeysPerThread + lane_id();
    Index key[kKeysPerThread], place[kKeysPerThread];
    int rank[kKeysPerThread];  // among the warp's keys of that digit
    UNROLL
    for (int k = 0; k < kKeysPerThread; ++k) {
      const i64 i = own_first + k * kWarpSize;
      key[k] = i < end ? from_keys[i] : 0;
      place[k] = i < end && from_order ? from_order[i] : Index(i);
    }
    for (int bin = lane_id(); bin < digit.bins(); bin += kWarpSize) of_warp[bin] = 0;
    __syncwarp();
    UNROLL
    for (int k = 0; k < kKeysPerThread; ++k) {
      const bool has_key = own_first + k * kWarpSize < end;
      const int bin = digit.of(key[k]);
      const unsigned same = peers(digit, bin, has_key), earlier = same & ((1u << lane_id()) - 1);
      rank[k] = of_warp[bin] + __popc(earlier);
      __syncwarp();
      if (has_key && !earlier) of_warp[bin] += __popc(same);
      __syncwarp();
    }
    __syncthreads();
    int in_tile = 0;
    if (threadIdx.x < digit.bins()) {
#pragma unroll 8
      for (int warp = 0; warp < kWarps; ++warp) {
        const int count = shared.in_tile[warp][threadIdx.x];
        shared.in_tile[warp][threadIdx.x] = in_tile;
        in_tile += count;
      }
    }
    __syncthreads();
    UNROLL
    for (int k = 0; k < kKeysPerThread; ++k) {
      if (own_first + k * kWarpSize >= end) break;
      const int bin = digit.of(key[k]);
      const Count to = shared.cursors[bin] + of_warp[bin] + rank[k];
      to_keys[to] = key[k], to_order[to] = place[k];
    }
    __syncthreads();
    if (threadIdx.x < digit.bins()) shared.cursors[threadIdx.x] += in_tile;
  }
};
