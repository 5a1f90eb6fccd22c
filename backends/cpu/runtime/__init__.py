"""Describing the processor, and loading the C extension."""
