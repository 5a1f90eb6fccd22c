#define OPS avx512_float
#define REAL_BYTES 4
#define TARGET_AVX512
#include "build.h"
