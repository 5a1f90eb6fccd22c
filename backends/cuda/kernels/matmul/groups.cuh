// A table of groups, passed by value so that it needs no copy to the device and no memory there.
#pragma once

#include "common.cuh"

template <class Group>
struct GroupTable {
  int count;
  int shift;  // a block takes up to 2^shift rows
  Group groups[MAX_GROUPS];

  INLINE const Group& own() const { return owner_of_block(groups, count); }
};
