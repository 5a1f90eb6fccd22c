// A segmented scan down a matrix's rows, in two passes, so that no workgroup waits for another.
//
// The first pass reduces each run of tiles to one row: its effect on the running values. The host
// has that smaller matrix scanned in the same way, and the second pass starts each run from the row
// of the run before. Tiles take no notice of the segments, so the work is even whatever their
// sizes, and everything is joined in a fixed order.
//
// The including shader defines Value, how it is read and written, and how two are joined.
#include "scan/scan_tile.glsl"

layout(constant_id = 3) const bool REDUCES = false;
layout(constant_id = 4) const bool LOOPS = false;  // a run may have more than one tile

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

uint read_marks(Walk walk) {
  const uint word = min(walk.top, rows) / 32, shift = walk.top % 32;
  const uint low = Indices(marks).at[word], high = Indices(marks).at[word + 1];
  return in_scan_order(low >> shift | high << 1 << (31 - shift)) & walk.present;
}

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
    const uint row = min(walk.top + (is_reversed() ? ITEMS - 1 - i : i), rows - 1);
    own_gates[i] = read_element(gates, row * heads + head);
  }
}

// Takes each segment's first step, from its initial state.
void start_from_initial(Walk walk) {
  const uint word = walk.top / 32, below = (1u << walk.top % 32) - 1;
  uint state = Indices(marks_before).at[word] + bitCount(Indices(marks).at[word] & below);
  if (is_reversed()) state += bitCount(own_marks) - 1;
  [[unroll]] for (uint i = 0; i < ITEMS; ++i) {
    if (has(own_marks, i)) {
      const float start = read_element(initial, state * pitch + walk.column);
      own_values[i] = fma(own_gates[i], start, own_values[i]);
      state += is_reversed() ? -1 : 1;
    }
  }
}

void read_items(Share share, Walk walk) {
  Quad value_quads[ROUNDS], gate_quads[ROUNDS];
  fetch(share, values, value_quads);
  if (SHARES_GATES) {
    read_shared_gates(walk);
  } else {
    fetch(share, gates, gate_quads);
  }
  own_marks = read_marks(walk);
  deal(walk, value_quads, own_values);
  if (!SHARES_GATES) {
    barrier();
    deal(walk, gate_quads, own_gates);
  }
  blank_absent(walk, identity(), own_values);
  blank_absent(walk, 1, own_gates);
  if (HAS_INITIAL && own_marks != 0 && walk.column < width) start_from_initial(walk);
}
#else
Stretch item(uint i) { return Stretch(own_values[i], has(own_marks, i)); }

Value after(Value running, Stretch later) {
  return later.restarts ? later.value : join(running, later.value);
}

Stretch then(Stretch earlier, Stretch later) {
  return Stretch(after(earlier.value, later), earlier.restarts || later.restarts);
}

void read_items(Share share, Walk walk) {
  Quad quads[ROUNDS];
  fetch(share, values, quads);
  own_marks = read_marks(walk);
  deal(walk, quads, own_values);
  blank_absent(walk, identity(), own_values);
}
#endif

Stretch own_stretch() {
  Stretch own = item(0);
#ifdef GATED
  // Minding overflow costs more than all the rest, and only matters where this gives NaN.
  [[unroll]] for (uint i = 1; i < ITEMS; ++i) {
    own.value = has(own_marks, i) ? own_values[i] : fma(own_gates[i], own.value, own_values[i]);
    own.gate *= own_gates[i];
  }
  own.restarts = own_marks != 0;
  [[dont_flatten]] if (!is_nan(own.value) && !is_nan(own.gate)) return own;
  own = item(0);
#endif
  [[unroll]] for (uint i = 1; i < ITEMS; ++i) own = then(own, item(i));
  return own;
}

// Two sides, written in turn, so that a step needs only one barrier.
shared Stretch joined[2][THREADS];

