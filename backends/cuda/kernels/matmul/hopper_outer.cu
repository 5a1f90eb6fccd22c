// The ragged outer product on Hopper. The work lies along a line: each segment's rows, then a gap
// for the cost of writing its matrix. A block takes one tile of the matrices over one even span of
// that line. A segment that crosses spans goes to partial sums, which `finish` adds in order.
#include "matmul/hopper_sums.cuh"
#include "matmul/partial_sums.cuh"

using InputTile = Tile<kDepth, kHeight / kDepth>;
using GradTile = Tile<kDepth, kWidth / kDepth>;
#if TF32
using Sums = ColumnSums;
#else
using Sums = RowSums<Major::MN, Major::MN>;
#endif
constexpr bool kTurnsInputs = TF32;  // a further warpgroup transposes them, for `ColumnSums`
constexpr int kHelpers = 1 + kTurnsInputs;

struct Arguments {
  TensorMap input_map, grad_map;
  T *out, *sums;
  const T *inputs, *grads;
  const i64 *ptr, *order;
  float* partials;
  i64 span, gap;
  int segments, k, n;
  unsigned tiles;
  bool has_maps, keeps_pace;

  INLINE i64 start_of(i64 segment) const { return ptr[segment] + segment * gap; }
  INLINE T* out_of(i64 segment) const { return out + segment * k * n; }
  INLINE T* sums_of(i64 segment) const { return sums ? sums + segment * n : nullptr; }

  // A segment has at most twice as many parts as the ends of spans that it crosses.
  INLINE float* partial(i64 first_span, i64 own_span) const {
    return partials + (first_span + own_span) * partial_size(k, n);
  }

  INLINE int top() const { return blockIdx.x % tiles / ceil_div(n, kWidth) * kHeight; }
  INLINE int left() const { return blockIdx.x % tiles % ceil_div(n, kWidth) * kWidth; }

  // Calls visit(segment, first position, last position + 1, whether that is all of the segment).
  template <class Visit>
  INLINE void for_each_part(Visit visit) const {
    const i64 low = blockIdx.x / tiles * span;
    int segment = find_last(segments, [&](i64 s) { return start_of(s) <= low; });
    for (i64 from = low - segment * gap; segment < segments; ++segment, from -= gap) {
      const i64 begin = ptr[segment], end = ptr[segment + 1], to = from + span;
      if (begin >= to) return;
      if (begin >= from || end > from)
        visit(segment, int(max(begin, from)), int(min(end, to)), begin >= from && end <= to);
    }
  }
};

INLINE void fetch_tiles(const Arguments& a, Ring ring) {
  constexpr int kOrderAhead = 512;
  const int top = a.top(), left = a.left();
  a.for_each_part([&](int, int begin, int end, bool) {
    NO_UNROLL
    for (int first = begin; first < end; first += kDepth) {
      if (a.order && threadIdx.x < kDepth && kOrderAhead + int(threadIdx.x) < end - first) {
        prefetch_to_l2(a.order + first + kOrderAhead + threadIdx.x);
      }
      // Blocks that read the same rows must stay close, or the L2 cache loses those rows between
      // them. With one step under way, the block behind gains on the other by its cache hits.
      if (a.keeps_pace) ring.await_own_copies();
      const Positions<kDepth> positions(a.order, first, end - first, a.has_maps);
      ring.fill([&] {
        InputTile::fetch(ring.left(), ring.full(), a.input_map, a.inputs, a.k, positions, top);
        GradTile::fetch(ring.right(), ring.full(), a.grad_map, a.grads, a.n, positions, left);
      });
    }
  });
  ring.await_own_copies();
}

