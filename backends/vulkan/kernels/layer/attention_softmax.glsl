// What the two passes by target share: a softmax that takes its scores as they come.
//
// The state starts with the peak of the scores. All the rest is sums with the weights
// exp(score - peak), which are scaled down when the peak rises. The first is the weights' total.

vec4 state[STATE];
#define peak state[0].x
#define total state[0].y

uint row_count() { return term.targets; }
Rows rows_of_pass() { return pairs_of(call.ptr, call.type_ptr, term.type, term.targets); }

Link link_of(uint target, uint head) { return Link(0, target, 0, 0, head); }

void start(uint target, uint head) {
  [[unroll]] for (uint i = 0; i < STATE; ++i) state[i] = vec4(0);
  peak = uintBitsToFloat(0xFF7FFFFFu);  // finite, so that a score of -inf gets 0 and not NaN
  load_target(link_of(target, head), tile);
  load_vector(link_of(target, head), tile);
}

Link visit(uint target, uint head, uint position) {
  const uint source = index_at(call.index, call.index_words, position) - term.first_source;
  const Link link = Link(position, target, source, edge_at(position), head);
  load_source(link, tile);
  load_edge(link, tile);
  return link;
}

// Gives the score's weight. The peak passes over a NaN, which spoils the total when it is added.
float raise_peak(float score) {
  const float raised = score > peak ? score : peak, factor = exp(peak - raised);
  [[unroll]] for (uint i = 0; i < STATE; ++i) state[i] *= factor;
  peak = raised;
  return exp(score - raised);
}

void merge(vec4 other[STATE]) {
  const float factor = raise_peak(other[0].x), raised = peak;
  [[unroll]] for (uint i = 0; i < STATE; ++i) state[i] += factor * other[i];
  peak = raised;
}
