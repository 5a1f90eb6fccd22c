/* Lets a loop read whole vectors past the end of a row, where it then ignores the spare lanes.
 * That is faster than a partial load, and only the tensor's last bytes need a padded copy. */
#pragma once

#include "vector.h"

enum { PADDED_VECTORS = 12, PADDED_BYTES = PADDED_VECTORS * VECTOR_BYTES };

struct padded_end {
    const char *start;
    char copy[2 * PADDED_BYTES];
};

static void pad_end(struct padded_end *end, const char *data, int64_t bytes) {
    int64_t copied = min(bytes, PADDED_BYTES);
    end->start = data + bytes - copied;
    memset(end->copy, 0, sizeof end->copy);
    memcpy(end->copy, end->start, copied);
}

/* The same contents as at `from`, at an address from which PADDED_BYTES may be read. */
INLINE const char *padded(const struct padded_end *end, const char *from) {
    return __builtin_expect(from < end->start, 1) ? from : end->copy + (from - end->start);
}
