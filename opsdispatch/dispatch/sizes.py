"""Rounds a call's counts of rows and segments to the class that shares its choice of kernel."""

from typing import Any

# The scan's algorithms cross over sharply, so it has eight classes for each power of two.
_SIGNIFICANT_BITS = {"gated_delta_scan": 4}


def least_of_class(op: str, count: int) -> int:
    dropped = count.bit_length() - _SIGNIFICANT_BITS.get(op, 1)
    return count >> dropped << dropped if dropped > 0 else count


def sizes_of_class(op: str, rows: int, segments: int) -> dict[str, Any]:
    """Those fields of a `Problem`."""
    return {
        "rows": 1 << rows.bit_length(),
        "segments": 1 << segments.bit_length(),
        "least_rows": least_of_class(op, rows),
        "least_segments": least_of_class(op, segments),
    }
