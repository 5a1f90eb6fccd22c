// The ragged outer product: inputs^T x grads for each segment, and the column sums of grads.
//
// A block takes one piece of one segment and a kHeight x kWidth tile of the result. A segment of one
// piece is written straight to the output. The pieces of a longer one spread over the chip and go to
// `partials`, which a second kernel adds in a fixed order.
#include "pieces.cuh"
#include "warp_gemm.cuh"

using InputTile = SharedTile<kDepth, kHeight, false>;
using GradTile = SharedTile<kDepth, kWidth, false>;
static_assert(kDepth <= kWarpSize, "a lane looks up each row of a step");

union OuterStorage {
  struct {
    T inputs[kStages * InputTile::kSize];
    T grads[kStages * GradTile::kSize];
  } tiles;
  struct {
    Sum scratch[kWarps][WarpSums::kScratchSize];
    Sum column_sums[GradTile::kRowsPerPass][kWidth];
  } results;
};
static_assert(sizeof(OuterStorage) == SHARED_BYTES);

struct Arguments {
  T *out, *sums;
  const T *inputs, *grads;
  const i64 *ptr, *order;
  Sum* partials;  // each is k + 1 rows of n; the last row has the column sums
  i64 rows, segments;
  int k, n;
  int shift;

  INLINE i64 row_at(i64 position) const { return order ? order[position] : position; }
  INLINE bool is_long(i64 begin, i64 end) const { return end - begin > 1LL << shift; }

  // A long segment has at most twice as many pieces as the multiples of 2^shift that it crosses.
  INLINE Sum* partial(i64 segment_begin, i64 piece) const {
    return partials + (2 * (segment_begin >> shift) + piece) * (k + 1) * n;
  }
};

extern "C" __global__ __launch_bounds__(kThreads, MIN_BLOCKS) void segment_outer(const Arguments a) {
  extern __shared__ __align__(128) char shared_bytes[];
  auto& shared = *reinterpret_cast<OuterStorage*>(shared_bytes);

  const unsigned across = ceil_div(a.n, kWidth), tiles = across * max(ceil_div(a.k, kHeight), 1);
  const Piece piece = find_piece(a.ptr, a.segments, a.rows, a.shift, blockIdx.x / tiles);
  // An empty segment's first piece still has zeros to write.
  if (piece.segment == a.segments || (piece.rows <= 0 && piece.index > 0)) return;
  const int top = blockIdx.x % tiles / across * kHeight, left = blockIdx.x % across * kWidth;

  int fetched = 0;
  auto look_up = [&]() {
    const int i = fetched + lane_id();
    return i < piece.rows ? a.row_at(piece.begin + i) : 0;
  };
  i64 next_row = look_up();  // a step early, to hide its latency
  const InputTile input_tile;
  const GradTile grad_tile;
  auto fetch = [&](int stage) {
    auto source_row = [&](int r) { return __shfl_sync(kAllLanes, next_row, r); };
    const int rows = piece.rows - fetched;
    input_tile.fetch(shared.tiles.inputs + stage * InputTile::kSize, a.inputs, a.k, top, rows, source_row);
    grad_tile.fetch(shared.tiles.grads + stage * GradTile::kSize, a.grads, a.n, left, rows, source_row);
    fetched += kDepth;
    next_row = look_up();
  };

  const WarpPlace place;
  const WarpGemm<InputTile, GradTile> gemm(shared.tiles.inputs, shared.tiles.grads, place);
  const int warp_top = top + place.row, warp_left = left + place.column;
  const bool has_outputs = warp_top < a.k && warp_left < a.n, sums_columns = a.sums && top == 0;
  WarpSums sums;
  sums.values.clear();
  Sum column_sums[kVector] = {};
  auto consume = [&](int stage) {
    if (has_outputs) gemm.add(sums, stage, stage);
    if (!sums_columns) return;
    UNROLL
    for (int pass = 0; pass < GradTile::kPasses; ++pass) {
      const T* from = grad_tile.own_vector(shared.tiles.grads + stage * GradTile::kSize, pass);
      const Vector values = *reinterpret_cast<const Vector*>(from);
      UNROLL
      for (int i = 0; i < kVector; ++i) column_sums[i] += Sum(values[i]);
    }
  };
  run_pipeline(ceil_div(piece.rows, kDepth), fetch, consume);
  __syncthreads();  // the results take the place of the tiles

  auto plain_sum = [&](int r, int c) {
    Sum sum = 0;
    NO_UNROLL
    for (int i = 0; i < piece.rows; ++i) {
      const i64 row = a.row_at(piece.begin + i);
      sum += Sum(a.inputs[row * a.k + warp_top + r]) * Sum(a.grads[row * a.n + warp_left + c]);
    }
    return sum;
  };
  auto write = [&](auto* matrix, auto* vector) {
    using Out = cuda::std::remove_pointer_t<decltype(matrix)>;
    if (has_outputs) {
      sums.store(
          reinterpret_cast<Out*>(shared.results.scratch[place.warp]), a.k - warp_top, a.n - warp_left,
          has_aligned_rows(matrix, a.n),
          [&](int r) { return row_of(matrix + warp_left, unsigned(warp_top + r), a.n); },
          plain_sum);
    }
    if (!sums_columns) return;
    UNROLL
    for (int i = 0; i < kVector; ++i) {
      shared.results.column_sums[grad_tile.first_row][grad_tile.column + i] = column_sums[i];
    }
    __syncthreads();
    for (int c = threadIdx.x; c < kWidth && left + c < a.n; c += kThreads) {
      Sum total = 0;
      for (int r = 0; r < GradTile::kRowsPerPass; ++r) total += shared.results.column_sums[r][c];
      vector[left + c] = Out(total);
    }
  };
  if (a.is_long(piece.segment_begin, piece.segment_end)) {
    Sum* partial = a.partial(piece.segment_begin, piece.index);
    write(partial, partial + i64(a.k) * a.n);
  } else {
    write(a.out + piece.segment * a.k * a.n, a.sums + piece.segment * a.n);
  }
}

