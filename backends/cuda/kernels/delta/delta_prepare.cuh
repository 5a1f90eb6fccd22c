// All that a chunk of the gated delta scan can know without the state. One warp takes one head of
// one chunk, with every matrix in registers.
//
// With W[i, j] the decay after token j up to token i, times beta[j], and tril the lower triangle:
//   scores = scale * tril(W * q k')
//   solver = inverse(I + tril(W * k k', -1))
#pragma once

#include "delta/patch.cuh"
#include "splits.cuh"

constexpr bool kHasBeta = HAS_BETA;
constexpr int kChunkShift = kChunk == 32 ? 5 : 4;
constexpr int kPrepareWarps = 4;
constexpr int kPrepareThreads = kPrepareWarps * kWarpSize;
static_assert(kChunk == 1 << kChunkShift && kChunk <= kWarpSize);  // a lane for each token

// The number of patch (i, j) in a lower triangle.
INLINE constexpr int lower(int i, int j) { return i * (i + 1) / 2 + j; }
constexpr int kLowerPatches = lower(kTokenBands, 0);

struct Prepared {
  Right patches[1 + kHasBeta][kLowerPatches][kWarpSize];  // as each lane will want them
  float since_start[kChunk], until_end[kChunk];           // the decays; W's last row

  INLINE Right& scores(int i, int j) { return patches[0][lower(i, j)][lane_id()]; }
  INLINE Right& solver(int i, int j) { return patches[kHasBeta][lower(i, j)][lane_id()]; }
};
static_assert(sizeof(Prepared) == PREPARED_BYTES);

// Where a chunk is, for one head. `task` numbers its place in the workspace.
struct Task : Split {
  int head;

  INLINE Task(const DeltaArguments& a, i64 task)
      : Split(find_split(a.ptr, a.sizes.segments, a.tokens, PowerOfTwo{kChunkShift},
                         task / a.sizes.heads)),
        head(task % a.sizes.heads) {
    if (segment == a.sizes.segments) rows = 0;
  }

  INLINE i64 own_gate(const DeltaArguments& a) const {
    return (begin + lane_id()) * a.sizes.heads + head;
  }
  INLINE float own_g(const DeltaArguments& a) const {
    return lane_id() < rows ? a.g[own_gate(a)] : 0;
  }
  INLINE float own_beta(const DeltaArguments& a) const {
    return lane_id() >= rows ? 0 : kHasBeta ? a.beta[own_gate(a)] : 1;
  }
};

// The running sums of g have twice a float's digits, so a small g after a large one still counts.
struct alignas(kVectorBytes) Gates {
  float beta[kChunk];
  float2 sums[kChunk];

  INLINE float since_start(int i) const { return exp2f(sums[i].x + sums[i].y); }
  INLINE float between(int i, int j) const {
    return exp2f((sums[i].x - sums[j].x) + (sums[i].y - sums[j].y));
  }
};

// Of the lanes' g, as logarithms to the base 2.
INLINE float2 running_sum(float g) {
  constexpr float kClearing = -200;  // leaves nothing of any float
  constexpr double kLog2E = 1.4426950408889634;
  double sum = kLog2E * (g < kClearing ? kClearing : g);
  UNROLL
  for (int distance = 1; distance < kChunk; distance *= 2) {
    const double other = __shfl_up_sync(kAllLanes, sum, distance);
    if (lane_id() >= distance) sum += other;
  }
  return {float(sum), float(sum - float(sum))};
}

// Adds the lower triangles of first x transpose(right) and, with beta, second x transpose(right).
INLINE void add_lower_products(Patch (&firsts)[kLowerPatches], Patch (&seconds)[kLowerPatches],
                               const Slab<kTokenBands>& first, const Slab<kTokenBands>& second,
                               const Slab<kTokenBands>& right) {
  UNROLL
  for (int i = 0; i < kTokenBands; ++i) {
    UNROLL
    for (int j = 0; j <= i; ++j) {
      firsts[lower(i, j)].add_product(first, i, right, j);
      if constexpr (kHasBeta) seconds[lower(i, j)].add_product(second, i, right, j);
    }
  }
}

// Adds q k' and k k'.
INLINE void add_dot_products(Patch (&scores)[kLowerPatches], Patch (&overlaps)[kLowerPatches],
                             const DeltaArguments& a, const Task& task) {
  constexpr int kStepsInFlight = 4 / kTokenBands;  // 16 vectors a lane
  const i64 first = a.key_offset(task.begin, task.head);
#pragma unroll kStepsInFlight
  for (int left = 0; left < kKeys; left += Slab<1>::kColumns) {
    const Slab<kTokenBands> q(a.q + first + left, a.key_pitch(), task.rows, a.sizes.keys - left);
    const Slab<kTokenBands> k(a.k + first + left, a.key_pitch(), task.rows, a.sizes.keys - left);
    add_lower_products(scores, overlaps, q, k, k);
  }
}

