// Makes the record of one head of one chunk; see delta_chunks.glsl.
//
// The keys, with the queries below them, are multiplied by the keys. Then each invocation takes a
// column of either product and applies the decays: as a running product, never as a quotient, so
// any g is safe. Those with the keys' columns go on to find `solver` by forward substitution.
#version 460
#include "common.glsl"
#include "delta/sequences.glsl"
#include "delta/delta_chunks.glsl"

layout(push_constant) uniform Arguments {
  Address chunks, records;
  Address queries, keys, g, beta;
  uint k, key_heads, heads;
  uint first_group;
};

const uint SLAB = 64, SLAB_VECTORS = SLAB / VECTOR;  // of K, at a time
const uint PART_HEIGHT = 2 * CHUNK / (THREADS / SUBGROUP_SIZE), DOWN = PART_HEIGHT / FRAGMENT_M;
const uint LOADS = CHUNK * SLAB_VECTORS / THREADS, QUADS = CHUNK / 4;

// First the operands and then the products. A spare vector spreads a column over the banks.
const uint PITCH = SLAB_VECTORS + 1;
shared uvec4 tile[2 * CHUNK * PITCH];
shared float overlaps[CHUNK * CHUNK];  // of the keys, decayed
shared float decays[CHUNK], rates[CHUNK];

void multiply(Piece chunk, uint key_head) {
  const uint top = gl_SubgroupID * PART_HEIGHT, row_vectors = padded(k) / VECTOR;
  Sums sums[DOWN * SIDES];
  EACH(i, DOWN * SIDES) sums[i] = Sums(0.0);
  for (uint first = 0; first < row_vectors; first += SLAB_VECTORS) {
    uvec4 fetched_keys[LOADS], fetched_queries[LOADS];
    EACH(i, LOADS) {
      const uint place = i * THREADS + thread();
      const uint row = place / SLAB_VECTORS, vector = first + place % SLAB_VECTORS;
      const uint at = ((chunk.begin + row) * key_heads + key_head) * row_vectors + vector;
      fetched_keys[i] = fetch_vector(keys, at, row < chunk.rows && vector < row_vectors);
      fetched_queries[i] = fetch_vector(queries, at, row < chunk.rows && vector < row_vectors);
    }
    EACH(i, LOADS) {
      const uint place = i * THREADS + thread(), slot = place + place / SLAB_VECTORS;
      tile[slot] = fetched_keys[i];
      tile[CHUNK * PITCH + slot] = fetched_queries[i];
    }
    barrier();
    for (uint vector = 0; vector < SLAB_VECTORS; vector += SIDE / VECTOR) {
      EACH(i, DOWN) {
        FragmentA a;
        coopMatLoad(a, tile, (top + i * FRAGMENT_M) * PITCH + vector, PITCH, BY_ROWS);
        EACH(j, SIDES) {
          FragmentB b;
          coopMatLoad(b, tile, j * SIDE * PITCH + vector, PITCH, BY_COLUMNS);
          sums[i * SIDES + j] = coopMatMulAdd(a, b, sums[i * SIDES + j]);
        }
      }
    }
    barrier();
  }
  EACH(i, DOWN * SIDES) {
    const uint row = top + i / SIDES * FRAGMENT_M;
    coopMatStore(sums[i], tile, row * PITCH + i % SIDES * SIDE / 4, PITCH, BY_ROWS);
  }
  barrier();
}

// The column's entries decayed from its token to each later one, and 0 for the earlier ones.
// Returns its token's `since_start` and `until_end`.
vec2 read_decayed(out vec4 column[QUADS], uint top, uint token) {
  float since_start = 1, since_token = 1;
  EACH(row, CHUNK) {
    since_start *= row <= token ? decays[row] : 1;
    since_token *= row > token ? decays[row] : 1;
    const float product = uintBitsToFloat(tile[(top + row) * PITCH + token / 4][token % 4]);
    column[row / 4][row % 4] = row >= token ? product * since_token : 0;
  }
  return vec2(since_start, since_token);
}

vec4 overlaps_at(uint row, uint quad) {
  const uint at = row * CHUNK + 4 * quad;
  return vec4(overlaps[at], overlaps[at + 1], overlaps[at + 2], overlaps[at + 3]);
}

// The updates that follow from an error of 1 at `token`.
void solve(out vec4 column[QUADS], uint token) {
  EACH(i, QUADS) column[i] = vec4(0);
  EACH(row, CHUNK) {
    vec4 recalled = vec4(0);
    EACH(i, QUADS) {
      if (4 * i < row) recalled += overlaps_at(row, i) * column[i];
    }
    const float error = float(row == token) - (recalled.x + recalled.y + recalled.z + recalled.w);
    column[row / 4][row % 4] = rates[row] * error;
  }
}

void main() {
  const uint group = first_group + gl_WorkGroupID.x, head = group % heads;
  const Piece chunk = piece_at(chunks, group / heads);
  const uint token = thread() % CHUNK;
  const bool has_keys = thread() < CHUNK, has_column = thread() < 2 * CHUNK;
  float log_decay = 0, rate = 0;
  if (has_keys && token < chunk.rows) {
    const uint at = (chunk.begin + token) * heads + head;
    log_decay = Floats(g).at[at];
    if (is_given(beta)) rate = Floats(beta).at[at];
  }
  multiply(chunk, head / (heads / key_heads));
  if (has_keys) {
    decays[token] = decay_of(log_decay);
    rates[token] = rate;
  }
  barrier();

  vec4 column[QUADS];
  const vec2 gates = read_decayed(column, has_keys ? 0 : CHUNK, token);
  if (has_keys) {
    EACH(row, CHUNK) {
      overlaps[row * CHUNK + token] = column[row / 4][row % 4];
    }
  }
  barrier();
  if (has_keys && is_given(beta)) solve(column, token);
  if (!has_column) return;

  const uint record = group * RECORD_VECTORS;
  EACH(i, COLUMN_VECTORS) {
    const uvec4 vector = narrow_vector(column[2 * i], column[2 * i + 1]);
    Bytes16(records).at[record + thread() * COLUMN_VECTORS + i] = vector;
  }
  Floats(records).at[4 * (record + MATRICES_VECTORS) + thread()] = has_keys ? gates.x : gates.y;
}
