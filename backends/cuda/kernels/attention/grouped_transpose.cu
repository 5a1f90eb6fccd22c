// Turns small tensors of [A, B, C] into [B, A, C], all in one launch. It only moves their bits.
#include "common.cuh"

using Bits = BITS;

struct Group {
  Bits* out;
  const Bits* input;
  i64 a, b, c;
  unsigned first_block;
};

struct Arguments {
  int group_count;
  Group groups[TABLE];
};

// A thread writes one element.
extern "C" __global__ void grouped_transpose(const __grid_constant__ Arguments arguments) {
  take_turn();
  const Group& own = owner_of_block(arguments.groups, arguments.group_count);
  const i64 at = i64(blockIdx.x - own.first_block) * blockDim.x + threadIdx.x;
  if (at >= own.a * own.b * own.c) return;
  const i64 row = at / own.c, c = at - row * own.c;
  const i64 b = row / own.a, a = row - b * own.a;
  own.out[at] = own.input[(a * own.b + b) * own.c + c];
}
