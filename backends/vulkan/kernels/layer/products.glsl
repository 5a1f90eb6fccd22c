// What the two products of whole layers share. A group is a ragged product of one segment.
#define DENSE
#include "common.glsl"

#if defined(TIER_COOPMAT) || defined(TIER_COOPMAT2)
const bool QUADS = true;  // the host gives these tiers only multiples of 8
#else
layout(constant_id = 10) const bool QUADS = false;
#endif
#include "layer/tables.glsl"
#include "layer/pieces.glsl"
#include "matmul/product.glsl"
