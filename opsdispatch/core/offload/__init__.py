"""Whole layers of host tensors on a device with memory of its own; see `plugin.Offload`."""
