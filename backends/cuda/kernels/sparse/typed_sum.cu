// SpMM for all edge types of a layer: each output row adds up a segment of each of its terms.
//
// A segment of up to kChunk entries is added by its row's team. A longer one is cut at the
// multiples of kChunk. `add_splits` gives a team to each split, `join_splits` adds up each aligned
// run of kRun splits that lies within one segment, and the row's team adds what is left of them.
// The order is fixed, and there are no atomics.
#include "sparse/row_sums.cuh"

constexpr int kVector = kVectorBytes / sizeof(T);
constexpr int kRun = 32;

struct Output {
  T* out;
  const T* addend;
  i64 rows;
  unsigned first_block;
  int first_term, end_term;
  int width, team_shift;
  bool has_vectors;  // all its rows, and those of its terms, are made of aligned vectors
};

struct Term {
  const T* inputs;
  const Sum* weight;
  i64 first;
  i64 splits, first_scratch;
  unsigned first_block;
  int type, output;
};

// A term's part of the sparse matrix.
struct Block {
  const i64* ptr;
  i64 rows, column;
};

// A lane's place: the row or split of its team, and its first columns.
struct Place {
  i64 task;
  int lane, lanes;

  INLINE Place(unsigned first_block, int team_shift)
      : task((i64(blockIdx.x - first_block) * kThreads + threadIdx.x) >> team_shift),
        lane(threadIdx.x % (1 << team_shift)),
        lanes(1 << team_shift) {}
};

struct Arguments {
  const i64* ptr;
  const Index* index;
  const i64* type_ptr;
  i64* scratch;  // for each term: the row that owns each split, or -1, and then the splits' sums
  int output_count, term_count;
  bool to_pairs;
  Output outputs[TABLE];
  Term terms[TABLE];

  INLINE Block block_of(const Term& term, i64 rows) const {
    const i64 first_pair = type_ptr[term.type];
    if (!to_pairs) return {ptr + term.first, rows, first_pair};
    return {ptr + first_pair, min(rows, type_ptr[term.type + 1] - first_pair), term.first};
  }

  INLINE i64* owners(const Term& term) const { return scratch + term.first_scratch; }

  template <int Length>
  INLINE RowSums<Length>& partial(const Term& term, i64 split, int width, int column) const {
    Sum* const sums = reinterpret_cast<Sum*>(owners(term) + term.splits);
    return *reinterpret_cast<RowSums<Length>*>(sums + split * width + column);
  }

  template <int Length>
  INLINE void add_entries(RowSums<Length>& sums, const Term& term, const Block& block, int width,
                          int column, i64 begin, i64 end) const {
    sums.add_entries(
        term.inputs + column, width, begin, end, 1,
        [&](i64 j) { return Index(index[j] - block.column); },
        [&](i64 j) { return term.weight ? term.weight[j] : Sum(1); });
  }

  template <int Length>
  INLINE void add_split(const Term& term, const Output& output, Place place) const {
    const Block block = block_of(term, output.rows);
    const i64 begin = block.ptr[0] + (place.task + 1) * kChunk;
    i64 row = -1;
    if (begin < block.ptr[block.rows]) {
      row = count_below(block.ptr, block.rows, begin) - 1;
      const i64 end = block.ptr[row + 1];
      if (begin == end || end - block.ptr[row] <= kChunk) row = -1;
    }
    if (place.lane == 0) owners(term)[place.task] = row;
    if (row < 0) return;
    const i64 end = min(begin + kChunk, block.ptr[row + 1]);
    for (int column = place.lane * Length; column < output.width; column += place.lanes * Length) {
      RowSums<Length> sums;
      add_entries(sums, term, block, output.width, column, begin, end);
      partial<Length>(term, place.task, output.width, column) = sums;
    }
  }

  template <int Length>
  INLINE void join_run(const Term& term, const Output& output, Place place) const {
    const i64 first = place.task, last = first + kRun - 1;
    if (first % kRun || last >= term.splits) return;
    if (owners(term)[first] < 0 || owners(term)[first] != owners(term)[last]) return;
    for (int column = place.lane * Length; column < output.width; column += place.lanes * Length) {
      RowSums<Length> sums;
#pragma unroll 8
      for (int i = 0; i < kRun; ++i) {
        sums.add(partial<Length>(term, first + i, output.width, column).values);
      }
      partial<Length>(term, first, output.width, column) = sums;
    }
  }

  // Returns whether the segment has entries.
  template <int Length>
  INLINE bool add_segment(RowSums<Length>& sums, const Term& term, const Output& output, i64 row,
                          int column) const {
    const Block block = block_of(term, output.rows);
    if (row >= block.rows) return false;
    const i64 begin = block.ptr[row];
    i64 end = block.ptr[row + 1];
    if (end - begin > kChunk) {
      const i64 base = block.ptr[0], first = (begin - base) / kChunk;
      const i64 stop = (end - 1 - base) / kChunk;
      for (i64 split = first; split < stop;) {
        sums.add(partial<Length>(term, split, output.width, column).values);
        split += split % kRun == 0 && split + kRun <= stop ? kRun : 1;
      }
      end = base + (first + 1) * kChunk;
    }
    add_entries(sums, term, block, output.width, column, begin, end);
    return begin < end;
  }

  template <int Length>
  INLINE void add_row(const Output& output, Place place) const {
    using Vector = typename RowSums<Length>::Vector;
    for (int column = place.lane * Length; column < output.width; column += place.lanes * Length) {
      RowSums<Length> sums;
      bool has_entries = false;
      for (int term = output.first_term; term < output.end_term; ++term) {
        has_entries |= add_segment(sums, terms[term], output, place.task, column);
      }
      if (!has_entries && output.addend == output.out) return;
      const i64 offset = place.task * output.width + column;
      if (output.addend) sums.add(*reinterpret_cast<const Vector*>(output.addend + offset));
      sums.round_into(output.out + offset);
    }
  }
};

extern "C" __global__ __launch_bounds__(kThreads) void add_splits(
    const __grid_constant__ Arguments a) {
  take_turn();
  const Term& term = owner_of_block(a.terms, a.term_count);
  const Output& output = a.outputs[term.output];
  const Place place(term.first_block, output.team_shift);
  if (place.task >= term.splits) return;
  output.has_vectors ? a.add_split<kVector>(term, output, place)
                     : a.add_split<1>(term, output, place);
}

extern "C" __global__ __launch_bounds__(kThreads) void join_splits(
    const __grid_constant__ Arguments a) {
  take_turn();
  const Term& term = owner_of_block(a.terms, a.term_count);
  const Output& output = a.outputs[term.output];
  const Place place(term.first_block, output.team_shift);
  output.has_vectors ? a.join_run<kVector>(term, output, place)
                     : a.join_run<1>(term, output, place);
}

extern "C" __global__ __launch_bounds__(kThreads, 4) void add_rows(
    const __grid_constant__ Arguments a) {
  take_turn();
  const Output& output = owner_of_block(a.outputs, a.output_count);
  const Place place(output.first_block, output.team_shift);
  if (place.task >= output.rows) return;
  output.has_vectors ? a.add_row<kVector>(output, place) : a.add_row<1>(output, place);
}
