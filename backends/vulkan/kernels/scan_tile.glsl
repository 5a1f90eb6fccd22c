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
  Address marks;                   // a bit for each row at which the scan restarts
  Address initial, marks_before;   // a row for each mark; how many lie before each word of them
  Address tile_values, tile_gates; // a row for each tile of the matrix's height
  Address carry_in, carry_out;     // the running values before and after the matrix
  uint rows, width, pitch;
  uint columns, teams, strips, tiles;
  uint depth, first_depth;  // the columns to a gate, and how many of the first's are cut off
  uint reverse, exclusive;
  uint first_group;
};

shared Value staged[THREADS * ITEMS];

struct Tile {
  uint index;  // down the matrix
  uint top, left, rows;
};

Tile tile_at(uint place) {
  const uint index = place / strips, top = index * teams * ITEMS;
  return Tile(index, top, place % strips * columns, min(teams * ITEMS, rows - top));
}

// An invocation's part of a tile. Its team, and bit i of a mask, count in the order of the scan.
struct Walk {
  uint team, column;
  uint top;           // its first row in memory
  uint slot, stride;  // in `staged`; in reverse the stride wraps around
  uint present;       // the items that are in the matrix
};

uint in_scan_order(uint mask) {
  return reverse != 0 ? bitfieldReverse(mask) >> (32 - ITEMS) : mask & ((1u << ITEMS) - 1);
}

Walk walk_in(Tile tile) {
  const uint team = gl_LocalInvocationIndex / columns, column = gl_LocalInvocationIndex % columns;
  const uint seat = min(team, teams - 1);  // spare invocations only help with the copying
  const uint row = (reverse != 0 ? teams - 1 - seat : seat) * ITEMS;
  const uint count = team < teams ? min(tile.rows - min(row, tile.rows), ITEMS) : 0;
  const uint slot = (reverse != 0 ? row + ITEMS - 1 : row) * columns + column;
  return Walk(team, tile.left + column, tile.top + row, slot, reverse != 0 ? -columns : columns,
              in_scan_order((1u << count) - 1));
}

bool has(uint mask, uint item) { return (mask >> item & 1) != 0; }

uint first_slot(uint round) { return 4 * (round * THREADS + gl_LocalInvocationIndex); }

bool is_in_matrix(Tile tile, uint slot) {
  return slot < tile.rows * columns &&
         (columns == pitch || tile.left + (slot & (columns - 1)) < pitch);
}

uint quad_of(Tile tile, uint slot) {
  const uint in_strip = (slot >> findLSB(columns)) * pitch + (slot & (columns - 1));
  return (tile.top * pitch + tile.left + (columns == pitch ? slot : in_strip)) / 4;
}

// Without branches, so that all the loads are in flight together.
void fetch(Tile tile, Address matrix, out Quad quads[ROUNDS]) {
  [[unroll]] for (uint round = 0; round < ROUNDS; ++round) {
    const uint slot = first_slot(round);
    quads[round] = read_quad(matrix, quad_of(tile, is_in_matrix(tile, slot) ? slot : 0));
  }
}

// Hands out what the workgroup has fetched. Items outside the matrix become `neutral`.
void deal(Walk walk, Quad quads[ROUNDS], Value neutral, out Value items[ITEMS]) {
  [[unroll]] for (uint round = 0; round < ROUNDS; ++round) {
    const uint slot = first_slot(round);
    if (round < ITEMS / 4 || slot < THREADS * ITEMS) {
      [[unroll]] for (uint i = 0; i < 4; ++i) staged[slot + i] = quads[round].at[i];
    }
  }
  barrier();
  [[unroll]] for (uint i = 0; i < ITEMS; ++i) {
    const Value item = staged[walk.slot + i * walk.stride];
    items[i] = has(walk.present, i) ? item : neutral;
  }
}

void store(Tile tile, Walk walk, Value items[ITEMS], Address matrix) {
  if (walk.team < teams) {
    [[unroll]] for (uint i = 0; i < ITEMS; ++i) staged[walk.slot + i * walk.stride] = items[i];
  }
  barrier();
  [[unroll]] for (uint round = 0; round < ROUNDS; ++round) {
    const uint slot = first_slot(round);
    if (is_in_matrix(tile, slot)) {
      Quad quad;
      [[unroll]] for (uint i = 0; i < 4; ++i) quad.at[i] = staged[slot + i];
      write_quad(matrix, quad_of(tile, slot), quad);
    }
  }
}
