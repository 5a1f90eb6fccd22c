#define OPS portable_double
#define REAL_BYTES 8
#include "build.h"
