"""The implementations that ours are compared with."""
