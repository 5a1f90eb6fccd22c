// Walks along the chunks of one sequence; see delta_chunks.glsl.
//
// Every product is transposed, so that a subgroup holds FRAGMENT_M whole columns of the state as
// its sums, and each result is the left operand of its own next product. With coopmat2 it stays in
// registers on the way. Subgroups share only the loads, which run a chunk ahead, and those past
// the block's WIDTH do nothing else.
#version 460
#include "common.glsl"
#include "delta/sequences.glsl"
#include "delta/delta_chunks.glsl"
#ifdef TIER_COOPMAT2
#extension GL_NV_cooperative_matrix2 : require
#endif

layout(constant_id = 7) const uint DEPTH = 128;  // at least K, and a multiple of CHUNK
layout(constant_id = 8) const uint WIDTH = 32;
layout(constant_id = 9) const bool HAS_BETA = true;

layout(push_constant) uniform Arguments {
  Address sequences, records;
  Address results, queries, keys, values;
  uint k, n, key_heads, heads;
  float scale;
  uint first_group;
};

// Every row in shared memory ends in a spare vector, which spreads a column over the banks.
const uint KEY_VECTORS = DEPTH / VECTOR, KEY_PITCH = KEY_VECTORS + 1;
const uint VALUE_VECTORS = WIDTH / VECTOR, VALUE_PITCH = WIDTH / 4 + 1;
const uint COLUMN_PITCH = COLUMN_VECTORS + 1;
const uint SOLVER = 0, SCORES = CHUNK * COLUMN_PITCH;
const uint SINCE_START = 2 * SCORES, UNTIL_END = SINCE_START + CHUNK / 4;
shared uvec4 record[UNTIL_END + CHUNK / 4];
shared uvec4 key_tile[CHUNK * KEY_PITCH], query_tile[CHUNK * KEY_PITCH];
// In float32: a chunk's values and then its results, or rows of the state on their way in or out.
shared uvec4 value_tile[CHUNK * VALUE_PITCH];

const uint KEY_LOADS = (CHUNK * KEY_VECTORS + THREADS - 1) / THREADS;
const uint VALUE_LOADS = (CHUNK * VALUE_VECTORS + THREADS - 1) / THREADS;
const uint RECORD_LOADS = (RECORD_VECTORS + THREADS - 1) / THREADS;
uvec4 fetched_keys[KEY_LOADS], fetched_queries[KEY_LOADS];
uvec4 fetched_values[VALUE_LOADS], fetched_tiles[RECORD_LOADS];

Sums state[DEPTH / SIDE];

#ifdef TIER_COOPMAT2
FragmentA as_operand(Sums sums) {
#ifdef MATRIX_BFLOAT16
  // NVIDIA's conversion cuts off, which would shrink every result. So add half a step first, as a
  // float, which leaves NaN and infinity alone.
  EACH(i, sums.length()) {
    const float power = uintBitsToFloat(floatBitsToUint(sums[i]) & 0xFF800000u);
    sums[i] = uintBitsToFloat(floatBitsToUint(fma(power, 1.0 / 256, sums[i])) & 0xFFFF0000u);
  }
#endif
  return FragmentA(sums);
}
#else
const uint WIDE_PITCH = SIDE / 4 + 1, NARROW_PITCH = SIDE / VECTOR + 1;
shared uvec4 wide_fragments[WIDTH * WIDE_PITCH], narrow_fragments[WIDTH * NARROW_PITCH];

// Which invocation holds which element is the driver's secret, so they go through shared memory.
FragmentA as_operand(Sums sums) {
  const uint top = gl_SubgroupID * FRAGMENT_M, VECTORS = SIDE / VECTOR;
  coopMatStore(sums, wide_fragments, top * WIDE_PITCH, WIDE_PITCH, BY_ROWS);
  subgroupBarrier();
  [[unroll]] for (uint first = 0; first < FRAGMENT_M * VECTORS; first += SUBGROUP_SIZE) {
    const uint place = first + gl_SubgroupInvocationID;
    const uint row = top + place / VECTORS, vector = place % VECTORS;
    if (place < FRAGMENT_M * VECTORS) {
      const uint slot = row * WIDE_PITCH + 2 * vector;
      narrow_fragments[row * NARROW_PITCH + vector] = narrow_vector(
          uintBitsToFloat(wide_fragments[slot]), uintBitsToFloat(wide_fragments[slot + 1]));
    }
  }
  subgroupBarrier();
  FragmentA operand;
  coopMatLoad(operand, narrow_fragments, top * NARROW_PITCH, NARROW_PITCH, BY_ROWS);
  return operand;
}
#endif

