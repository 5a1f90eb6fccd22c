"""Drop-in replacements for PyG's layers that have a weight per type."""

from opsdispatch.nn.hetero_linear import HeteroLinear

__all__ = ["HeteroLinear"]
