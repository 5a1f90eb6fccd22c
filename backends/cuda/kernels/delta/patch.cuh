// 16 x 16 matrices in a warp's registers. A product's sums lie in the lanes just as both operands
// of left x transpose(right) do, so a chain of products needs no exchange between lanes.
#pragma once

#include "delta/matrix_state.cuh"
#include "delta/warp_instructions.cuh"

constexpr int kPatch = 16;
constexpr int kVector = kVectorBytes / sizeof(T);
constexpr int kChunk = CHUNK;
constexpr int kKeys = KEYS;  // padded with zeros
constexpr int kTokenBands = kChunk / kPatch;

// The operands in half precision. Left has its quarters column by column, and Right row by row.
struct Left : Words {};
struct Right : Words {
  INLINE Left left() const { return {{{at[0], at[2], at[1], at[3]}}}; }
  INLINE Right transposed() const {
    return {{{transpose_matrix(at[0]), transpose_matrix(at[2]), transpose_matrix(at[1]),
              transpose_matrix(at[3])}}};
  }
};

// 32 columns of Bands x 16 rows, straight from global memory. The order of a sum's terms is free,
// so a lane takes whole vectors as they lie there.
template <int Bands>
struct Slab {
  static constexpr int kColumns = 4 * kVector;
  Words vectors[2 * Bands];

  // What is past the `rows` and `columns` reads as zero.
  INLINE Slab(const T* from, i64 pitch, int rows, int columns) {
    const int column = lane_id() % 4 * kVector;
    UNROLL
    for (int i = 0; i < 2 * Bands; ++i) {
      const int row = 8 * i + lane_id() / 4;
      const bool is_there = row < rows && column < columns;
      vectors[i] = load_vector_or_zeros(from + row * pitch + column, is_there);
    }
  }

  INLINE Right patch(int band, int half) const {
    const Words &top = vectors[2 * band], &bottom = vectors[2 * band + 1];
    const int w = 2 * half;
    return {{{top.at[w], top.at[w + 1], bottom.at[w], bottom.at[w + 1]}}};
  }
};

struct Patch {
  float at[8] = {};

  static INLINE int row(int i) { return lane_id() / 4 + i / 2 % 2 * 8; }
  static INLINE int column(int i) { return lane_id() % 4 * 2 + i % 2 + i / 4 * 8; }

  template <class Visit>
  INLINE void for_each(Visit visit) {
    UNROLL
    for (int i = 0; i < 8; ++i) visit(at[i], row(i), column(i));
  }

  // `factors` has one for each column, and starts on a vector boundary.
  INLINE Patch times_columns(const float* factors) const {
    Patch scaled;
    UNROLL
    for (int i = 0; i < 8; i += 2) {
      const float2 pair = *reinterpret_cast<const float2*>(factors + column(i));
      scaled.at[i] = at[i] * pair.x, scaled.at[i + 1] = at[i + 1] * pair.y;
    }
    return scaled;
  }

  INLINE Patch times(float factor) const {
    Patch scaled;
    UNROLL
    for (int i = 0; i < 8; ++i) scaled.at[i] = at[i] * factor;
    return scaled;
  }

  INLINE Patch plus(float factor, const Patch& other) const {
    Patch sums;
    UNROLL
    for (int i = 0; i < 8; ++i) sums.at[i] = at[i] + factor * other.at[i];
    return sums;
  }

  INLINE unsigned quarter(int m) const { return pack(T(), at[2 * m], at[2 * m + 1]); }
  INLINE Left left() const { return {{{quarter(0), quarter(1), quarter(2), quarter(3)}}}; }
  INLINE Right right() const { return {{{quarter(0), quarter(2), quarter(1), quarter(3)}}}; }

  // += left x transpose(right)
  INLINE void add_product(const Left& left, const Right& right) {
    mma(T(), at, left, right.at[0], right.at[1]);
    mma(T(), at + 4, left, right.at[2], right.at[3]);
  }

  template <int Down, int Across>
  INLINE void add_product(const Slab<Down>& left, int i, const Slab<Across>& right, int j) {
    add_product(left.patch(i, 0).left(), right.patch(j, 0));
    add_product(left.patch(i, 1).left(), right.patch(j, 1));
  }
};

// A matrix in shared memory. The padding puts any 8 rows of a column in different banks.
template <int Rows, int Columns>
struct alignas(kVectorBytes) Tile {
  T at[Rows][Columns + kVector];

  // Each of these takes the patch that is `down` and `across` patches from the corner.
  INLINE Right right(int down, int across) { return {load_matrices(by_rows(down, across))}; }

  INLINE Right right_transposed(int down, int across) {
    const int row = down * kPatch + lane_id() % 16, column = across * kPatch + lane_id() / 16 * 8;
    return {load_matrices_transposed(&at[row][column])};
  }

  INLINE Patch transposed(int down, int across) {
    const Words words = load_matrices_transposed(by_rows(down, across));
    Patch patch;
    UNROLL
    for (int m = 0; m < 4; ++m) {
      const float2 pair = unpack(T(), words.at[m]);
      patch.at[2 * m] = pair.x, patch.at[2 * m + 1] = pair.y;
    }
    return patch;
  }

  INLINE void store_transposed(int down, int across, const Left& patch) {
    store_matrices_transposed(by_rows(down, across), patch);
  }

 private:
  INLINE T* by_rows(int down, int across) {
    const int lane = lane_id();
    return &at[down * kPatch + lane / 16 * 8 + lane % 8][across * kPatch + lane / 8 % 2 * 8];
  }
};
