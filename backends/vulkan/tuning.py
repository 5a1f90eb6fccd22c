"""The constants that were fitted to measurements, on an H100 beside a Xeon.

Limits that a shader, a device or the Vulkan API sets stay with the code that meets them.
"""

import torch

from opsdispatch.backends.vulkan.runtime.variant import PLAIN_THREADS

# Whether a call is worth its transfers; see ops/cost.py. The rates themselves are measured.
CALIBRATION_NODES = 66_000  # their rows must outgrow the CPU's caches, and the blocks malloc keeps
SLOW_CPU_COSTS = 5e-11, 5e-10, 1e-9, 2e-10  # with these, a call must take the time below
LEAST_WEIGHED_SECONDS = 10e-3  # to be worth measuring the real ones
LEAST_INTENSITY = 48  # and a product so many multiply-adds for each number that it moves
AMX_GAIN = 2.5
DELTA_CPU_FACTOR = 1.8  # the CPU's time for a multiply-add, over a product's
DELTA_SLOWDOWN = 1.4  # of its uploads, beside a product's

# Batches; see runtime/stream.py.
BATCH_BYTES = 32 << 20
MIN_IMPORT_BYTES = 1 << 20  # below it, copying is quicker than having the pages mapped
WEIGHTS_PER_BATCH = 8  # a batch is at least so large, since a cut segment's weight goes twice
RESULTS_PER_BATCH = 8  # likewise for an outer product's results
STATES_PER_BATCH = 4  # a batch is at least so large, so that there is room for tokens too

# Splits of long segments; see ops/reduction.py.
OUTER_SPLIT_ROWS = 2048  # fewer cost more in partials; more leave a large GPU partly idle
SUMMED_ROWS = 64  # in a split of a plain sum, which one invocation walks

# Whole layers; see layer/.
STAGED_BYTES = 8 << 20  # of one transfer; importing a tensor's pages instead takes twice as long
SPLIT_POSITIONS = 64  # a row of a sparse matrix with over twice as many is always split
OPEN_STAGES = 6  # the last ones, which a dispatch may join; with more, more scratch is live at once
LEAST_OUTER_ROWS = 512  # in a piece of an outer product
MOST_OUTER_PIECES = 256  # of a segment, since one invocation adds up their partials
MOST_COLUMN_PIECES = 1024  # likewise for the sums of its columns
ATTENTION_LEAST_LANES = 4  # a head has this many before a lane takes a second vector
ATTENTION_SLOTS = 2  # and a lane this many vectors before the head takes more lanes

# Whether a layer is worth its transfers; see layer/rates.py.
TRAINING_WORK = 2.5  # both passes, over the forward pass
LEAST_LAYER_GAIN = 1.1  # so that a near tie stays on the CPU
SECONDS_PER_PASS = 4e-3  # for the host to hand a pass over, with a submission for each node type
SECONDS_PER_TENSOR = 3e-5  # that the host takes for each tensor or dispatch of a program

# The scans; see ops/scan_tiling.py.
SCAN_THREADS = PLAIN_THREADS
SCAN_ITEMS = {torch.float32: 17, torch.int64: 9}
SCAN_MOST_THREADS = 512
SCAN_LEAST_GROUPS = 1024  # to fill a large GPU
SCAN_MOST_RUN_TILES = 4  # longer runs leave much of it idle at the end
SCAN_LEAST_SPARED = 0.1  # the share of rows that knowing each run's last restart must spare

# The matrix-state scans; see ops/delta_tiling.py.
DELTA_ENOUGH_GROUPS = 128  # to fill the GPU
DELTA_WIDTHS = (64, 32, 16)  # of a block on matrices
DELTA_NARROW = 32  # a narrower block is slower, and only for a device that has no room for this
DELTA_HELPED_THREADS = 256  # a narrow block's, of which most only load

# When sequences are too short for chunks; see ops/cost.py.
SHORT_TOKENS = 7  # up to this many are quicker token by token, however many states there are
DISPATCH_TOKENS = 36  # what the second dispatch costs, in tokens
STATE_ELEMENTS_AT_ONCE = 32 * 128 * 128  # fewer take an H100 no less time