// sums + left x transpose(right), in TF32.
INLINE Patch plus_product(Patch sums, const Patch& left, const Patch& right) {
  UNROLL
  for (int i = 0; i < 8; i += 4) {
    const float *const x = left.at + i, *const y = right.at + i;
    const Words rounded = {{to_tf32(x[0]), to_tf32(x[2]), to_tf32(x[1]), to_tf32(x[3])}};
    mma(float(), sums.at, rounded, to_tf32(y[0]), to_tf32(y[1]));
    mma(float(), sums.at + 4, rounded, to_tf32(y[2]), to_tf32(y[3]));
  }
  return sums;
}

// The inverse of I - tril(x, -1), and its transpose. Each round joins diagonal blocks in pairs.
// Every step is part of the inverse itself, whereas the powers of x can be enormous.
INLINE void invert_patch(const Patch& x, Patch& inverse, Patch& turned) {
  inverse.for_each([](float& value, int row, int column) { value = row == column; });
  turned = inverse;
  UNROLL
  for (int size = 1; size < kPatch; size *= 2) {
    Patch corners = x;
    corners.for_each([&](float& value, int row, int column) {
      if (row < column || (row ^ column) / size != 1) value = 0;
    });
    const Patch joint = plus_product({}, turned, corners);
    turned = size == 1 ? turned.plus(1, joint) : plus_product(turned, joint, inverse);
    inverse = size == 1 ? inverse.plus(1, corners) : plus_product(inverse, inverse, joint);
  }
}

// Calls take(i, j, patch) for each patch of the inverse of I - tril(x, -1), by substitution.
template <class Take>
INLINE void invert(const Patch (&x)[kLowerPatches], Take take) {
  Patch diagonal[kTokenBands];
  UNROLL
  for (int j = kTokenBands - 1; j >= 0; --j) {
    Patch turned[kTokenBands];  // column j of the inverse, with each patch transposed
    invert_patch(x[lower(j, j)], diagonal[j], turned[j]);
    take(j, j, diagonal[j]);
    UNROLL
    for (int i = j + 1; i < kTokenBands; ++i) {
      Patch joint;
      UNROLL
      for (int m = j; m < i; ++m) joint = plus_product(joint, turned[m], x[lower(i, m)]);
      turned[i] = plus_product({}, joint, diagonal[i]);
      take(i, j, plus_product({}, diagonal[i], joint));
    }
  }
}

extern "C" __global__ void __launch_bounds__(kPrepareThreads, 4)
    delta_prepare(const DeltaArguments a) {
  __shared__ Gates gates_of_warps[kPrepareWarps];
  Gates& gates = gates_of_warps[warp_id()];
  const i64 number = i64(blockIdx.x) * kPrepareWarps + warp_id();
  const Task task(a, number);
  if (task.rows <= 0) return;
  Prepared& prepared = static_cast<Prepared*>(a.workspace)[number];

  const float g = task.own_g(a), beta = task.own_beta(a);
  Patch scores[kLowerPatches], overlaps[kLowerPatches];
  add_dot_products(scores, overlaps, a, task);

  const int token = lane_id();
  const float2 sum = running_sum(g);
  if (token < kChunk) gates.sums[token] = sum, gates.beta[token] = beta;
  __syncwarp();
  if (token < kChunk) {
    prepared.since_start[token] = gates.since_start(token);
    prepared.until_end[token] = gates.between(kChunk - 1, token) * beta;
  }

  const float scale = a.scale;
  UNROLL
  for (int i = 0; i < kTokenBands; ++i) {
    UNROLL
    for (int j = 0; j <= i; ++j) {
      UNROLL
      for (int e = 0; e < 8; ++e) {
        const int row = i * kPatch + Patch::row(e), column = j * kPatch + Patch::column(e);
        const bool is_lower = j < i || column <= row;
        const float weight = is_lower ? gates.between(row, column) * gates.beta[column] : 0;
        scores[lower(i, j)].at[e] *= scale * weight;
        overlaps[lower(i, j)].at[e] *= -weight;
      }
      prepared.scores(i, j) = scores[lower(i, j)].right();
    }
  }
  if constexpr (kHasBeta) {
    invert(overlaps, [&](int i, int j, const Patch& x) { prepared.solver(i, j) = x.right(); });
  }
}
