"""Running a case on a kernel, and judging what the kernel wrote."""
