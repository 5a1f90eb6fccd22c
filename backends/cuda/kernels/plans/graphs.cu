// A graph's plan: its edges are checked and copied, and then sorted. Each step is one launch.
#include "plans/faults.cuh"
#include "plans/radix_sort.cuh"

// A weight of each edge is float32 or float64, which is too little difference for a variant.
INLINE void store_weight(void* weights, bool is_double, i64 at, double value) {
  if (is_double) {
    static_cast<double*>(weights)[at] = value;
  } else {
    static_cast<float*>(weights)[at] = value;
  }
}

struct EdgeIndex {
  const i64* data;
  i64 row_stride, column_stride;
  i64 first_edge;  // among the edges of all the tensors
  i64 first_source, sources, first_target, targets;
};

template <int Length>
struct CheckArguments {
  Index *sources, *targets, *types;
  i64* changed;
  const i64* edge_type;
  Reporter reporter;
  i64 end;  // of the edges of this table's tensors
  i64 types_allowed;
  int first_place, places;  // of this table in the whole list, and the length of that
  int count;
  bool compares;
  EdgeIndex table[Length];

  // The last tensor that starts at or before the edge.
  INLINE int entry_of(i64 edge) const {
    int low = 0, high = count;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      (table[middle].first_edge <= edge ? low : high) = middle;
    }
    return low;
  }

  INLINE void check() const {
    take_turn();
    __shared__ int has_reported;  // or a tensor of garbage would send each edge over the bus
    if (threadIdx.x == 0) has_reported = 0;
    __syncthreads();
    const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x, edge = table[0].first_edge + thread;
    if (thread == 0 && !compares) *changed = 0;
    if (edge >= end) return;
    const int entry = entry_of(edge), place = first_place + entry;
    const EdgeIndex& own = table[entry];
    const i64 column = edge - own.first_edge;
    const i64* const ends = own.data + column * own.column_stride;

    auto copy = [&](int field, Index* to, i64 value, i64 first, i64 bound) {
      const bool is_good = u64(value) < u64(bound);
      const Index checked = is_good ? first + value : -1;
      if (compares) {
        if (to && to[edge] != checked) *changed = 1;
        return;
      }
      if (to) to[edge] = checked;
      if (!is_good && reporter.fault && atomicExch(&has_reported, 1) == 0) {
        reporter.report(kRange, 3 * (places * column + place) + field, value, bound);
      }
    };
    const i64 source = ends[0], target = ends[own.row_stride];
    const i64 type = edge_type ? edge_type[edge] : place;
    copy(0, sources, source, own.first_source, own.sources);
    copy(1, targets, target, own.first_target, own.targets);
    copy(2, types, type, 0, types_allowed);
  }
};

// A launch copies the whole table, so few tensors get a short one.
extern "C" __global__ void check_few_edges(const __grid_constant__ CheckArguments<FEW> a) {
  a.check();
}

extern "C" __global__ void check_many_edges(const __grid_constant__ CheckArguments<MANY> a) {
  a.check();
}

struct CsrArguments {
  i64* ptr;
  Index *owner, *index;
  void* sorted_values;
  bool* spoiled;
  const Index *rows, *columns;
  const void* values;
  const i64* limit;
  Sorter sorter;
  i64 entries, row_count;
  bool is_double;

  INLINE double value_at(i64 i) const {
    return is_double ? static_cast<const double*>(values)[i] : static_cast<const float*>(values)[i];
  }
};

extern "C" __global__ __launch_bounds__(kThreads) void coo_to_csr(const CsrArguments a) {
  const i64 length = a.limit ? max(min(*a.limit, a.entries), 0LL) : a.entries;
  for (i64 row = grid_thread(); a.spoiled && row < a.row_count; row += grid_threads()) {
    a.spoiled[row] = false;
  }
  // Entries that are left out get one more row.
  a.sorter.sort(length, a.row_count, [&](i64 i) {
    return a.rows[i] < 0 || (a.columns && a.columns[i] < 0) ? Index(a.row_count) : a.rows[i];
  });
  for (i64 j = grid_thread(); j < a.entries; j += grid_threads()) {
    if (j >= length) a.sorter.order[j] = j;
    const i64 place = a.sorter.order[j];
    const Index row = j < length ? a.sorter.keys[j] : Index(a.row_count);
    const bool is_kept = row < a.row_count;
    a.owner[j] = is_kept ? row : 0;
    if (a.index) a.index[j] = is_kept ? a.columns[place] : 0;
    if (a.values) store_weight(a.sorted_values, a.is_double, j, is_kept ? a.value_at(place) : 0);
    if (a.spoiled && !is_kept && j < length && a.rows[place] >= 0) a.spoiled[a.rows[place]] = true;
  }
  for (i64 row = grid_thread(); row <= a.row_count; row += grid_threads()) {
    a.ptr[row] = count_below(a.sorter.keys, length, row);
  }
}

