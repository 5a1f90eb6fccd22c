// Weighted sums of gathered rows, for all edge types. An invocation takes one vector of columns,
// of a split or of an output's row. The order is fixed, so the bits never vary.
#version 460
#define DENSE
#include "common.glsl"

layout(constant_id = 2) const bool QUADS = false;
layout(constant_id = 3) const uint CHUNK = 128;
#include "layer/tables.glsl"
#include "layer/splits.glsl"

struct Matrix {
  Address ptr, index, type_ptr;
  uint index_words, to_pairs, heads;
};
TABLE(Matrices, Matrix);

// The entries of the phase RESULTS.
struct Sum {
  Address result, addend;
  uint rows, width, first_term, end_term;
};
TABLE(Sums, Sum);

// The entries of the phase PARTIALS.
struct Summand {
  Address inputs, weights, partials;
  uint rows, width, type, first, splits;
};
TABLE(Summands, Summand);

Matrix matrix;

Rows rows_of(Summand term) {
  if (matrix.to_pairs == 0) return Rows(matrix.ptr, term.first, term.rows);
  return pairs_of(matrix.ptr, matrix.type_ptr, term.type, term.rows);
}

// The index of the inputs' row 0.
uint first_input(Summand term) {
  return matrix.to_pairs != 0 ? term.first : offset_at(matrix.type_ptr, term.type);
}

vec4 weighted(Summand term, uint first, uint position, uint column, uint head) {
  uint row = position;
  if (is_given(matrix.index)) row = index_at(matrix.index, matrix.index_words, position) - first;
  const vec4 values = load_at(TYPE, term.inputs, row * term.width + column);
  if (!is_given(term.weights)) return values;
  return values * Floats(term.weights).at[position * matrix.heads + head];
}

vec4 sum_of(Summand term, Task task, uint column) {
  vec4 sum = vec4(0);
  if (task.begin == task.end) return sum;
  const uint first = first_input(term);
  const uint head = matrix.heads == 1 ? 0 : column / (term.width / matrix.heads);
  ADD_UP(sum, i, task.begin, task.end, weighted(term, first, i, column, head))
  ADD_UP(sum, i, task.first_split, task.end_split,
         load_at(FLOAT32, term.partials, i * term.width + column))
  return sum;
}

void sum_split(Place place) {
  const Summand term = Summands(entries_at).at[place.entry];
  const uint element = task_at(place) * LENGTH, split = element / term.width;
  if (split >= term.splits) return;
  const Task task = task_of_split(rows_of(term), split);
  if (task.row == NONE) return;
  store_at(FLOAT32, term.partials, element, sum_of(term, task, element % term.width));
}

void sum_row(Place place) {
  const Sum own = Sums(entries_at).at[place.entry];
  const uint element = task_at(place) * LENGTH, row = element / own.width;
  if (row >= own.rows) return;
  vec4 sum = is_given(own.addend) ? load_at(TYPE, own.addend, element) : vec4(0);
  for (uint number = own.first_term; number < own.end_term; ++number) {
    const Summand term = Summands(terms_at).at[number];
    sum += sum_of(term, task_of_row(rows_of(term), row), element % own.width);
  }
  store_at(TYPE, own.result, element, sum);
}

void main() {
  matrix = Matrices(header_at).at[0];
  if (phase == PARTIALS) sum_split(find_place()); else sum_row(find_place());
}
