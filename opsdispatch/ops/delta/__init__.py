"""The gated delta scan."""

from opsdispatch.ops.delta.functions import gated_delta_scan

__all__ = ["gated_delta_scan"]
