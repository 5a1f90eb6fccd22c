"""The constants that were fitted to an H100. They change speed, never what can run.

The shapes of the tiles are beside the code that chooses among them, in `ops/`.
"""

# The products.
SHARED_BYTES = 227 * 1024  # of a block there; a chip with less gets fewer stages or blocks
BLOCKS_PER_MULTIPROCESSOR = 8  # enough to hide the latency of memory
SHORT_SEGMENT_ROWS = 128  # on average
STREAMED_BYTES = 64 << 10  # that a block reads and writes where memory is the limit
LEAST_STREAMED_ROWS = 128  # which is no less than any tile's height
MIN_SPLIT_ROWS = 256  # of an outer product, whose partial sums must be cheap beside its products
SEGMENTS_THAT_FILL_A_CHIP = 1024
SMALL_OUTER_ROWS = 100_000  # below this, large tiles leave multiprocessors idle
WGMMA_MIN_ROWS = 2**16  # where the rows are narrow
WGMMA_MAP_BYTES = 2**19  # of one weight, above which the copy engine fetches faster than threads
WGMMA_RUN_TILES = 4  # that a block takes in a row in 16 bits, by a sweep on an H200
WGMMA_LEAST_TURNS = 8  # where such runs would give a block fewer, it takes one long run
SPLIT_MIN_OUTER_ROWS = 2**14  # for float32's outer product on wgmma, where one tile is all of it
SPLIT_RUN_STEPS = 32  # a block takes tiles in a row for so long, and searches `ptr` less often
SPLIT_LEAST_TURNS = 16  # that must be left for each block, or the last ones leave many idle

# Up to these sizes, every block of a product reads a raw `ptr` sooner than a launch could check it.
INLINE_CHECK_ROWS = 2**17
INLINE_CHECK_SEGMENTS = 512

# The plans.
SORTED_KEYS_PER_BLOCK = 2048  # with fewer, more blocks only make the grid's barriers slower

# The sums of a layer.
LEAST_QUARTERED_SHIFT = 4  # a team of 2 ** 4 lanes or more shrinks where most rows are empty

# The scans.
SCAN_LEAD_BYTES = 2 << 20  # how far ahead a block prefetches
DELTA_HOST_MICROSECONDS = 33  # the least that a delta scan in chunks takes, with its two launches

# Attention over edges, from a sweep with 4 heads of 32 on an H200.
ATTENTION_THREADS = 128  # a block lasts as long as its longest row, so small ones waste less
ATTENTION_CHUNK = 128  # a row with more positions is split
ATTENTION_LEAST_LANES = 4  # a head has this many before a lane takes a second vector
ATTENTION_LANE_COLUMNS = 8  # and a lane this many before the head takes more lanes
ATTENTION_SUM_REGISTERS = 32  # of a lane for one row of sums; a wider head is cut into tiles
ATTENTION_GATHER_REGISTERS = 32  # of a lane for the rows that it is waiting for
ATTENTION_MOST_IN_FLIGHT = 4
ATTENTION_OTHER_REGISTERS = 40  # what a thread needs beside its rows, which sets the occupancy
