"""The code that runs on the device. Sizes and offsets are 64 bits wide throughout."""