// The blocks (x, *) stand on the (x + 1)-th multiple of 2^shift. Those that stand within a long segment
// share out its elements, so a segment with more partials to add has more blocks to add them.
extern "C" __global__ void add_partials(const Arguments a) {
  const i64 multiple = i64(blockIdx.x + 1) << a.shift;
  const i64 segment = find_last(a.segments, [&](i64 s) { return a.ptr[s] < multiple; });
  const i64 begin = a.ptr[segment], end = a.ptr[segment + 1];
  if (end < multiple || !a.is_long(begin, end)) return;
  const i64 block = (blockIdx.x - (begin >> a.shift)) * gridDim.y + blockIdx.y;
  const i64 blocks = ((end >> a.shift) - (begin >> a.shift)) * gridDim.y;

  constexpr int kElements = 4, kBatch = 8;  // loads in flight
  const i64 pieces = ((end - begin - 1) >> a.shift) + 1;
  const i64 matrix_size = i64(a.k) * a.n, stride = matrix_size + a.n;
  const i64 size = a.sums ? stride : matrix_size, block_size = kElements * blockDim.x;
  const Sum* __restrict__ partials = a.partial(begin, 0);
  for (i64 first = block * block_size + threadIdx.x; first < size; first += blocks * block_size) {
    Sum totals[kElements] = {};
    for (i64 piece = 0; piece < pieces; piece += kBatch) {
      UNROLL
      for (int e = 0; e < kElements; ++e) {
        const Sum* from = partials + piece * stride + min(first + e * blockDim.x, size - 1);
        Sum batch = 0;
        UNROLL
        for (int j = 0; j < kBatch; ++j) batch += piece + j < pieces ? from[j * stride] : Sum(0);
        totals[e] += batch;
      }
    }
    UNROLL
    for (int e = 0; e < kElements; ++e) {
      const i64 i = first + e * blockDim.x;
      if (i < matrix_size) {
        a.out[segment * matrix_size + i] = T(totals[e]);
      } else if (i < size) {
        a.sums[segment * a.n + i - matrix_size] = T(totals[e]);
      }
    }
  }
}
