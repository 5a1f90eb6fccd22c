"""Times opsdispatch beside its peers. Every result is checked against float64 first."""

import argparse
import importlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from opsdispatch.bench import graphs, report
from opsdispatch.bench.comparison import Settings
from opsdispatch.bench.workloads import PRECISIONS

# Each is a module of this package with `run(settings: Settings) -> Iterator[Comparison]`.
SUITES = (
    "forward",
    "gradient",
    "layer",
    "first-step",
    "gather",
    "rgcn",
    "hgt",
    "scan",
    "scan-all-peers",
    "vulkan-kernels",
    "vulkan-scans",
    "vulkan-transfers",
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m opsdispatch.bench", description=__doc__)
    add_to(parser)
    return run(parser.parse_args(argv))


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suites", nargs="*", type=_suite, metavar="suite", help=f"{', '.join(SUITES)} (all)")
    add("--device", type=_device, help="cpu, cuda or cuda:N (the GPU if there is one)")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--width", type=_width, action="append", help="in place of a suite's widths; repeatable")
    add("--precision", choices=PRECISIONS, action="append", help="likewise for its precisions")
    add("--seconds", type=float, help="timing for each row (1 on a CPU, 0.1 on a GPU)")
    add(
        "--graph",
        type=_graph,
        metavar="FILE",
        help="tab-separated triples, gzipped or not, for gather, rgcn and hgt (a synthetic graph)",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    """Returns 1 if any result was wrong."""
    device = arguments.device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    settings = Settings(
        device=device,
        budget=arguments.seconds or (1.0 if device.type == "cpu" else 0.1),
        widths=arguments.width or (),
        precisions=[PRECISIONS[name] for name in arguments.precision or ()],
        graph=arguments.graph,
    )
    results: dict[str, Any] = {"machine": report.machine(device), "comparisons": []}
    _save(results, arguments.json)  # a bad path fails now, not after the measuring
    print(", ".join(f"{key} {value}" for key, value in results["machine"].items()))
    print("Median wall time per call, and its ratio to the first row's.", flush=True)
    wrong = 0
    for suite in arguments.suites or SUITES:
        module = importlib.import_module(f"opsdispatch.bench.{suite.replace('-', '_')}")
        torch.manual_seed(0)
        for comparison in module.run(settings):
            print(f"\n{report.as_table(suite, comparison)}", flush=True)
            wrong += sum(row.timing is None for row in comparison.rows)
            results["comparisons"].append(report.as_json(suite, comparison))
            _save(results, arguments.json)
    if wrong:
        print(f"\nWrong results, which were not timed: {wrong}", file=sys.stderr)
    return 1 if wrong else 0


def _save(results: dict[str, Any], path: Path | None) -> None:
    if path is not None:
        try:
            path.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
        except OSError as error:
            raise SystemExit(f"cannot write {path}: {error.strerror}") from error


def _suite(name: str) -> str:
    if name not in SUITES:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(SUITES)}")
    return name


def _graph(name: str) -> graphs.Graph:
    try:
        return graphs.read(Path(name))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _width(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def _device(name: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    known = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    if name not in known:
        raise argparse.ArgumentTypeError(
            f"{name!r} is not one of this machine's: {', '.join(known)}"
        )
    return torch.device(name)
