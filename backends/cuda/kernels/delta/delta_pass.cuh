// What the passes of the gated delta scan share. Every patch in them is transposed: a row is a
// column of the state, and a column is a token.
#pragma once

#include "delta/chunk_pass.cuh"
#include "delta/delta_prepare.cuh"

// The chunks of a block's sequence, as its movers see them.
class Sequence {
  const DeltaArguments& a;
  const Strip& strip;
  const i64 begin = a.ptr[strip.segment], length = a.ptr[strip.segment + 1] - begin;
  const i64 first_key = a.key_offset(begin, strip.head), first_value = a.value_offset(begin, strip);

  INLINE int rows(i64 chunk) const { return min(length - chunk * kChunk, i64(kChunk)); }
  INLINE i64 values(i64 chunk) const { return first_value + chunk * kChunk * a.value_pitch(); }

 public:
  INLINE Sequence(const DeltaArguments& a, const Strip& strip) : a(a), strip(strip) {}

  INLINE int chunks() const { return ceil_div(length, kChunk); }
  INLINE i64 task(i64 chunk) const {
    return ((begin >> kChunkShift) + strip.segment + chunk) * a.sizes.heads + strip.head;
  }

  INLINE void fetch(KeyTile& tile, const T* keys, i64 chunk) const {
    const T* const from = keys + first_key + chunk * kChunk * a.key_pitch();
    fetch_tile(tile, from, a.key_pitch(), rows(chunk), a.sizes.keys);
  }

  INLINE void fetch(ValueTile& tile, Prepared& prepared, i64 chunk) const {
    fetch_tile(tile, a.v + values(chunk), a.value_pitch(), rows(chunk), strip.columns);
    const auto from = reinterpret_cast<Words*>(static_cast<Prepared*>(a.workspace) + task(chunk));
    share_among_movers<sizeof(Prepared) / kVectorBytes>([&](unsigned i) {
      copy_vector_or_zeros(reinterpret_cast<Words*>(&prepared) + i, from + i, true);
    });
  }

  INLINE void drain(ValueTile& tile, i64 chunk) const {
    drain_tile(tile, a.out + values(chunk), a.value_pitch(), rows(chunk), strip.columns);
  }
};

// errors = solver (v - since_start * recalled), or v without beta
INLINE void find_errors(Patch (&errors)[kTokenBands], const Patch (&recalled)[kTokenBands],
                        ValueTile& v, Prepared& prepared, int worker) {
  UNROLL
  for (int j = 0; j < kTokenBands; ++j) {
    const Patch values = v.transposed(j, worker);
    if constexpr (kHasBeta) {
      const Patch decayed = recalled[j].times_columns(prepared.since_start + j * kPatch);
      const Left missing = values.plus(-1, decayed).left();
      UNROLL
      for (int i = j; i < kTokenBands; ++i) errors[i].add_product(missing, prepared.solver(i, j));
    } else {
      errors[j] = values;
    }
  }
}

INLINE void store_results(ValueTile& tile, const Patch (&results)[kTokenBands], int worker) {
  __syncwarp();
  UNROLL
  for (int i = 0; i < kTokenBands; ++i) tile.store_transposed(i, worker, results[i].left());
}
