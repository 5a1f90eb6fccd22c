// Gives a tile the effect of all tiles before it, in one pass and with the same bits on every run.
//
// Each tile publishes its own effect as a leaf of a tree, and the last of each set of siblings
// publishes their parent. What comes before a tile is then its earlier siblings, those of its
// parent, and so on: a fixed list of nodes, none more than a few steps from a leaf, however many
// tiles there are.
#pragma once

#include "scan/scan_ops.cuh"

constexpr int kThreads = THREADS, kWarps = kThreads / kWarpSize;

// The threads stand in groups of one for each column, as many to a warp as fit. Lanes that are left
// over only help with copying.
struct Crew {
  int columns, groups_per_warp;
  int warp = threadIdx.x / kWarpSize, place = lane_id() / columns,
      column = lane_id() - place * columns;
  int group = warp * groups_per_warp + place;

  INLINE int groups() const { return kWarps * groups_per_warp; }
  INLINE bool is_member() const { return place < groups_per_warp; }

  static INLINE Stretch from_below(const Stretch& own, int lanes) {
    return {__shfl_up_sync(kAllLanes, own.value, lanes),
            kGated ? __shfl_up_sync(kAllLanes, own.gate, lanes) : 1,
            __shfl_up_sync(kAllLanes, own.restarts, lanes)};
  }

  // Down each column, what comes before each thread's own, and all of them together.
  INLINE void join(Stretch own, Stretch& before, Stretch& all) const {
    __shared__ Value values[kWarps][kWarpSize], gates[kGated ? kWarps : 1][kWarpSize];
    __shared__ bool restarts[kWarps];
    for (int distance = 1; distance < groups_per_warp; distance *= 2) {
      const Stretch earlier = from_below(own, distance * columns);
      if (place >= distance) own = earlier.then(own);
    }
    const Stretch within_warp = from_below(own, columns);
    __syncthreads();
    if (place == groups_per_warp - 1) {
      values[warp][column] = own.value;
      if constexpr (kGated) gates[warp][column] = own.gate;
      if (column == 0) restarts[warp] = own.restarts;
    }
    __syncthreads();
    all = {};
    UNROLL
    for (int other = 0; other < kWarps; ++other) {
      if (other == warp) before = all;
      all = all.then(
          {values[other][column], kGated ? gates[kGated * other][column] : 1, restarts[other]});
    }
    if (place > 0) before = before.then(within_warp);
  }
};

// One column of a node. Each word holds 32 bits of it beside a status, so that one load brings both
// and nobody needs a fence.
struct Message {
  enum Status : unsigned { kPending, kReady, kRestarts };
  static constexpr int kFields = kGated ? 2 : 1, kWords = kFields * sizeof(Value) / 4;
  union Payload {
    Value fields[kFields];
    unsigned words[kWords];
  };

  u64 words[kWords];

  static INLINE void send(volatile u64* to, const Stretch& effect) {
    Payload payload;
    payload.fields[kFields - 1] = effect.gate, payload.fields[0] = effect.value;
    UNROLL
    for (int i = 0; i < kWords; ++i)
      to[i] = u64(effect.restarts ? kRestarts : kReady) << 32 | payload.words[i];
  }

  INLINE void look(const volatile u64* from) {
    UNROLL
    for (int i = 0; i < kWords; ++i) words[i] = from[i];
  }

  INLINE bool has_come() const {
    bool whole = true;
    UNROLL
    for (int i = 0; i < kWords; ++i) whole &= words[i] >> 32 != kPending;
    return whole;
  }

  INLINE Stretch effect() const {
    Payload payload;
    UNROLL
    for (int i = 0; i < kWords; ++i) payload.words[i] = words[i];
    return {payload.fields[0], kGated ? payload.fields[kFields - 1] : 1,
            words[0] >> 32 == kRestarts};
  }
};

struct Tree {
  const Crew& crew;
  volatile u64* nodes;  // zero at first
  unsigned tile, tiles;
  int radix_bits;

  INLINE unsigned last_digit(unsigned number) const { return number & last_sibling(); }
  INLINE unsigned last_sibling() const { return (1u << radix_bits) - 1; }

  // A level of n nodes starts at n / (radix - 1), which leaves room for all the levels above it.
  INLINE volatile u64* node(int level, unsigned index) const {
    const i64 place = i64((tiles >> (radix_bits * level)) / last_sibling()) + index;
    return nodes + (place * crew.columns + crew.column) * Message::kWords;
  }

  // The earlier siblings of the tile's ancestors are as many as the digits of its number say.
  // This is the place-th of them, counting back from the ancestor on `level`.
  INLINE volatile u64* earlier_node(int level, int place) const {
    unsigned ancestor = tile >> (radix_bits * level);
    for (; place >= last_digit(ancestor); ancestor >>= radix_bits, ++level)
      place -= last_digit(ancestor);
    return node(level, ancestor - 1 - place);
  }

  // The `count` nodes just before the tile's ancestor on `level`, joined.
  INLINE Stretch earlier(int level, int count) const {
    constexpr int kInFlight = 4 / Message::kFields;
    const int share = ceil_div(count, crew.groups());
    const int first = crew.is_member() ? count - 1 - crew.group * share : -1,
              last = max(first - share, -1);
    Stretch joined, before, all;
    for (int place = first; place > last; place -= kInFlight) {
      volatile u64* from[kInFlight];
      Message messages[kInFlight];
      UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (place - i > last) messages[i].look(from[i] = earlier_node(level, place - i));
      }
      UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (place - i <= last) break;
        // This node's block drew an earlier ticket, so it is running or done.
        while (!messages[i].has_come()) __nanosleep(32), messages[i].look(from[i]);
        joined = joined.then(messages[i].effect());
      }
    }
    crew.join(joined, before, all);
    return all;
  }

  // Publishes what depends on this tile, and returns the effect of all those before it.
  INLINE Stretch exchange(Stretch effect) const {
    for (int level = 0;; ++level) {
      const unsigned ancestor = tile >> (radix_bits * level);
      if (crew.group == 0 && crew.is_member()) Message::send(node(level, ancestor), effect);
      if (last_digit(ancestor) != last_sibling()) break;
      if (!effect.restarts) effect = earlier(level, last_sibling()).then(effect);
    }
    int count = 0;
    for (unsigned digits = tile; digits > 0; digits >>= radix_bits) count += last_digit(digits);
    return earlier(0, count);
  }
};
