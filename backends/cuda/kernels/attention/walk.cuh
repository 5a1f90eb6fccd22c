// How a pass visits the positions of its rows, which are targets or sources.
//
// A team takes one head of one row, and folds the row's positions into a State. A row of more than
// kChunk positions is a *hub*. It has a split for each multiple of kChunk within it, which runs to
// the next multiple; the first split also takes what lies before. Each split has teams of its own,
// and a second launch merges their states. The order is fixed, and there are no atomics.
//
// A Pass has
//   State               with `merge(other)` and `finish(tensors, row, head)`, made of Sums alone
//   segments(a, term)   the Segments of its rows
//   link(entry, ...)    which reads the indices of an entry of those
//   gather(link)        which reads the operands at the other end, as a Gathered
//   prefetch(link)      which may ask for them early
//   add(state, ...)     which takes a batch of those. The whole warp calls it.
#pragma once

#include "attention/scores.cuh"

constexpr int kThreads = THREADS;
constexpr int kChunk = CHUNK;
constexpr int kInFlight = IN_FLIGHT;
constexpr bool kAllHeads = ALL_HEADS;  // a team takes every head of its row, not just one

struct Segments {
  const i64* ptr;
  i64 count;
  i64 rows;  // those from `count` on are empty
};

// A block takes `block_heads` heads of `block_rows` rows or splits. Teams with neighbouring heads
// are neighbours, so that their loads coalesce. The grid's depth counts further heads, and tiles.
struct Place {
  int row;     // within the block
  int thread;  // among those of that row
  int head, column;
  bool is_idle;

  INLINE explicit Place(const Arguments& a) {
    const unsigned row_threads = a.block_heads * kLanes, tiles = kTiled ? a.tiles : 1;
    row = threadIdx.x / row_threads;
    thread = threadIdx.x % row_threads;
    head = blockIdx.y / tiles * a.block_heads + thread / kLanes;
    column = first_column(blockIdx.y % tiles);
    is_idle = row >= a.block_rows || head >= a.heads;
  }
};

// Entries `begin` up to `begin + length` of a row.
struct Task {
  i64 row = -1;  // if there is nothing to do
  i64 begin = 0;
  int length = 0;
};

INLINE Task task_of_row(const Segments& segments, i64 row) {
  if (row >= segments.rows) return {};
  if (row >= segments.count) return {row};
  const i64 begin = segments.ptr[row], length = segments.ptr[row + 1] - begin;
  return length > kChunk ? Task{} : Task{row, begin, int(length)};
}

INLINE Task task_of_split(const Segments& segments, i64 split) {
  const i64 multiple = segments.ptr[0] + (split + 1) * kChunk;
  if (multiple >= segments.ptr[segments.count]) return {};
  const i64 row = count_below(segments.ptr, segments.count, multiple) - 1;
  const i64 row_begin = segments.ptr[row], row_end = segments.ptr[row + 1];
  if (multiple == row_end || row_end - row_begin <= kChunk) return {};
  const i64 begin = multiple - row_begin <= kChunk ? row_begin : multiple;
  return {row, begin, int(min(multiple + kChunk, row_end) - begin)};
}

// Where a thread keeps its State for a split. Neighbouring threads have neighbouring words.
template <class State>
struct Partial {
  static constexpr int kWords = sizeof(State) / sizeof(Sum);
  static_assert(kWords <= STATE_WORDS, "the host has made too little room");

  Sum* words;
  int step;

  INLINE Partial(const Arguments& a, const Term& term, const Place& place, i64 split)
      : step(a.block_heads * kLanes) {
    const i64 before = (term.first_split + split) * gridDim.y + blockIdx.y;
    words = a.partials + before * kWords * step + place.thread;
  }

  INLINE void store(const State& state) const {
    UNROLL
    for (int i = 0; i < kWords; ++i) words[i * step] = reinterpret_cast<const Sum*>(&state)[i];
  }

  INLINE State load() const {
    State state;
    UNROLL
    for (int i = 0; i < kWords; ++i) reinterpret_cast<Sum*>(&state)[i] = words[i * step];
    return state;
  }
};

// All teams of a warp go on until the last has ended, which keeps their shuffles cheap.
template <class Pass>
INLINE typename Pass::State fold_entries(Pass& pass, const Task& task, int head, int heads) {
  typename Pass::State state;
  for (int done = 0; __any_sync(kAllLanes, done < task.length);) {
    Link links[kInFlight];
    UNROLL
    for (Link& link : links) {
      link = pass.link(task.begin + done, head, done < task.length);
      if (kAllHeads) head = head + 1 < heads ? head + 1 : 0;
      if (!kAllHeads || head == 0) ++done;
    }
    typename Pass::Gathered gathered[kInFlight];
    UNROLL
    for (int i = 0; i < kInFlight; ++i) gathered[i] = pass.gather(links[i]);
    // Where the registers have no room for a second row, the cache fetches it meanwhile.
    if (kInFlight == 1) pass.prefetch(pass.link(task.begin + done, head, done < task.length));
    pass.add(state, links, gathered);
  }
  return state;
}

// The first launch. A term's splits come before its rows, since they take longest.
template <class Pass>
INLINE Pass walk_rows(const Arguments& a) {
  const Term& term = owner_of_block(a.terms, a.term_count);
  const Place place(a);
  const Segments segments = Pass::segments(a, term);
  const i64 number = i64(blockIdx.x - term.first_block) * a.block_rows + place.row;
  const bool is_split = number < term.splits;
  Task task;
  if (!place.is_idle) {
    task = is_split ? task_of_split(segments, number) : task_of_row(segments, number - term.splits);
    if (is_split && place.head == 0 && place.column == 0) {
      const bool is_first = task.row >= 0 && task.begin == segments.ptr[task.row];
      a.hubs[term.first_split + number] = is_first ? task.row : -1;
    }
  }

  const Tensors tensors(a, term, place.column);
  Pass pass(tensors, task.row, place.head, task.length > 0);
  const typename Pass::State state = fold_entries(pass, task, place.head, a.heads);
  if (task.row >= 0 && is_split) Partial<typename Pass::State>(a, term, place, number).store(state);
  if (task.row >= 0 && !is_split) state.finish(tensors, task.row, place.head);
  return pass;
}

// The second launch has a block for each split, and that of a hub's first does the work. Each row
// of its teams merges a share of the splits, and then the first merges the shares.
template <class Pass>
INLINE void merge_hubs(const Arguments& a) {
  using State = typename Pass::State;
  constexpr int kLeastShare = 8, kMostShares = 32;
  const Term& term = owner_of_block(a.terms, a.term_count);
  const i64 first = blockIdx.x - term.first_block, row = a.hubs[term.first_split + first];
  if (row < 0) return;
  const Place place(a);
  const i64* ptr = Pass::segments(a, term).ptr;
  const int splits = (ptr[row + 1] - 1 - ptr[0]) / kChunk - first;
  const int shares = min(ceil_div(splits, kLeastShare), min(a.block_rows, kMostShares));

  const auto partial = [&](int split) { return Partial<State>(a, term, place, first + split); };
  State state;
  const auto merge = [&](int begin, int end, int step) {
#pragma unroll kInFlight
    for (int split = begin; split < end; split += step) state.merge(partial(split).load());
  };
  const bool has_share = !place.is_idle && place.row < shares;
  if (has_share) merge(place.row, splits, shares);
  if (has_share && place.row > 0) partial(place.row).store(state);
  __syncthreads();
  if (!has_share || place.row > 0) return;
  merge(1, shares, 1);
  state.finish(Tensors(a, term, place.column), row, place.head);
}
