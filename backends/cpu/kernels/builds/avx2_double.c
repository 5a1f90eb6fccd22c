#define OPS avx2_double
#define REAL_BYTES 8
#define TARGET_AVX2
#include "build.h"
