// The compile-time choices of a product kernel, which tiling.py passes as macros.
#pragma once

#include <cutlass/cutlass.h>
#include <cutlass/numeric_conversion.h>
#include <cutlass/numeric_types.h>

#include "common.cuh"

enum class Math {
  kSimt,      // plain multiply-adds
  kTensorOp,  // tensor cores; TF32 for float
  kSplit,     // float at full accuracy, as three TF32 products
};

using T = ELEMENT;
using Sum = cutlass::platform::conditional<sizeof(T) == 8, double, float>::type;
constexpr Math kMath = Math::MATH;

// A block makes kHeight x kWidth outputs, and takes kDepth terms of their sums at each step.
constexpr int kHeight = HEIGHT, kWidth = WIDTH, kDepth = DEPTH;
constexpr int kWarpHeight = WARP_HEIGHT, kWarpWidth = WARP_WIDTH;
constexpr int kUsedWidth = USED_WIDTH;  // no warp has more columns within the matrix
constexpr int kStages = STAGES;
constexpr int kWarpsDown = kHeight / kWarpHeight;
constexpr int kWarps = kWarpsDown * (kWidth / kWarpWidth);
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kVector = kVectorBytes / sizeof(T);

// Where this warp's outputs start within the block's.
struct WarpPlace {
  int warp = warp_id();
  int row = warp % kWarpsDown * kWarpHeight;
  int column = warp / kWarpsDown * kWarpWidth;
};
