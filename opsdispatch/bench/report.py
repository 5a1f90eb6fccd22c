"""Comparisons as a table and as JSON."""

import math
import os
import platform
from importlib import metadata
from typing import Any

import torch

from opsdispatch.bench.comparison import Comparison, Row


def machine(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        hardware = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return {
        "device": str(device),
        "hardware": hardware,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "torch_geometric": metadata.version("torch_geometric"),
        "python": platform.python_version(),
        "backend": os.environ.get("OPSDISPATCH_BACKEND") or "auto",
    }


def as_json(suite: str, comparison: Comparison) -> dict[str, Any]:
    case, best = comparison.case, comparison.best_plain_torch
    return {
        "suite": suite,
        "workload": case.workload,
        "precision": case.precision.name,
        "k": case.k,
        "n": case.n,
        "baseline": comparison.rows[0].name,
        "best_plain_torch": best.name if best else None,
        "floor_seconds": comparison.floor,
        "rows": [_row_as_json(row, comparison) for row in comparison.rows],
    }


def _row_as_json(row: Row, comparison: Comparison) -> dict[str, Any]:
    seconds = row.timing.median if row.timing else None
    return {
        "name": row.name,
        "kernels": list(row.kernels),
        "wrong": row.timing is None,
        "error": None if row.error == math.inf else row.error,  # JSON has no infinity
        "seconds": seconds,
        "ratio": comparison.ratio(seconds),
        "peak_bytes": row.peak_bytes,
        "samples": list(row.timing.samples) if row.timing else [],
    }


def as_table(suite: str, comparison: Comparison) -> str:
    case = comparison.case
    has_memory = any(row.peak_bytes is not None for row in comparison.rows)

    def columns(name: str, time: str, ratio: str, runs: str, error: str, peak: str, by: str) -> str:
        memory = f"{peak:>10}" if has_memory else ""
        return f"  {name:29}{time:>11}{ratio:>8}{runs:>5}{error:>7}{memory}  {by}".rstrip()

    def times(seconds: float | None) -> tuple[str, str]:
        ratio = comparison.ratio(seconds)
        time = "WRONG" if seconds is None else f"{seconds * 1e3:,.3f}"
        return time, "" if ratio is None else f"{ratio:.2f}"

    widths = "" if case.k is None else f", {case.k} -> {case.n}"
    lines = [
        f"{suite}: {case.workload}{widths}, {case.precision.name}",
        columns("", "ms", "ratio", "runs", "error", "peak MiB", "kernels"),
    ]
    for row in comparison.rows:
        seconds, runs = (row.timing.median, len(row.timing.samples)) if row.timing else (None, 0)
        error = "" if row.error is None else f"{row.error:.0e}"
        peak = "" if row.peak_bytes is None else f"{row.peak_bytes / 2**20:,.0f}"
        kernels = ", ".join(row.kernels) or "torch"
        lines.append(columns(row.name, *times(seconds), str(runs), error, peak, kernels))
    if (best := comparison.best_plain_torch) and best.timing:
        lines.append(columns("best plain torch", *times(best.timing.median), "", "", "", best.name))
    if comparison.floor is not None:
        lines.append(columns("floor", *times(comparison.floor), "", "", "", ""))
    return "\n".join(lines)