struct PairArguments {
  i64 *type_ptr, *pair_ptr;
  Index* pair_target;
  i64* unit_ptr;
  Index *edge_pair, *edge_source;
  void* inverse_degree;
  i64* counts;
  const Index *types, *targets, *sources;
  Sorter sorter;
  i64 edges, type_count, target_count;
  i64 room;  // for pairs
  bool is_double;

  // Edges that are left out get one more key.
  INLINE Index last_key() const { return type_count * target_count; }
  INLINE bool is_kept(i64 j) const { return sorter.keys[j] < last_key(); }
  INLINE bool starts_pair(i64 j) const {
    return is_kept(j) && (j == 0 || sorter.keys[j] != sorter.keys[j - 1]);
  }
};

struct PairCounts {
  Count before_block, pairs, edges;
};

INLINE PairCounts count_pairs(const PairArguments& a, Stretch own) {
  Count pairs = 0, edges = 0;
  for (i64 j = own.begin + threadIdx.x; j < own.end; j += kThreads) {
    pairs += a.starts_pair(j), edges += a.is_kept(j);
  }
  sum_before(pairs, pairs), sum_before(edges, edges);
  Count* const of_blocks = a.sorter.counts;
  if (threadIdx.x == 0) of_blocks[2 * blockIdx.x] = pairs, of_blocks[2 * blockIdx.x + 1] = edges;
  sync_grid();
  const bool has_block = threadIdx.x < gridDim.x;  // there are no more blocks than threads
  pairs = has_block ? of_blocks[2 * threadIdx.x] : 0;
  PairCounts all;
  sum_before(threadIdx.x < blockIdx.x ? pairs : 0, all.before_block);
  sum_before(pairs, all.pairs);
  sum_before(has_block ? of_blocks[2 * threadIdx.x + 1] : 0, all.edges);
  return all;
}

extern "C" __global__ __launch_bounds__(kThreads) void group_pairs(const PairArguments a) {
  a.sorter.sort(a.edges, a.last_key(), [&](i64 i) {
    const bool is_bad = a.types[i] < 0 || a.targets[i] < 0 || a.sources[i] < 0;
    return is_bad ? a.last_key() : Index(a.types[i] * a.target_count + a.targets[i]);
  });
  const Stretch own(a.edges);
  const PairCounts all = count_pairs(a, own);

  Count started = all.before_block;
  for (i64 first = own.begin; first < own.end; first += kThreads) {
    const i64 j = first + threadIdx.x;
    const bool starts = j < own.end && a.starts_pair(j), is_kept = j < all.edges;
    Count in_tile;
    const i64 pair = i64(started + sum_before(starts, in_tile)) - !starts;
    started += in_tile;
    if (j >= own.end) continue;
    a.edge_pair[j] = is_kept ? pair : 0;
    a.edge_source[j] = is_kept ? a.sources[a.sorter.order[j]] : 0;
    if (starts) a.pair_ptr[pair] = j, a.pair_target[pair] = a.sorter.keys[j] % Index(a.target_count);
  }
  for (i64 pair = grid_thread(); pair <= a.room; pair += grid_threads()) {
    a.unit_ptr[pair] = min(pair, i64(all.pairs));
    if (pair >= all.pairs) a.pair_ptr[pair] = all.edges;
    if (pair >= all.pairs && pair < a.room) a.pair_target[pair] = 0;
  }
  if (grid_thread() == 0) a.counts[0] = all.pairs, a.counts[1] = all.edges;
  sync_grid();

  for (i64 j = grid_thread(); j < a.edges; j += grid_threads()) {
    const i64 pair = a.edge_pair[j];
    const i64 degree = j < all.edges ? a.pair_ptr[pair + 1] - a.pair_ptr[pair] : 0;
    // In float32 the division is rounded once, as torch's is.
    const double inverse = !degree ? 0 : a.is_double ? 1.0 / degree : 1.0f / float(degree);
    store_weight(a.inverse_degree, a.is_double, j, inverse);
  }
  // From the last thread, since the first ones have had the most edges.
  for (i64 type = grid_threads() - 1 - grid_thread(); type <= a.type_count; type += grid_threads()) {
    const i64 j = count_below(a.sorter.keys, all.edges, type * a.target_count);
    a.type_ptr[type] = j < all.edges ? a.edge_pair[j] : all.pairs;
  }
}
