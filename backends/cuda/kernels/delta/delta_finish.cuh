// The gradients of q, k, g and beta, for one head of one chunk a block.
//
// Each *key* warp has 32 of the keys, and takes the products with the states. One more warp has the
// pairs of tokens (i, j), in which i reads what j wrote. With W as in `delta_prepare.cuh`:
//   d_scores = scale * tril(W * d_out errors');  d_overlaps = -tril(W * d_v errors', -1)
//   d_q = scale * since_start * d_out S' + d_scores k
//   d_k = until_end * errors dS' - since_start * d_v S'
//         + d_scores' q + (d_overlaps + d_overlaps') k
// No gradient of a decay is a difference of running sums, so a g of any size is safe.
#pragma once

#include "delta/delta_prepare.cuh"

constexpr int kOwnBands = 2;
constexpr int kOwnKeys = kOwnBands * kPatch;
constexpr int kKeyWarps = kKeys / kOwnKeys;
constexpr int kFinishThreads = (kKeyWarps + 1) * kWarpSize;

struct FinishArguments {
  DeltaArguments scan;  // its v and out are the gradients of out and v
  const T *states, *d_states, *errors;
  T *d_q, *d_k;  // for each value head
  float *d_g, *d_beta;
};

struct Shared {
  Tile<kChunk, kKeys> q, k;
  Right d_pairs[2][kLowerPatches][kWarpSize];  // d_scores and d_overlaps
  Gates gates;
  // What each decay is worth: to a pair, from the start, until the end, and over the whole chunk.
  float by_pair[kChunk][kChunk + 1];
  float by_start[kKeyWarps][kChunk], by_end[kKeyWarps][kChunk], by_chunk[kKeyWarps];
};
static_assert(sizeof(Shared) <= 48 * 1024);

struct ValueSlabs {
  Slab<kTokenBands> d_out, d_v, errors;

  INLINE ValueSlabs(const FinishArguments& f, i64 at, int rows, int columns)
      : d_out(f.scan.v + at, f.scan.value_pitch(), rows, columns),
        d_v(f.scan.out + at, f.scan.value_pitch(), kHasBeta ? rows : 0, columns),
        errors(f.errors + at, f.scan.value_pitch(), rows, columns) {}
};

template <class Visit>
INLINE void for_value_slabs(const FinishArguments& f, const Task& task, Visit visit) {
  const int width = f.scan.sizes.width;
  const i64 first = (task.begin * f.scan.sizes.heads + task.head) * width;
  NO_UNROLL
  for (int left = 0; left < width; left += Slab<1>::kColumns) {
    visit(ValueSlabs(f, first + left, task.rows, width - left), left);
  }
}

INLINE float sum_over_lanes(float value, int lanes) {
  UNROLL
  for (int mask = 1; mask < lanes; mask *= 2) value += __shfl_xor_sync(kAllLanes, value, mask);
  return value;
}

INLINE void take_pairs(const FinishArguments& f, const Task& task, Shared& shared) {
  const float g = task.own_g(f.scan), beta = task.own_beta(f.scan), scale = f.scan.scale;
  Patch scores[kLowerPatches], overlaps[kLowerPatches];
  Patch d_scores[kLowerPatches], d_overlaps[kLowerPatches];
  add_dot_products(scores, overlaps, f.scan, task);
  for_value_slabs(f, task, [&](const ValueSlabs& x, int) {
    add_lower_products(d_scores, d_overlaps, x.d_out, x.d_v, x.errors);
  });

  Gates& gates = shared.gates;
  const float2 sum = running_sum(g);
  if (lane_id() < kChunk) gates.sums[lane_id()] = sum, gates.beta[lane_id()] = beta;
  __syncwarp();
  UNROLL
  for (int i = 0; i < kTokenBands; ++i) {
    UNROLL
    for (int j = 0; j <= i; ++j) {
      const int p = lower(i, j);
      UNROLL
      for (int e = 0; e < 8; ++e) {
        const int row = i * kPatch + Patch::row(e), column = j * kPatch + Patch::column(e);
        const float decay = gates.between(row, column);
        const float d_score = column <= row ? scale * decay * d_scores[p].at[e] : 0;
        const float d_overlap = column < row ? -decay * d_overlaps[p].at[e] : 0;
        shared.by_pair[row][column] = d_score * scores[p].at[e] + d_overlap * overlaps[p].at[e];
        d_scores[p].at[e] = d_score * gates.beta[column];
        d_overlaps[p].at[e] = d_overlap * gates.beta[column];
      }
      shared.d_pairs[0][p][lane_id()] = d_scores[p].right();
      shared.d_pairs[1][p][lane_id()] = d_overlaps[p].right();
    }
  }
}

