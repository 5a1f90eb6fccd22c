// Gives a tile the effect of all tiles before it, in one pass and with the same bits on every run.
//
// Each tile publishes its own effect as a leaf of a tree, and the last of every 16 siblings publishes
// their parent. What comes before a tile is then its earlier siblings, those of its parent, and so on:
// a fixed list of nodes, none more than a few steps from a leaf, however many tiles there are.
#pragma once

#include "scan_ops.cuh"

constexpr int kThreads = THREADS;
constexpr int kRadixBits = 4, kRadix = 1 << kRadixBits, kMaxLevels = 8;
static_assert(kThreads >= kMaxLevels * (kRadix - 1), "a thread waits for each node");

// The block's threads stand in `groups` rows of `columns`. The rest of them only help with copying.
struct Crew {
  int columns, groups;
  int group = threadIdx.x / columns, column = threadIdx.x % columns;

  INLINE bool is_member() const { return group < groups; }

  // Down each column, what comes before each thread's own, and all of them together.
  INLINE void join(Stretch own, Stretch& before, Stretch& all) const {
    __shared__ Value values[kThreads], gates[kGated ? kThreads : 1];
    __shared__ bool restarts[kThreads];
    auto of = [&](int thread) { return Stretch{values[thread], kGated ? gates[thread] : 1, restarts[thread]}; };
    for (int distance = 1;; distance *= 2) {
      __syncthreads();
      values[threadIdx.x] = own.value, restarts[threadIdx.x] = own.restarts;
      if (kGated) gates[threadIdx.x] = own.gate;
      __syncthreads();
      if (distance >= groups) break;
      if (group >= distance) own = of(threadIdx.x - distance * columns).then(own);
    }
    before = group > 0 ? of(threadIdx.x - columns) : Stretch{};
    all = of((groups - 1) * columns + column);
  }
};

struct Tree {
  enum Status { kPending, kReady, kRestarts };
  static constexpr int kFields = kGated ? 2 : 1;

  volatile int* statuses;  // of each node, zero at first
  Value* fields;           // of each node and column
  unsigned tiles;

  INLINE Value* fields_of(unsigned node, const Crew& crew) const {
    return fields + (i64(node) * crew.columns + crew.column) * kFields;
  }

  // The levels lie one after another, leaves first.
  INLINE unsigned level_start(int level) const {
    unsigned start = 0;
    for (int lower = 0; lower < level; ++lower) start += tiles >> (kRadixBits * lower);
    return start;
  }

  INLINE void publish(const Crew& crew, int level, unsigned tile, const Stretch& effect) const {
    const unsigned node = level_start(level) + (tile >> (kRadixBits * level));
    if (crew.group == 0) {
      fields_of(node, crew)[0] = effect.value;
      if (kGated) fields_of(node, crew)[1] = effect.gate;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();
      statuses[node] = effect.restarts ? kRestarts : kReady;
    }
  }

  // The earlier siblings of the tile's ancestors on the levels from `low` up to `high`, joined.
  INLINE Stretch earlier(const Crew& crew, unsigned tile, int low, int high) const {
    __shared__ unsigned nodes[kMaxLevels * kRadix];
    __shared__ bool restarts[kMaxLevels * kRadix];
    int count = 0, own_level = -1;
    unsigned own_index = 0;
    for (int level = high - 1; level >= low; --level) {
      const unsigned ancestor = tile >> (kRadixBits * level), siblings = ancestor % kRadix;
      const unsigned place = threadIdx.x - count;
      if (place < siblings) own_level = level, own_index = ancestor - siblings + place;
      count += siblings;
    }
    if (own_level >= 0) {
      // Whoever publishes this node took an earlier ticket, and so is running or done.
      const unsigned node = level_start(own_level) + own_index;
      int status;
      while ((status = statuses[node]) == kPending) __nanosleep(20);
      __threadfence();
      nodes[threadIdx.x] = node, restarts[threadIdx.x] = status == kRestarts;
    }
    __syncthreads();

    const int share = ceil_div(count, crew.groups), first = crew.group * share;
    Stretch joined, before, all;
#pragma unroll 4
    for (int i = first; i < min(first + share, count); ++i) {
      const Value* from = fields_of(nodes[i], crew);
      joined = joined.then({__ldcg(from), kGated ? __ldcg(from + 1) : 1, restarts[i]});
    }
    crew.join(joined, before, all);
    return all;
  }

  // Publishes what depends on this tile, and returns the effect of all those before it.
  INLINE Stretch exchange(const Crew& crew, unsigned tile, Stretch effect) const {
    for (int level = 0;; ++level) {
      publish(crew, level, tile, effect);
      if ((tile >> (kRadixBits * level)) % kRadix != kRadix - 1) break;
      effect = earlier(crew, tile, level, level + 1).then(effect);
    }
    return earlier(crew, tile, 0, kMaxLevels);
  }
};
