// Cuts segments into pieces of at most `piece_rows` rows, with no table of them.
//
// The first piece of segment s has the number ptr[s] / piece_rows + s. Some numbers go unused.

struct Segments {
  Address ptr;  // without it, there is one segment
  uint count, rows, piece_rows;
};

// The leftover rows count as one more segment.
uint start_of(Segments segments, uint segment) {
  if (is_given(segments.ptr) && segment <= segments.count) return offset_at(segments.ptr, segment);
  return segment == 0 ? 0 : segments.rows;
}

// A segment of several pieces has room for their partials from here on.
uint first_partial(Segments segments, uint begin) { return 2 * (begin / segments.piece_rows); }

// Whether there is one of that number. An empty segment has an empty piece.
bool find_piece(Segments segments, bool with_leftover, uint number, out Piece piece) {
  uint low = 0, high = segments.count + uint(with_leftover);
  while (high - low > 1) {
    const uint middle = (low + high) / 2;
    if (start_of(segments, middle) / segments.piece_rows + middle <= number) low = middle;
    else high = middle;
  }
  const uint begin = start_of(segments, low), end = start_of(segments, low + 1);
  const uint place = number - (begin / segments.piece_rows + low);
  piece.begin = begin + place * segments.piece_rows;
  piece.rows = min(end - piece.begin, segments.piece_rows);
  piece.segment = low;
  piece.partial = end - begin > segments.piece_rows ? first_partial(segments, begin) + place : NONE;
  return place == 0 || piece.begin < end;
}
