// Copies a batch into buffers of a fixed size, checks its edges and counts their distinct targets.
// The first blocks take the tensors of rows, and the rest take the edge indices.
#include "common.cuh"

struct Rows {
  char* out;
  const char* input;
  i64 out_bytes, input_bytes;
  unsigned first_block;
};

struct Edges {
  i64 *padded, *masked;
  const i64* ends;
  int *counts, *marks;
  i64 row_stride, column_stride;
  i64 edges, room;
  i64 sources, targets, spare_sources, spare_targets;
  unsigned first_block;
};

struct Arguments {
  int row_count, edge_count;
  unsigned row_blocks;
  bool repeats;
  Rows rows[TABLE];
  Edges edges[TABLE];
};

// The byte of the input that goes to a byte of the output, or -1 for a zero.
INLINE i64 origin_of(const Rows& own, i64 at, bool repeats) {
  if (at < own.input_bytes) return at;
  return repeats && own.input_bytes ? at % own.input_bytes : -1;
}

INLINE bool is_aligned(const char* address) {
  return reinterpret_cast<u64>(address) % kVectorBytes == 0;
}

// A thread writes one vector.
INLINE void pad_rows(const Rows& own, bool repeats) {
  const i64 at = (i64(blockIdx.x - own.first_block) * blockDim.x + threadIdx.x) * kVectorBytes;
  const i64 from = origin_of(own, at, repeats), end = min(at + kVectorBytes, own.out_bytes);
  const bool writes_whole = end == at + kVectorBytes && is_aligned(own.out + at);
  const bool reads_whole = from + kVectorBytes <= own.input_bytes && is_aligned(own.input + from);
  if (writes_whole && (from < 0 || reads_whole)) {
    *reinterpret_cast<int4*>(own.out + at) =
        from < 0 ? int4{} : *reinterpret_cast<const int4*>(own.input + from);
    return;
  }
  for (i64 byte = at; byte < end; ++byte) {
    const i64 origin = origin_of(own, byte, repeats);
    own.out[byte] = origin < 0 ? 0 : own.input[origin];
  }
}

// A thread writes one edge.
INLINE void pad_edges(const Edges& own) {
  const i64 edge = i64(blockIdx.x - own.first_block) * blockDim.x + threadIdx.x;
  i64 source = -1, target = -1;
  if (edge < own.edges) {
    source = own.ends[edge * own.column_stride];
    target = own.ends[edge * own.column_stride + own.row_stride];
  }
  const bool is_good = u64(source) < u64(own.sources) && u64(target) < u64(own.targets);
  if (edge < own.edges && !is_good) own.counts[0] = 1;
  const int firsts = __syncthreads_count(is_good && atomicExch(own.marks + target, 1) == 0);
  if (threadIdx.x == 0 && firsts) atomicAdd(own.counts + 1, firsts);
  if (edge >= own.room) return;
  own.padded[edge] = is_good ? source : own.sources + edge % own.spare_sources;
  own.padded[own.room + edge] = is_good ? target : own.targets + edge % own.spare_targets;
  own.masked[edge] = is_good ? source : -1;
  own.masked[own.room + edge] = is_good ? target : -1;
}

extern "C" __global__ void pad_batch(const __grid_constant__ Arguments arguments) {
  take_turn();
  if (blockIdx.x < arguments.row_blocks) {
    pad_rows(owner_of_block(arguments.rows, arguments.row_count), arguments.repeats);
  } else {
    pad_edges(owner_of_block(arguments.edges, arguments.edge_count));
  }
}