// The row, and the vector within it, of this invocation's i-th load.
uvec2 own_place(uint i, uint vectors_per_row) {
  const uint place = i * THREADS + thread();
  return uvec2(place / vectors_per_row, place % vectors_per_row);
}

uint value_slot(uvec2 place) { return place.x * VALUE_PITCH + 2 * place.y; }

bool has_value(Task task, uvec2 place, uint rows) {
  return place.x < min(rows, CHUNK) && task.left + place.y * VECTOR < n;
}

uint value_offset(Task task, uint row, uint vector) {
  return (row * padded(n) + task.left) / VECTOR + vector;
}

void fetch(Task task, uint done) {
  const uint token = task.begin + done, rows = min(task.count - done, CHUNK);
  const uint key_head = task.head / (heads / key_heads), row_vectors = padded(k) / VECTOR;
  EACH(i, KEY_LOADS) {
    const uvec2 place = own_place(i, KEY_VECTORS);
    const uint at = ((token + place.x) * key_heads + key_head) * row_vectors + place.y;
    fetched_keys[i] = fetch_vector(keys, at, place.x < rows && place.y < row_vectors);
    fetched_queries[i] = fetch_vector(queries, at, place.x < rows && place.y < row_vectors);
  }
  EACH(i, VALUE_LOADS) {
    const uvec2 place = own_place(i, VALUE_VECTORS);
    const uint at = value_offset(task, (token + place.x) * heads + task.head, place.y);
    fetched_values[i] = fetch_vector(values, at, has_value(task, place, rows));
  }
  const uint start = ((task.first_chunk + done / CHUNK) * heads + task.head) * RECORD_VECTORS;
  EACH(i, RECORD_LOADS) {
    const uint place = i * THREADS + thread();
    fetched_tiles[i] = fetch_vector(records, start + place, place < RECORD_VECTORS);
  }
}

uvec4 wide_bits(uvec2 pairs) {
  return floatBitsToUint(vec4(widen(TYPE, pairs.x), widen(TYPE, pairs.y)));
}

void publish() {
  EACH(i, KEY_LOADS) {
    const uvec2 place = own_place(i, KEY_VECTORS);
    if (place.x < CHUNK) {
      key_tile[place.x * KEY_PITCH + place.y] = fetched_keys[i];
      query_tile[place.x * KEY_PITCH + place.y] = fetched_queries[i];
    }
  }
  EACH(i, VALUE_LOADS) {
    const uvec2 place = own_place(i, VALUE_VECTORS);
    if (place.x < CHUNK) {
      value_tile[value_slot(place)] = wide_bits(fetched_values[i].xy);
      value_tile[value_slot(place) + 1] = wide_bits(fetched_values[i].zw);
    }
  }
  EACH(i, RECORD_LOADS) {
    const uint place = i * THREADS + thread(), spares = min(place / COLUMN_VECTORS, 2 * CHUNK);
    if (place < RECORD_VECTORS) record[place + spares] = fetched_tiles[i];
  }
}

// An invocation empties the same slots that it fills, so no barrier need follow.
void store_results(Task task, uint done) {
  EACH(i, VALUE_LOADS) {
    const uvec2 place = own_place(i, VALUE_VECTORS);
    if (has_value(task, place, task.count - done)) {
      const uint row = (task.begin + done + place.x) * heads + task.head, slot = value_slot(place);
      Bytes16(results).at[value_offset(task, row, place.y)] = narrow_vector(
          scale * uintBitsToFloat(value_tile[slot]), scale * uintBitsToFloat(value_tile[slot + 1]));
    }
  }
}

// Where the subgroup's columns of the i-th SIDE rows start.
uint own_values(uint i) { return i * SIDE * VALUE_PITCH + gl_SubgroupID * FRAGMENT_M / 4; }

Sums values_at(uint i) {
  Sums sums;
  coopMatLoad(sums, value_tile, own_values(i), VALUE_PITCH, BY_COLUMNS);
  return sums;
}

// The same in every row.
Sums gates_at(uint start, uint i) {
  Sums gates;
  coopMatLoad(gates, record, start + i * SIDE / 4, 0, BY_ROWS);
  return gates;
}

FragmentB record_at(uint start, uint from, uint to) {
  FragmentB b;
  coopMatLoad(b, record, start + from * SIDE * COLUMN_PITCH + to * SIDE / VECTOR, COLUMN_PITCH,
              BY_ROWS);
  return b;
}

uint key_slot(uint tokens, uint terms) { return tokens * SIDE * KEY_PITCH + terms * SIDE / VECTOR; }

