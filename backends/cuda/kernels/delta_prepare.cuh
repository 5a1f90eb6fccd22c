// All that a chunk of the gated delta scan can know without the state. One warp takes one head of
// one chunk, with every matrix in registers.
//
// With D[i, j] the decay after token j up to token i, and tril the lower triangle:
//   scores = scale * tril(D * q k')
//   solver = inverse(I + beta * tril(D * k k', -1)) * beta'
#pragma once

#include "patch.cuh"
#include "pieces.cuh"

constexpr bool kHasBeta = HAS_BETA;
constexpr int kChunkShift = kChunk == 64 ? 6 : kChunk == 32 ? 5 : 4;
constexpr int kPrepareWarps = 4;
static_assert(kChunk == 1 << kChunkShift);

// The number of patch (i, j) in a lower triangle.
INLINE constexpr int lower(int i, int j) { return i * (i + 1) / 2 + j; }
constexpr int kLowerPatches = lower(kTokenBands, 0);

struct Prepared {
  Right patches[1 + kHasBeta][kLowerPatches][kWarpSize];  // as each lane will want them
  float since_start[kChunk], until_end[kChunk];           // the decays

  INLINE Right& scores(int i, int j) { return patches[0][lower(i, j)][lane_id()]; }
  INLINE Right& solver(int i, int j) { return patches[kHasBeta][lower(i, j)][lane_id()]; }
};
static_assert(sizeof(Prepared) == PREPARED_BYTES);

// The running sums of g have twice a float's digits, so a small g after a large one still counts.
struct alignas(kVectorBytes) Gates {
  float beta[kChunk];
  float2 sums[kChunk];

  INLINE float since_start(int i) const { return exp2f(sums[i].x + sums[i].y); }
  INLINE float between(int i, int j) const {
    return exp2f((sums[i].x - sums[j].x) + (sums[i].y - sums[j].y));
  }
};

constexpr int kGatesPerLane = ceil_div(kChunk, kWarpSize);

INLINE void sum_gates(Gates& gates, const float (&g)[kGatesPerLane]) {
  constexpr float kClearing = -200;  // leaves nothing of any float
  constexpr double kLog2E = 1.4426950408889634;
  double earlier = 0;
  UNROLL
  for (int i = 0; i < kGatesPerLane; ++i) {
    double sum = kLog2E * (g[i] < kClearing ? kClearing : g[i]);
    UNROLL
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const double other = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane_id() >= distance) sum += other;
    }
    sum += earlier;
    earlier = __shfl_sync(kAllLanes, sum, kWarpSize - 1);
    const int token = i * kWarpSize + lane_id();
    if (token < kChunk) gates.sums[token] = {float(sum), float(sum - float(sum))};
  }
}

// Adds q k' and k k'. The order of a sum's terms is free, so a lane takes whole vectors as they
// lie in global memory.
INLINE void add_dot_products(Patch (&scores)[kLowerPatches], Patch (&overlaps)[kLowerPatches],
                             const T* q, const T* k, i64 pitch, int rows, int keys) {
  constexpr int kStepsInFlight = 4 / kTokenBands;
#pragma unroll kStepsInFlight
  for (int left = 0; left < kKeys; left += 4 * kVector) {
    const int column = left + lane_id() % 4 * kVector;
    Words queries[2 * kTokenBands], own_keys[2 * kTokenBands];
    UNROLL
    for (int i = 0; i < 2 * kTokenBands; ++i) {
      const int row = 8 * i + lane_id() / 4;
      const bool is_there = row < rows && column < keys;
      queries[i] = load_vector_or_zeros(q + row * pitch + column, is_there);
      own_keys[i] = load_vector_or_zeros(k + row * pitch + column, is_there);
    }
    UNROLL
    for (int w = 0; w < 4; w += 2) {
      const auto as_left = [&](const Words* x) -> Left {
        return {{{x[0].at[w], x[1].at[w], x[0].at[w + 1], x[1].at[w + 1]}}};
      };
      UNROLL
      for (int i = 0; i < kTokenBands; ++i) {
        UNROLL
        for (int j = 0; j <= i; ++j) {
          const Words* const x = own_keys + 2 * j;
          const Right right = {{{x[0].at[w], x[0].at[w + 1], x[1].at[w], x[1].at[w + 1]}}};
          scores[lower(i, j)].add_product(as_left(queries + 2 * i), right);
          if constexpr (kHasBeta) {
            overlaps[lower(i, j)].add_product(as_left(own_keys + 2 * i), right);
          }
        }
      }
    }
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

extern "C" __global__ void __launch_bounds__(kPrepareWarps* kWarpSize)
    delta_prepare(const DeltaArguments a) {
  __shared__ Gates gates_of_warps[kPrepareWarps];
  Gates& gates = gates_of_warps[warp_id()];
  const i64 task = i64(blockIdx.x) * kPrepareWarps + warp_id(), slot = task / a.sizes.heads;
  const int head = task - slot * a.sizes.heads;
  const Piece piece = find_piece(a.ptr, a.sizes.segments, a.tokens, kChunkShift, slot);
  if (piece.rows <= 0 || piece.segment == a.sizes.segments) return;
  Prepared& prepared = static_cast<Prepared*>(a.workspace)[task];

  float g[kGatesPerLane] = {}, beta[kGatesPerLane] = {};
  UNROLL
  for (int i = 0; i < kGatesPerLane; ++i) {
    const int token = i * kWarpSize + lane_id();
    const i64 at = (piece.begin + token) * a.sizes.heads + head;
    if (token < piece.rows) g[i] = a.g[at], beta[i] = kHasBeta ? a.beta[at] : 1;
  }
  Patch scores[kLowerPatches], overlaps[kLowerPatches];
  const i64 first = a.key_offset(piece.begin, head);
  add_dot_products(scores, overlaps, a.q + first, a.k + first, a.key_pitch(), piece.rows,
                   a.sizes.keys);

  sum_gates(gates, g);
  __syncwarp();
  UNROLL
  for (int i = 0; i < kGatesPerLane; ++i) {
    if (const int token = i * kWarpSize + lane_id(); token < kChunk) {
      gates.beta[token] = beta[i];
      prepared.since_start[token] = gates.since_start(token);
      prepared.until_end[token] = gates.between(kChunk - 1, token);
    }
  }
  __syncwarp();

  const float scale = a.scale;
  UNROLL
  for (int i = 0; i < kTokenBands; ++i) {
    UNROLL
    for (int j = 0; j <= i; ++j) {
      UNROLL
      for (int e = 0; e < 8; ++e) {
        const int row = i * kPatch + Patch::row(e), column = j * kPatch + Patch::column(e);
        const float decay = j < i || column <= row ? gates.between(row, column) : 0;
        scores[lower(i, j)].at[e] *= scale * decay;
        overlaps[lower(i, j)].at[e] *= -gates.beta[row] * decay;
      }
      prepared.scores(i, j) = scores[lower(i, j)].right();
    }
  }
  if constexpr (kHasBeta) {
    invert(overlaps, [&](int i, int j, const Patch& patch) {
      prepared.solver(i, j) = patch.times_columns(gates.beta + j * kPatch).right();
    });
  }
}
