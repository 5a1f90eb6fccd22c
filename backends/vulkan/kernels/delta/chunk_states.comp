// The pass over a sequence's chunks. Each row of a chunk reads the state from before the chunk, and
// writes to the one after it.
#version 460
#include "common.glsl"
#include "delta/sequences.glsl"

layout(push_constant) uniform Arguments {
  Address sequences;
  Address states, updates, reads, writes, values, extra, decay;
  uint k, n, heads, chunk_rows;
  bool reverse;
  uint first_group;
};

#include "delta/state_teams.glsl"

uint matrix_at(Task task, uint turn) {
  turn = min(turn, task.count - 1);  // lavapipe makes a loop's uniform loads once too often
  return (task.begin + (reverse ? task.count - 1 - turn : turn)) * heads + task.head;
}

// `done` counts the rows of all the sequence's chunks.
void fetch(Task task, uint done) {
  const uint row = matrix_at(task, done / chunk_rows) * chunk_rows + done % chunk_rows;
  fetch_keys(reads, writes, row, 1, STAGE);
  fetch_values(task, values, row, 1, STAGE);
}

// Returns the row's update.
vec4 advance(State state, inout State change, uint row) {
  vec4 recalled = vec4(0);
  EACH(i, TILES) recalled += state[i] * reader_at(row, i);
  const vec4 update = value_at(row) + team_sum(recalled);
  EACH(i, TILES) change[i] += outerProduct(update, writer_at(row, i));
  return update;
}

void main() {
  const Task task = task_at(sequences, first_group + gl_WorkGroupID.x, heads, n, WIDTH);
  State state, change;
  fetch(task, 0);
  load_state(state, task, FLOAT32, task.before, task.head);
  for (uint turn = 0; turn < task.count; ++turn) {
    const uint matrix = matrix_at(task, turn);
    const float kept = Floats(decay).at[matrix];
    store_state(state, task, TYPE, states, matrix);
    load_state(change, task, TYPE, extra, matrix);
    for (uint top = 0; top < chunk_rows; top += STAGE) {
      publish();
      const uint done = turn * chunk_rows + top + STAGE;
      if (done < task.count * chunk_rows) fetch(task, done);
      vec4 own = vec4(0);
      [[dont_unroll]] for (uint row = 0; row < STAGE; ++row) {
        const vec4 update = advance(state, change, row);
        if (row == member()) own = update;
      }
      if (member() < STAGE && has_columns(task)) {
        store_quad(TYPE, updates, quad_in(task, matrix * chunk_rows + top + member()), own);
      }
      barrier();
    }
    EACH(i, TILES) state[i] = kept * state[i] + change[i];
  }
  store_state(state, task, FLOAT32, task.after, task.head);
}
