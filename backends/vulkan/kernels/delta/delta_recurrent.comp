// The gated delta scan, token by token. The queries are the readers and the keys the writers.
#version 460
#include "common.glsl"
#include "delta/sequences.glsl"

layout(push_constant) uniform Arguments {
  Address sequences;
  Address results, queries, keys, values, g, beta;
  uint k, n, key_heads, heads;
  float scale;
  uint first_group;
};

#include "delta/state_teams.glsl"

shared vec2 gates[STAGE];  // the decay and beta
vec2 fetched_gates = vec2(0);

void fetch(Task task, uint done) {
  const uint token = task.begin + done, rows = min(task.count - done, STAGE);
  fetch_keys(queries, keys, token * key_heads + task.head / (heads / key_heads), key_heads, rows);
  fetch_values(task, values, token * heads + task.head, heads, rows);
  if (thread() < rows) {
    const uint at = (token + thread()) * heads + task.head;
    fetched_gates.x = Floats(g).at[at];
    if (is_given(beta)) fetched_gates.y = Floats(beta).at[at];
  }
}

// Returns the token's output, unscaled.
vec4 advance(inout State state, uint row) {
  vec4 update = value_at(row), output_part = vec4(0);
  EACH(i, TILES) state[i] *= gates[row].x;
  if (is_given(beta)) {
    vec4 recalled = vec4(0);
    EACH(i, TILES) recalled += state[i] * writer_at(row, i);
    update = gates[row].y * (update - team_sum(recalled));
  }
  EACH(i, TILES) {
    state[i] += outerProduct(update, writer_at(row, i));
    output_part += state[i] * reader_at(row, i);
  }
  return team_sum(output_part);
}

void main() {
  const Task task = task_at(sequences, first_group + gl_WorkGroupID.x, heads, n, WIDTH);
  State state;
  fetch(task, 0);
  load_state(state, task, FLOAT32, task.before, task.head);
  for (uint done = 0; done < task.count; done += STAGE) {
    if (thread() < STAGE) gates[thread()] = vec2(decay_of(fetched_gates.x), fetched_gates.y);
    publish();
    if (done + STAGE < task.count) fetch(task, done + STAGE);
    const uint rows = min(task.count - done, STAGE);
    vec4 own = vec4(0);
    for (uint row = 0; row < rows; ++row) {
      const vec4 result = advance(state, row);
      if (row == member()) own = result;
    }
    if (member() < rows && has_columns(task)) {
      const uint token = task.begin + done + member();
      store_quad(TYPE, results, quad_in(task, token * heads + task.head), scale * own);
    }
    barrier();
  }
  store_state(state, task, FLOAT32, task.after, task.head);
}