// A warp transposes a box of 32 x 32 floats in place. Each lane takes two squares of 4 x 4, along
// diagonals, which keeps both the loads and the stores of neighbouring lanes in different banks.
INLINE void turn_box(Shared box) {
  const int across = lane_id() % 8;
  auto down = [&](int square) { return across ^ (lane_id() / 8 + 4 * square); };
  float4 lines[2][4];
  UNROLL
  for (int i = 0; i < 8; ++i)
    lines[i / 4][i % 4] = at<float4>(box + swizzled(4 * down(i / 4) + i % 4, across));
  __syncwarp();
  UNROLL
  for (int i = 0; i < 8; ++i) {
    auto term = [&](int line) { return round_to_tf32((&lines[i / 4][line].x)[i % 4]); };
    at<uint4>(box + swizzled(4 * across + i % 4, down(i / 4))) = {term(0), term(1), term(2),
                                                                  term(3)};
  }
}

INLINE void turn_tiles(const Arguments& a, Ring ring, int warp) {
  int steps = 0;
  a.for_each_part([&](int, int begin, int end, bool) { steps += ceil_div(end - begin, kDepth); });
  NO_UNROLL
  for (; steps > 0; --steps, ring.advance()) {
    ring.full().wait(ring.lap);
    turn_box(ring.left() + warp * InputTile::kBoxBytes);
    fence_for_engines();
    ring.turned().arrive_as_warp();
  }
}

INLINE void multiply_tiles(const Arguments& a, Ring ring, int warp) {
  const int top = a.top(), left = a.left();
  const bool sums_columns = a.sums && top == 0;
  a.for_each_part([&](int segment, int begin, int end, bool is_whole) {
    Sums sums = {warp};
    sums.start([](int) { return 0.0f; });
    NO_UNROLL
    for (int first = begin; first < end; first += kDepth) {
      ring.drain([&] {
        if constexpr (kTurnsInputs) ring.turned().wait(ring.lap);
        sums.add(ring, sums_columns);
      });
    }
    auto write = [&](auto* matrix, auto* vector) {
      using Out = cuda::std::remove_pointer_t<decltype(matrix)>;
      if (sums_columns) sums.store_column_sums(vector + left, a.n - left);
      sums.template store<Out>(ring, a.k - top, a.n - left, [&](int r) {
        return row_of(matrix + left, unsigned(top + r), a.n);
      });
    };
    if (is_whole) return write(a.out_of(segment), a.sums_of(segment));
    float* const partial = a.partial(a.start_of(segment) / a.span, blockIdx.x / a.tiles);
    write(partial, partial + i64(a.k) * a.n);
  });
}

extern "C" __global__ __launch_bounds__((kHelpers + kConsumers) * kGroupSize,
                                        1) void multiply(const __grid_constant__ Arguments a) {
  const Ring ring;
  take_turn();
  if (const int warp = warp_id(); warp < 4) {
    keep_registers<kTurnsInputs ? 56 : 72>();
    fetch_tiles(a, ring);
  } else if (warp < 4 * kHelpers) {
    keep_registers<56>();
    turn_tiles(a, ring, warp - 4);
  } else {
    keep_registers<kTurnsInputs ? 200 : 216>();
    multiply_tiles(a, ring, warp - 4 * kHelpers);
  }
}

// The blocks (x, *) stand at the end of span x. Those within a segment share out its elements.
extern "C" __global__ __launch_bounds__(kFinishingThreads,
                                        4) void finish(const __grid_constant__ Arguments a) {
  take_turn();
  const i64 place = (blockIdx.x + 1) * a.span;
  const i64 segment = find_last(a.segments, [&](i64 s) { return a.start_of(s) < place; });
  const i64 end = a.ptr[segment + 1] + segment * a.gap;
  if (end <= place) return;
  const i64 first = a.start_of(segment) / a.span, crossings = (end - 1) / a.span - first;
  add_partials(a.out_of(segment), a.sums_of(segment), a.partial(first, first), crossings + 1, a.k,
               a.n, (blockIdx.x - first) * gridDim.y + blockIdx.y, crossings * gridDim.y);
}
