"""Rounds a call's counts of rows and segments to the class that shares its choice of kernel."""

from typing import Any

# The scan's algorithms cross over sharply, so it has eight classes for each power of two.
_SIGNIFICANT_BITS = {"gated_delta_scan": 4}


def least_of_class(op: str, count: int) -> int:
    value = getattr(count, "value", count)  # the count of a call that is being recorded has one
    dropped = max(value.bit_length() - _SIGNIFICANT_BITS.get(op, 1), 0)
    least: int = value >> dropped << dropped
    # It always holds, and testing it makes the class two of the recorded call's guards.
    if not least <= count < least + (1 << dropped):
        raise AssertionError(count)
    return least


def sizes_of_class(op: str, rows: int, segments: int) -> dict[str, Any]:
    """Those fields of a `Problem`."""
    return {
        "rows": 1 << rows.bit_length(),
        "segments": 1 << segments.bit_length(),
        "least_rows": least_of_class(op, rows),
        "least_segments": least_of_class(op, segments),
    }
