#define OPS avx512_double
#define REAL_BYTES 8
#define TARGET_AVX512
#include "build.h"
