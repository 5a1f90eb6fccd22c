#define OPS portable_float
#define REAL_BYTES 4
#include "build.h"
