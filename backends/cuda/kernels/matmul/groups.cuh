// A table of groups, passed by value so that it needs no copy to the device and no memory there.
#pragma once

#include "common.cuh"

template <class Group>
struct GroupTable {
  int count;
  int shift;  // a block takes up to 2^shift rows
  Group groups[MAX_GROUPS];

  // The group that has this block. Each Group's `first_block` says where its blocks start.
  INLINE const Group& own() const {
    int low = 0, high = count;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      if (groups[middle].first_block <= blockIdx.x) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return groups[low];
  }
};