// Down each column: the teams before the invocation's own, if there are any, and all of them.
void join_teams(Walk walk, out Stretch before, out Stretch all) {
  const uint me = gl_LocalInvocationIndex;
  Stretch own = own_stretch();
  uint side = 0;
  joined[side][me] = own;
  barrier();
  for (uint distance = 1; distance < teams; distance *= 2) {
    if (walk.team >= distance) own = then(joined[side][me - distance * columns], own);
    side ^= 1;
    joined[side][me] = own;
    barrier();
  }
  before = joined[side][me - min(me, columns)];
  all = joined[side][me + (teams - 1 - walk.team) * columns];
}

struct Run {
  uint index;  // down the matrix
  uint left, tiles;
  uint column;  // the invocation's
};

Run run_at(uint place) {
  const uint index = place / strips, left = place % strips * columns;
  const uint tiles = LOOPS ? min(run_tiles, ceil_div(rows, teams * ITEMS) - index * run_tiles) : 1;
  return Run(index, left, tiles, left + gl_LocalInvocationIndex % columns);
}

Tile tile_of(Run run, uint turn) {
  const uint top =
      (run.index * run_tiles + (is_reversed() ? run.tiles - 1 - turn : turn)) * teams * ITEMS;
  return Tile(top, run.left, min(teams * ITEMS, rows - top));
}

bool leads_column(Run run) { return gl_LocalInvocationIndex < columns && run.column < width; }

// What comes before the run's last restart has no effect, and is not read.
void reduce(Run run) {
  const uint height = teams * ITEMS, run_top = run.index * run_tiles * height;
  uint from = 0, to = rows, first_turn = 0;
  [[dont_flatten]] if (is_given(last_marks)) {
    const uint row = Indices(last_marks).at[run.index];
    const uint place = LOOPS ? (row - run_top) / height : 0;
    if (is_reversed()) {
      to = row + 1, first_turn = run.tiles - 1 - place;
    } else {
      from = row, first_turn = place;
    }
  }
  Stretch effect, before, all;
  for (uint turn = first_turn; turn < run.tiles; ++turn) {
    const Tile tile = tile_of(run, turn);
    const Walk walk = walk_in(tile);
    read_items(share_of(tile, from - min(from, tile.top), min(to - tile.top, tile.rows)), walk);
    join_teams(walk, before, all);
    effect = turn == first_turn ? all : then(effect, all);
  }
  if (!leads_column(run)) return;
  write_carried(effects, run.index * pitch + run.column, effect.value);
#ifdef GATED
  write_carried(effects, padded(runs * pitch) + run.index * pitch + run.column, effect.gate);
#endif
}

Value running_before(Run run) {
  const uint column = min(run.column, width - 1);
  const uint earlier = is_reversed() ? run.index + 1 : run.index - 1;
  if (earlier < runs) return read_carried(effects, earlier * pitch + column);
  return is_given(carry_in) ? read_carried(carry_in, column) : identity();
}

void scan_own_items(Value running) {
  [[unroll]] for (uint i = 0; i < ITEMS; ++i) {
    const Value previous = has(own_marks, i) ? identity() : running;
    running = after(running, item(i));
    own_values[i] = running;
#ifndef GATED
    if (is_exclusive()) own_values[i] = previous;
#endif
  }
}

void scan(Run run) {
  Value running = running_before(run);
  for (uint turn = 0; turn < run.tiles; ++turn) {
    if (turn > 0) barrier();  // the tile before is still being stored
    const Tile tile = tile_of(run, turn);
    const Walk walk = walk_in(tile);
    const Share share = share_of(tile, 0, tile.rows);
    Stretch before, all;
    read_items(share, walk);
    join_teams(walk, before, all);
    scan_own_items(walk.team > 0 ? after(running, before) : running);
    running = after(running, all);
    store(share, walk, own_values, results);
  }
  if (is_given(carry_out) && leads_column(run)) write_carried(carry_out, run.column, running);
}

void main() {
  const uint group = first_group + gl_WorkGroupID.x;
  if (REDUCES) {
    reduce(run_at(group));
  } else {  // from where the first pass ended, which is still in the cache
    scan(run_at(runs * strips - 1 - group));
  }
}