// A lane for each token t. Its g is in the decay of each pair j < t <= i.
INLINE void finish_gates(const FinishArguments& f, const Task& task, Shared& shared) {
  const int t = lane_id() % kChunk;
  float by_start = 0, by_end = 0, d_g = 0;
  UNROLL
  for (int warp = 0; warp < kKeyWarps; ++warp) {
    by_start += shared.by_start[warp][t], by_end += shared.by_end[warp][t];
    d_g += shared.by_chunk[warp];
  }
  float d_beta = by_end;
  UNROLL
  for (int i = 0; i < kChunk; ++i) d_beta += i >= t ? shared.by_pair[i][t] : 0;
  __syncwarp();

  // Row i becomes what token i has read from before each token, the chunk's start included.
  if (lane_id() < kChunk) {
    for (int j = 0; j <= t; ++j) {
      const float next = by_start + shared.by_pair[t][j] * shared.gates.beta[j];
      shared.by_pair[t][j] = by_start, by_start = next;
    }
  }
  __syncwarp();
  by_end *= shared.gates.beta[t];
  UNROLL
  for (int i = 0; i < kChunk; ++i) {
    const float earlier = __shfl_sync(kAllLanes, by_end, i);
    d_g += i >= t ? shared.by_pair[i][t] : earlier;
  }
  if (lane_id() < task.rows) {
    f.d_g[task.own_gate(f.scan)] = d_g;
    if constexpr (kHasBeta) f.d_beta[task.own_gate(f.scan)] = d_beta;
  }
}

INLINE void fetch_own_keys(const DeltaArguments& a, const Task& task, Shared& shared, int top) {
  const int column = top + lane_id() % 4 * kVector;
  UNROLL
  for (int first = 0; first < kChunk; first += 8) {
    const int row = first + lane_id() / 4;
    const i64 at = a.key_offset(task.begin + row, task.head) + column;
    const bool is_there = row < task.rows && column < a.sizes.keys;
    copy_vector_or_zeros(&shared.q.at[row][column], a.q + at, is_there);
    copy_vector_or_zeros(&shared.k.at[row][column], a.k + at, is_there);
  }
  end_copy_group();
}

INLINE float own_dot_product(const Slab<kOwnBands>& x, const Slab<kOwnBands>& y) {
  float sum = 0;
  UNROLL
  for (int i = 0; i < 8 * kOwnBands; ++i) {
    const float2 a = unpack(T(), x.vectors[i / 4].at[i % 4]);
    const float2 b = unpack(T(), y.vectors[i / 4].at[i % 4]);
    sum += a.x * b.x + a.y * b.y;
  }
  return sum;
}

// A key warp's columns of d_q and d_k.
class KeyGradients {
  using Patches = Patch[kTokenBands][kOwnBands];
  Patches d_q, d_k, d_writes;
  float by_chunk = 0;
  const int warp;

  template <class Visit>
  static INLINE void for_patches(Visit visit) {
    UNROLL
    for (int i = 0; i < kTokenBands * kOwnBands; ++i) visit(i / kOwnBands, i % kOwnBands);
  }

  INLINE int key(int band, int e) const {
    return warp * kOwnKeys + band * kPatch + Patch::column(e);
  }

 public:
  INLINE explicit KeyGradients(int warp) : warp(warp) {}

  INLINE void add_states(const FinishArguments& f, const Task& task) {
    const int width = f.scan.sizes.width, rows = f.scan.sizes.keys - warp * kOwnKeys;
    const i64 first = (i64(blockIdx.x) * f.scan.sizes.keys + warp * kOwnKeys) * width;
    for_value_slabs(f, task, [&](const ValueSlabs& x, int left) {
      const Slab<kOwnBands> state(f.states + first + left, width, rows, width - left);
      const Slab<kOwnBands> d_state(f.d_states + first + left, width, rows, width - left);
      for_patches([&](int i, int band) {
        d_q[i][band].add_product(x.d_out, i, state, band);
        if constexpr (kHasBeta) d_k[i][band].add_product(x.d_v, i, state, band);
        d_writes[i][band].add_product(x.errors, i, d_state, band);
      });
      by_chunk += own_dot_product(state, d_state);
    });
  }

