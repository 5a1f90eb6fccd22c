// Moves a tile of a matrix between memory and the invocations that scan it.
//
// The invocations stand in `teams` of one for each of the tile's `columns`, and each takes ITEMS
// consecutive rows of its column. Memory is read and written in whole quads, in its own order, and
// shared memory turns the one arrangement into the other.
//
// A narrow matrix is not padded: a tile has whole rows, and is one run of quads. A wide one is cut
// into strips, and then `columns` is a power of two.
layout(constant_id = 2) const uint ITEMS = 17;  // odd, to spread the teams over the memory banks
const uint ROUNDS = (ITEMS + 3) / 4;

layout(push_constant) uniform Arguments {
  Address results, values, gates;
  Address marks;                  // a bit for each row at which the scan restarts
  Address initial, marks_before;  // a row for each mark; how many lie before each word of them
  Address effects;                // a row of values for each run down the matrix, then of gates
  Address last_marks;             // the row of each run's last restart, or of its first item
  Address carry_in, carry_out;    // the running values before and after the matrix
  uint rows, width, pitch;
  uint columns, teams, strips;
  uint runs, run_tiles;     // a workgroup takes one run of tiles down one strip
  uint depth, first_depth;  // the columns to a gate, and how many of the first's are cut off
  uint flags;
  uint first_group;
};

bool is_reversed() { return (flags & 1) != 0; }
bool is_exclusive() { return (flags & 2) != 0; }

shared Quad staged[THREADS * ITEMS / 4];

struct Tile {
  uint top, left, rows;
};

// An invocation's part of a tile. Its team, and bit i of a mask, count in the order of the scan.
struct Walk {
  uint team, column;
  uint top;           // its first row in memory
  uint slot, stride;  // in `staged`; in reverse the stride wraps around
  uint present;       // the items that are in the matrix
};

const uint ALL_ITEMS = (1u << ITEMS) - 1;

uint in_scan_order(uint mask) {
  return is_reversed() ? bitfieldReverse(mask) >> (32 - ITEMS) : mask & ALL_ITEMS;
}

Walk walk_in(Tile tile) {
  const uint team = gl_LocalInvocationIndex / columns, column = gl_LocalInvocationIndex % columns;
  const uint seat = min(team, teams - 1);  // spare invocations only help with the copying
  const uint row = (is_reversed() ? teams - 1 - seat : seat) * ITEMS;
  const uint count = team < teams ? min(tile.rows - min(row, tile.rows), ITEMS) : 0;
  const uint slot = (is_reversed() ? row + ITEMS - 1 : row) * columns + column;
  return Walk(team, tile.left + column, tile.top + row, slot, is_reversed() ? -columns : columns,
              in_scan_order((1u << count) - 1));
}

bool has(uint mask, uint item) { return (mask >> item & 1) != 0; }

// The quads of a tile that an invocation copies, one in each round.
struct Share {
  uint first, step;  // in the matrix
  uint spare;        // read in place of those that are not wanted
  uint begin, end;   // the places in `staged` that are wanted
};

// Of the tile's rows from `from` up to `to`.
Share share_of(Tile tile, uint from, uint to) {
  const uint me = gl_LocalInvocationIndex, corner = (tile.top * pitch + tile.left) / 4;
  const uint begin = from * columns / 4, end = ceil_div(to * columns, 4);
  if (columns == pitch) return Share(corner + me, THREADS, corner, begin, end);
  const uint shift = findLSB(columns / 4), across = me & (columns / 4 - 1);
  return Share(corner + (me >> shift) * (pitch / 4) + across, (THREADS >> shift) * (pitch / 4),
               corner, begin, tile.left + 4 * across < pitch ? end : 0);
}

uint place_in(uint round) { return round * THREADS + gl_LocalInvocationIndex; }

// Without branches, so that all the loads are in flight together.
void fetch(Share share, Address matrix, out Quad quads[ROUNDS]) {
  [[unroll]] for (uint round = 0; round < ROUNDS; ++round) {
    const bool is_wanted = place_in(round) >= share.begin && place_in(round) < share.end;
    quads[round] = read_quad(matrix, is_wanted ? share.first + round * share.step : share.spare);
  }
}

// Hands out what the workgroup has fetched.
void deal(Walk walk, Quad quads[ROUNDS], out Value items[ITEMS]) {
  [[unroll]] for (uint round = 0; round < ROUNDS; ++round) {
    if (round < ITEMS / 4 || place_in(round) < THREADS * ITEMS / 4) {
      staged[place_in(round)] = quads[round];
    }
  }
  barrier();
  [[unroll]] for (uint i = 0; i < ITEMS; ++i) {
    const uint slot = walk.slot + i * walk.stride;
    items[i] = staged[slot / 4][slot % 4];
  }
}

void blank_absent(Walk walk, Value neutral, inout Value items[ITEMS]) {
  [[dont_flatten]] if (walk.present != ALL_ITEMS && walk.team < teams) {
    [[unroll]] for (uint i = 0; i < ITEMS; ++i) {
      if (!has(walk.present, i)) items[i] = neutral;
    }
  }
}

void store(Share share, Walk walk, Value items[ITEMS], Address matrix) {
  if (walk.team < teams) {
    [[unroll]] for (uint i = 0; i < ITEMS; ++i) {
      const uint slot = walk.slot + i * walk.stride;
      staged[slot / 4][slot % 4] = items[i];
    }
  }
  barrier();
  [[unroll]] for (uint round = 0; round < ROUNDS; ++round) {
    if (place_in(round) < share.end) {
      write_quad(matrix, share.first + round * share.step, staged[place_in(round)]);
    }
  }
}