void read_state(out Sums by_keys[SIDES], out Sums by_queries[SIDES]) {
  EACH(i, SIDES) by_keys[i] = by_queries[i] = Sums(0.0);
  EACH(terms, DEPTH / SIDE) {
    const FragmentA part = as_operand(state[terms]);
    EACH(i, SIDES) {
      FragmentB b;
      if (HAS_BETA) {
        coopMatLoad(b, key_tile, key_slot(i, terms), KEY_PITCH, BY_COLUMNS);
        by_keys[i] = coopMatMulAdd(part, b, by_keys[i]);
      }
      coopMatLoad(b, query_tile, key_slot(i, terms), KEY_PITCH, BY_COLUMNS);
      by_queries[i] = coopMatMulAdd(part, b, by_queries[i]);
    }
  }
}

// Adds the product of one fragment of tokens with a triangular matrix of the record.
void add_to_later(inout Sums sums[SIDES], Sums part, uint from, uint matrix) {
  const FragmentA operand = as_operand(part);
  EACH(to, SIDES) {
    if (to >= from) sums[to] = coopMatMulAdd(operand, record_at(matrix, from, to), sums[to]);
  }
}

void write_state(Sums updates[SIDES]) {
  const float decay = uintBitsToFloat(record[UNTIL_END - 1].w);
  EACH(terms, DEPTH / SIDE) state[terms] *= decay;
  EACH(i, SIDES) {
    const FragmentA decayed = as_operand(updates[i] * gates_at(UNTIL_END, i));
    EACH(terms, DEPTH / SIDE) {
      FragmentB b;
      coopMatLoad(b, key_tile, key_slot(i, terms), KEY_PITCH, BY_ROWS);
      state[terms] = coopMatMulAdd(decayed, b, state[terms]);
    }
  }
}

void advance() {
  Sums recalled[SIDES], outputs[SIDES], updates[SIDES];
  read_state(recalled, outputs);
  EACH(i, SIDES) updates[i] = HAS_BETA ? Sums(0.0) : values_at(i);
  EACH(i, SIDES) {
    const Sums since_start = gates_at(SINCE_START, i);
    outputs[i] = outputs[i] * since_start;
    if (HAS_BETA) add_to_later(updates, values_at(i) - recalled[i] * since_start, i, SOLVER);
  }
  EACH(i, SIDES) add_to_later(outputs, updates[i], i, SCORES);
  write_state(updates);
  subgroupBarrier();
  EACH(i, SIDES) {
    coopMatStore(outputs[i], value_tile, own_values(i), VALUE_PITCH, BY_COLUMNS);
  }
}

// Between `value_tile` and the state's rows from `top` on.
void move_state_rows(Task task, uint top, bool is_store) {
  EACH(i, 2 * VALUE_LOADS) {
    const uvec2 place = own_place(i, WIDTH / 4);
    const uint row = top + place.x, slot = place.x * VALUE_PITCH + place.y;
    const uint quad = ((task.head * k + row) * padded(n) + task.left) / 4 + place.y;
    const bool is_inside = row < k && task.left + 4 * place.y < padded(n);
    if (place.x >= CHUNK) continue;
    if (!is_store) value_tile[slot] = fetch_vector(task.before, quad, is_inside);
    if (is_store && is_inside) Bytes16(task.after).at[quad] = value_tile[slot];
  }
}

void load_state(Task task, bool has_columns) {
  EACH(terms, DEPTH / SIDE) state[terms] = Sums(0.0);
  if (!is_given(task.before)) return;
  EACH(part, DEPTH / CHUNK) {
    move_state_rows(task, part * CHUNK, false);
    barrier();
    if (has_columns) {
      EACH(i, SIDES) state[part * SIDES + i] = values_at(i);
    }
    barrier();
  }
}

void store_state(Task task, bool has_columns) {
  EACH(part, DEPTH / CHUNK) {
    barrier();
    if (has_columns) {
      EACH(i, SIDES) {
        coopMatStore(state[part * SIDES + i], value_tile, own_values(i), VALUE_PITCH, BY_COLUMNS);
      }
    }
    barrier();
    move_state_rows(task, part * CHUNK, true);
  }
}

void main() {
  const Task task = task_at(sequences, first_group + gl_WorkGroupID.x, heads, n, WIDTH);
  const bool has_columns = gl_SubgroupID * FRAGMENT_M < WIDTH;
  fetch(task, 0);
  load_state(task, has_columns);
  for (uint done = 0; done < task.count; done += CHUNK) {
    publish();
    barrier();
    if (done + CHUNK < task.count) fetch(task, done + CHUNK);
    if (has_columns) advance();
    barrier();
    store_results(task, done);
  }
  store_state(task, has_columns);
}
