"""Segmented scans and linear recurrences."""

from opsdispatch.ops.scan.functions import linear_scan, scan

__all__ = ["linear_scan", "scan"]
