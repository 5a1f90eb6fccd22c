"""Offsets, orders and graphs in the checked forms that kernels index with."""
