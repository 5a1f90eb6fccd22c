// Tells the host what is wrong with offsets or indices, without stopping the GPU.
#pragma once

#include "common.cuh"

enum FaultKind { kStart = 1, kFall, kEnd, kRange };  // opsdispatch.plugin.Fault

struct Reporter {
  volatile i64* fault;
  i64 site;

  INLINE void report(FaultKind kind, i64 position, i64 value, i64 bound) const {
    // Two streams may fault at once. The host takes a negative site for no fault yet.
    if (atomicCAS((u64*)fault, 0, ~0ULL) != 0) return;
    fault[1] = kind, fault[2] = position, fault[3] = value, fault[4] = bound;
    __threadfence_system();  // the host reads the rest once it sees the site
    fault[0] = site;
  }
};

// Offsets must start at 0, never fall, and end at `rows` unless that is negative.
struct PtrCheck {
  i64* out;  // unless null, gets a copy, or zeros if they are bad
  const i64* ptr;
  i64 length, rows;
  Reporter reporter;

  INLINE bool is_bad_at(i64 i) const {
    const i64 value = ptr[i];
    return (i == 0 ? value != 0 : value < ptr[i - 1]) ||
           (i == length - 1 && rows >= 0 && value != rows);
  }

  // Every thread of a block calls this. All blocks learn the answer, and the first one writes.
  INLINE bool passes() const {
    bool is_bad = false;
#pragma unroll 4
    for (i64 i = threadIdx.x; i < length; i += blockDim.x) {
      is_bad |= is_bad_at(i);
      if (out && blockIdx.x == 0) out[i] = ptr[i];
    }
    if (!__syncthreads_or(is_bad)) return true;
    if (blockIdx.x != 0) return false;
    for (i64 i = threadIdx.x; out && i < length; i += blockDim.x) out[i] = 0;
    if (threadIdx.x < kWarpSize) report_first();
    return false;
  }

  // One warp calls this.
  INLINE void report_first() const {
    i64 i = lane_id();
    unsigned bad_lanes;
    while (!(bad_lanes = __ballot_sync(kAllLanes, i < length && is_bad_at(i)))) {
      if (i - lane_id() >= length) return;  // another stream has changed the offsets meanwhile
      i += kWarpSize;
    }
    if (lane_id() != __ffs(bad_lanes) - 1) return;
    const i64 value = ptr[i];
    if (i == 0 && value != 0) {
      reporter.report(kStart, i, value, 0);
    } else if (i > 0 && value < ptr[i - 1]) {
      reporter.report(kFall, i, value, ptr[i - 1]);
    } else {
      reporter.report(kEnd, i, value, rows);
    }
  }
};
