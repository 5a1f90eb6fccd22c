"""Finding GPUs, and compiling, loading and launching kernels."""
