"""The constants that were fitted to measurements. They change speed, never what can run.

The C kernels' block sizes are compile-time constants, beside the loops that they shape.
"""

# Where one `torch.mm` for each segment beats the C kernels; see ops/library.py.
MIN_WIDTH = 1024
MIN_SUMMED_ROWS = 256  # in an average segment of an outer product
MAX_X86_THREADS = 2  # more divide the C kernels' tasks better than each call of the BLAS
MAX_AVX512_ROWS = 2  # in an average segment of a product, which only streams its weight

# For bfloat16, measured on a Xeon with AMX. Work is in multiply-adds of an average segment.
MIN_BFLOAT16_WIDTH = 64
MIN_BFLOAT16_WORK_PER_THREAD = 3 << 20
GATHERED_COST = 3  # rows are copied in and out, which takes this much more of both to repay
