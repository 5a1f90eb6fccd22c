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
    case = comparison.case
    return {
        "suite": suite,
        "workload": case.workload,
        "precision": case.precision.name,
        "k": case.k,
        "n": case.n,
        "baseline": comparison.rows[0].name,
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
        "samples": list(row.timing.samples) if row.timing else [],
    }


def as_table(suite: str, comparison: Comparison) -> str:
    case = comparison.case

    def line(
        name: str, seconds: float | None, runs: str = "", error: str = "", by: str = ""
    ) -> str:
        ratio = comparison.ratio(seconds)
        time = "WRONG" if seconds is None else f"{seconds * 1e3:,.3f}"
        return _columns(name, time, "" if ratio is None else f"{ratio:.2f}", runs, error, by)

    lines = [
        f"{suite}: {case.workload}, {case.k} -> {case.n}, {case.precision.name}",
        _columns("", "ms", "ratio", "runs", "error", "kernels"),
    ]
    for row in comparison.rows:
        seconds, runs = (row.timing.median, len(row.timing.samples)) if row.timing else (None, 0)
        error = "" if row.error is None else f"{row.error:.0e}"
        lines.append(line(row.name, seconds, str(runs), error, ", ".join(row.kernels) or "torch"))
    if comparison.floor is not None:
        lines.append(line("floor", comparison.floor))
    return "\n".join(lines)


def _columns(name: str, time: str, ratio: str, runs: str, error: str, kernels: str) -> str:
    return f"  {name:29}{time:>11}{ratio:>8}{runs:>5}{error:>7}  {kernels}".rstrip()
