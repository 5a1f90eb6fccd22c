// A state in the registers of plain invocations.
//
// A team of neighbours in a subgroup shares four columns, and deals their rows among its members,
// who add up what they read by shuffles. The rows that read and write the state pass through shared
// memory, STAGE at a time: `fetch` starts the next loads while the last ones are being used.
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_KHR_shader_subgroup_shuffle : require

layout(constant_id = 3) const uint DEPTH = 128;  // at least K
layout(constant_id = 4) const uint SUBGROUP_SIZE = 32;
layout(constant_id = 5) const uint TEAM = 16;
layout(constant_id = 6) const uint STAGE = 16;  // at most TEAM: a member looks after one of them
const uint TEAMS = THREADS / TEAM, WIDTH = 4 * TEAMS;
const uint ROW_QUADS = DEPTH / 4, TILES = ROW_QUADS / TEAM;
const uint LOADS = (STAGE * ROW_QUADS + THREADS - 1) / THREADS;

#define State mat4[TILES]  // a column of a mat4 is part of a row of the state

shared vec4 readers[STAGE * ROW_QUADS], writers[STAGE * ROW_QUADS], staged_values[STAGE * TEAMS];
uvec4 fetched_readers[LOADS], fetched_writers[LOADS], fetched_value;

uint thread() { return gl_SubgroupID * SUBGROUP_SIZE + gl_SubgroupInvocationID; }
uint team() { return thread() / TEAM; }
uint member() { return thread() % TEAM; }

bool has_columns(Task task) { return task.left + 4 * team() < padded(n); }

// The team's quad in a row of values, or of a state.
uint quad_in(Task task, uint row) { return (row * padded(n) + task.left) / 4 + team(); }

uint state_row(uint tile, uint row) { return 4 * (tile * TEAM + member()) + row; }

void load_state(out State state, Task task, uint type, Address data, uint matrix) {
  EACH(i, TILES) {
    EACH(j, 4) {
      const uint row = state_row(i, j);
      state[i][j] = vec4(0);
      if (is_given(data) && row < k && has_columns(task)) {
        state[i][j] = load_quad(type, data, quad_in(task, matrix * k + row));
      }
    }
  }
}

void store_state(State state, Task task, uint type, Address data, uint matrix) {
  EACH(i, TILES) {
    EACH(j, 4) {
      const uint row = state_row(i, j);
      if (row < k && has_columns(task)) {
        store_quad(type, data, quad_in(task, matrix * k + row), state[i][j]);
      }
    }
  }
}

// Left as bits, since widening them would wait for the load.
uvec4 fetch_quad(Address data, uint quad, bool is_inside) {
  if (!is_inside) return uvec4(0);
  return TYPE == FLOAT32 ? Bytes16(data).at[quad] : uvec4(Bytes8(data).at[quad], 0, 0);
}

vec4 widened(uvec4 bits) {
  return TYPE == FLOAT32 ? uintBitsToFloat(bits) : vec4(widen(TYPE, bits.x), widen(TYPE, bits.y));
}

void fetch_keys(Address reading, Address writing, uint first_row, uint stride, uint rows) {
  EACH(i, LOADS) {
    const uint place = i * THREADS + thread(), row = place / ROW_QUADS, quad = place % ROW_QUADS;
    const uint at = (first_row + row * stride) * (padded(k) / 4) + quad;
    const bool is_inside = row < rows && 4 * quad < k;
    fetched_readers[i] = fetch_quad(reading, at, is_inside);
    fetched_writers[i] = fetch_quad(writing, at, is_inside);
  }
}

void fetch_values(Task task, Address data, uint first_row, uint stride, uint rows) {
  const uint quad = quad_in(task, first_row + member() * stride);
  fetched_value = fetch_quad(data, quad, member() < rows && has_columns(task));
}

void publish() {
  EACH(i, LOADS) {
    const uint place = i * THREADS + thread();
    if (place < STAGE * ROW_QUADS) {
      readers[place] = widened(fetched_readers[i]);
      writers[place] = widened(fetched_writers[i]);
    }
  }
  if (member() < STAGE) staged_values[team() * STAGE + member()] = widened(fetched_value);
  barrier();
}

vec4 value_at(uint row) { return staged_values[team() * STAGE + row]; }
vec4 reader_at(uint row, uint tile) { return readers[row * ROW_QUADS + tile * TEAM + member()]; }
vec4 writer_at(uint row, uint tile) { return writers[row * ROW_QUADS + tile * TEAM + member()]; }

vec4 team_sum(vec4 part) {
  [[unroll]] for (uint gap = 1; gap < TEAM; gap *= 2) part += subgroupShuffleXor(part, gap);
  return part;
}
