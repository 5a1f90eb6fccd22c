// A segmented scan down the rows of a matrix, in two passes, so that no workgroup waits for another.
//
// The first pass reduces each tile to one row: its effect on the running values. The host has that
// smaller matrix scanned in the same way, and the second pass starts each tile from the row of the
// tile before. Tiles take no notice of the segments, so the work is even whatever their sizes, and
// everything is joined in a fixed order.
//
// The including shader defines Value, how it is read and written, and how two are joined.
#include "scan_tile.glsl"

layout(constant_id = 3) const bool REDUCES = false;

// The effect of some consecutive items on the running value.
struct Stretch {
  Value value;
#ifdef GATED
  float gate;
#endif
  bool restarts;  // a segment starts among them, so nothing earlier counts
};

Value own_values[ITEMS];
uint own_marks;

#ifdef GATED
float own_gates[ITEMS];

Stretch item(uint i) { return Stretch(own_values[i], own_gates[i], has(own_marks, i)); }

Value after(Value running, Stretch later) {
  return later.restarts ? later.value : advance(running, later.gate, later.value);
}

Stretch then(Stretch earlier, Stretch later) {
  return Stretch(after(earlier.value, later), join_gates(earlier.gate, later.gate),
                 earlier.restarts || later.restarts);
}

// Columns that share a gate each read it for themselves.
void read_shared_gates(Walk walk) {
  const uint heads = ceil_div(first_depth + width, depth);
  const uint head = (first_depth + min(walk.column, width - 1)) / depth;
  [[unroll]] for (uint i = 0; i < ITEMS; ++i) {
    const uint row = min(walk.top + (reverse != 0 ? ITEMS - 1 - i : i), rows - 1);
    const float gate = read_element(gates, row * heads + head);
    own_gates[i] = has(walk.present, i) ? gate : 1;
  }
}

// Takes each segment's first step, from its initial state.
void start_from_initial(Walk walk) {
  const uint word = walk.top / 32, below = (1u << walk.top % 32) - 1;
  uint state = Indices(marks_before).at[word] + bitCount(Indices(marks).at[word] & below);
  if (reverse != 0) state += bitCount(own_marks) - 1;
  [[unroll]] for (uint i = 0; i < ITEMS; ++i) {
    if (has(own_marks, i)) {
      const float start = read_element(initial, state * pitch + walk.column);
      own_values[i] = fma(own_gates[i], start, own_values[i]);
      state += reverse != 0 ? -1 : 1;
    }
  }
}

void read_items(Tile tile, Walk walk) {
  Quad value_quads[ROUNDS], gate_quads[ROUNDS];
  fetch(tile, values, value_quads);
  if (depth == 1) {
    fetch(tile, gates, gate_quads);
    deal(walk, gate_quads, 1, own_gates);
    barrier();
  } else {
    read_shared_gates(walk);
  }
  deal(walk, value_quads, identity(), own_values);
  if (is_given(initial) && own_marks != 0 && walk.column < width) start_from_initial(walk);
}
#else
Stretch item(uint i) { return Stretch(own_values[i], has(own_marks, i)); }

Value after(Value running, Stretch later) {
  return later.restarts ? later.value : join(running, later.value);
}

Stretch then(Stretch earlier, Stretch later) {
  return Stretch(after(earlier.value, later), earlier.restarts || later.restarts);
}

void read_items(Tile tile, Walk walk) {
  Quad quads[ROUNDS];
  fetch(tile, values, quads);
  deal(walk, quads, identity(), own_values);
}
#endif

uint read_marks(Walk walk) {
  const uint word = min(walk.top, rows) / 32, shift = walk.top % 32;
  const uint low = Indices(marks).at[word], high = Indices(marks).at[word + 1];
  return in_scan_order(low >> shift | high << 1 << (31 - shift)) & walk.present;
}

// Two sides, written in turn, so that a step needs only one barrier.
shared Stretch joined[2][THREADS];

// Joins to each invocation's own stretch those of the teams before. Returns the side they are on.
uint join_teams(Walk walk) {
  Stretch own = item(0);
  [[unroll]] for (uint i = 1; i < ITEMS; ++i) own = then(own, item(i));
  const uint me = gl_LocalInvocationIndex;
  uint side = 0;
  joined[side][me] = own;
  barrier();
  for (uint distance = 1; distance < teams; distance *= 2) {
    if (walk.team >= distance) own = then(joined[side][me - distance * columns], own);
    side ^= 1;
    joined[side][me] = own;
    barrier();
  }
  return side;
}

void reduce(Tile tile, Walk walk) {
  read_items(tile, walk);
  const Stretch all = joined[join_teams(walk)][gl_LocalInvocationIndex];
  if (walk.team != teams - 1 || walk.column >= width) return;
  write_carried(tile_values, tile.index * pitch + walk.column, all.value);
#ifdef GATED
  write_carried(tile_gates, tile.index * pitch + walk.column, all.gate);
#endif
}

Value running_before(Tile tile, Walk walk) {
  const uint column = min(walk.column, width - 1);
  const uint earlier = reverse != 0 ? tile.index + 1 : tile.index - 1;
  if (earlier < tiles) return read_carried(tile_values, earlier * pitch + column);
  return is_given(carry_in) ? read_carried(carry_in, column) : identity();
}

void scan(Tile tile, Walk walk) {
  Value running = running_before(tile, walk);
  read_items(tile, walk);
  const uint side = join_teams(walk);
  if (walk.team > 0) running = after(running, joined[side][gl_LocalInvocationIndex - columns]);
  [[unroll]] for (uint i = 0; i < ITEMS; ++i) {
    const Value previous = has(own_marks, i) ? identity() : running;
    running = after(running, item(i));
    own_values[i] = exclusive != 0 ? previous : running;
  }
  store(tile, walk, own_values, results);
  if (is_given(carry_out) && walk.team == teams - 1 && walk.column < width) {
    write_carried(carry_out, walk.column, running);
  }
}

void main() {
  // The second pass begins where the first ended, which is still in the cache.
  const uint group = first_group + gl_WorkGroupID.x;
  const Tile tile = tile_at(REDUCES ? group : tiles * strips - 1 - group);
  const Walk walk = walk_in(tile);
  own_marks = read_marks(walk);
  if (REDUCES) {
    reduce(tile, walk);
  } else {
    scan(tile, walk);
  }
}