  INLINE void decay(Shared& shared, float scale) {
    const Gates& gates = shared.gates;
    UNROLL
    for (int line = 0; line < 2 * kTokenBands; ++line) {
      const int i = line / 2, row = 8 * line + lane_id() / 4;
      const float since_start = gates.since_start(row), until_end = gates.between(kChunk - 1, row);
      float by_start = 0, by_end = 0;
      UNROLL
      for (int n = 0; n < 4 * kOwnBands; ++n) {
        const int band = n / 4, e = n / 2 % 2 * 4 + line % 2 * 2 + n % 2;
        const float q = shared.q.at[row][key(band, e)], k = shared.k.at[row][key(band, e)];
        const float read = -since_start * d_k[i][band].at[e];
        const float written = until_end * d_writes[i][band].at[e];
        d_q[i][band].at[e] *= scale * since_start;
        d_k[i][band].at[e] = read + gates.beta[row] * written;
        by_start += d_q[i][band].at[e] * q + read * k, by_end += written * k;
      }
      by_start = sum_over_lanes(by_start, 4), by_end = sum_over_lanes(by_end, 4);
      if (lane_id() % 4 == 0) {
        shared.by_start[warp][row] = by_start, shared.by_end[warp][row] = by_end;
      }
    }
    const float total = sum_over_lanes(by_chunk, kWarpSize) * gates.since_start(kChunk - 1);
    if (lane_id() == 0) shared.by_chunk[warp] = total;
  }

  INLINE void add_pairs(Shared& shared) {
    for_patches([&](int i, int band) {
      const int across = warp * kOwnBands + band;
      UNROLL
      for (int j = 0; j <= i; ++j) {
        const Right d_scores = shared.d_pairs[0][lower(i, j)][lane_id()];
        const Right keys = shared.k.right_transposed(j, across);
        d_q[i][band].add_product(d_scores.left(), keys);
        d_k[j][band].add_product(d_scores.transposed().left(),
                                 shared.q.right_transposed(i, across));
        if constexpr (kHasBeta) {
          const Right d_overlaps = shared.d_pairs[1][lower(i, j)][lane_id()];
          d_k[i][band].add_product(d_overlaps.left(), keys);
          d_k[j][band].add_product(d_overlaps.transposed().left(),
                                   shared.k.right_transposed(i, across));
        }
      }
    });
  }

  INLINE void store(const FinishArguments& f, const Task& task) {
    const Sizes& sizes = f.scan.sizes;
    for_patches([&](int i, int band) {
      UNROLL
      for (int m = 0; m < 4; ++m) {
        const int row = i * kPatch + Patch::row(2 * m), column = key(band, 2 * m);
        const i64 at = ((task.begin + row) * sizes.heads + task.head) * sizes.keys + column;
        if (row < task.rows && column < sizes.keys) {
          *reinterpret_cast<unsigned*>(f.d_q + at) = d_q[i][band].quarter(m);
          *reinterpret_cast<unsigned*>(f.d_k + at) = d_k[i][band].quarter(m);
        }
      }
    });
  }
};

extern "C" __global__ void __launch_bounds__(kFinishThreads, kKeyWarps <= 4 ? 2 : 1)
    delta_finish(const FinishArguments f) {
  __shared__ Shared shared;
  const DeltaArguments& a = f.scan;
  if (a.has_bad_ptr()) {
    const i64 gates = a.tokens * a.sizes.heads;
    fill_with_grid(f.d_q, gates * a.sizes.keys, a.leftover);
    fill_with_grid(f.d_k, gates * a.sizes.keys, a.leftover);
    fill_with_grid(f.d_g, gates, a.leftover);
    return fill_with_grid(f.d_beta, kHasBeta ? gates : 0, a.leftover);
  }
  const Task task(a, blockIdx.x);
  if (task.rows <= 0) return;

  const int warp = warp_id();
  if (warp == kKeyWarps) {
    take_pairs(f, task, shared);
    meet<kFinishThreads>();
    meet<kFinishThreads>();
    return finish_gates(f, task, shared);
  }
  fetch_own_keys(a, task, shared, warp * kOwnKeys);
  KeyGradients gradients(warp);
  gradients.add_states(f, task);
  await_copies_but_last<0>();
  meet<kFinishThreads>();
  gradients.decay(shared, a.scale);
  meet<kFinishThreads>();
  gradients.add_pairs(shared);
  gradients.store(f, task);
}
