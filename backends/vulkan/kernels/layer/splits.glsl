// Shares the positions of a sparse matrix's long rows between tasks.
//
// Every CHUNK-th position is a boundary. A row's own task goes up to the first boundary that is a
// whole chunk away. From there on, each chunk is a split, whose partial the row's task then adds.

struct Rows {
  Address ptr;
  uint first;  // the segment of row 0
  uint count;  // the rows from here on are empty
};

struct Task {
  uint row;
  uint begin, end;              // its own positions
  uint first_split, end_split;  // those that it is to add
};

Task task_of_row(Rows rows, uint row) {
  if (row >= rows.count) return Task(row, 0, 0, 0, 0);
  const uint begin = offset_at(rows.ptr, rows.first + row);
  const uint end = offset_at(rows.ptr, rows.first + row + 1);
  if (end - begin <= CHUNK) return Task(row, begin, end, 0, 0);
  const uint origin = offset_at(rows.ptr, rows.first), split = ceil_div(begin - origin, CHUNK);
  const uint cut = min(end, origin + (split + 1) * CHUNK);
  return Task(row, begin, cut, split, (end - 1 - origin) / CHUNK);
}

// Split s starts at boundary s + 1. Its row is NONE if that is within a row's own positions.
Task task_of_split(Rows rows, uint split) {
  const Task none = Task(NONE, 0, 0, 0, 0);
  const uint begin = offset_at(rows.ptr, rows.first) + (split + 1) * CHUNK;
  if (begin >= offset_at(rows.ptr, rows.first + rows.count)) return none;
  uint low = 0, high = rows.count;
  while (high - low > 1) {
    const uint middle = (low + high) / 2;
    if (offset_at(rows.ptr, rows.first + middle) <= begin) low = middle; else high = middle;
  }
  if (begin < offset_at(rows.ptr, rows.first + low) + CHUNK) return none;
  return Task(low, begin, min(begin + CHUNK, offset_at(rows.ptr, rows.first + low + 1)), 0, 0);
}

// The segments of one edge type's pairs, of which the output may have fewer or more.
Rows pairs_of(Address ptr, Address type_ptr, uint type, uint output_rows) {
  const uint first = offset_at(type_ptr, type);
  return Rows(ptr, first, min(output_rows, offset_at(type_ptr, type + 1) - first));
}
