// How a pass of attention visits its rows, which are targets or sources. The pass has defined
//   state[STATE]                  what a lane adds up
//   row_count(), rows_of_pass()   its rows, and their segments
//   start(row, head)              which sets the state
//   add(row, head, entry)         for one entry of the row's segment
//   merge(other), finish(row, head)

void main() {
  const Place place = find_place();
  call = Attentions(header_at).at[0];
  term = Terms(entries_at).at[place.entry];
  const uint thread =
      place.group * THREADS + gl_SubgroupID * SUBGROUP_SIZE + gl_SubgroupInvocationID;
  const uint tiles = IS_TILED ? call.tiles : 1;
  const uint row_threads = (ALL_HEADS ? 1 : call.heads) * tiles * LANES;
  const uint number = thread / row_threads, in_row = thread % row_threads;
  const uint head = in_row / LANES / tiles;
  lane = in_row % LANES;
  tile = in_row / LANES % tiles;

  if (number >= (phase == PARTIALS ? term.splits : row_count())) return;
  const Rows rows = rows_of_pass();
  const Task task = phase == PARTIALS ? task_of_split(rows, number) : task_of_row(rows, number);
  if (task.row == NONE) return;
  start(task.row, head);
  for (uint entry = task.begin; entry < task.end; ++entry) add(task.row, head, entry);

  if (phase == PARTIALS) {
    [[unroll]] for (uint i = 0; i < STATE; ++i) {
      store_quad(FLOAT32, term.partials, (number * STATE + i) * row_threads + in_row, state[i]);
    }
    return;
  }
  for (uint split = task.first_split; split < task.end_split; ++split) {
    vec4 other[STATE];
    [[unroll]] for (uint i = 0; i < STATE; ++i) {
      other[i] = load_quad(FLOAT32, term.partials, (split * STATE + i) * row_threads + in_row);
    }
    merge(other);
  }
  finish(task.row, head);
}
