#define OPS avx2_float
#define REAL_BYTES 4
#define TARGET_AVX2
#include "build.h"
