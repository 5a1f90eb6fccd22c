"""What is measured: rows per type, and the precisions to multiply them in."""

import contextlib
import functools
import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any

import torch
from torch import Tensor


def squares(*widths: int) -> tuple[tuple[int, int], ...]:
    return tuple((width, width) for width in widths)


@dataclass(frozen=True)
class Workload:
    name: str
    counts: tuple[int, ...]
    source: str = "synthetic"
    shapes: tuple[tuple[int, int], ...] = squares(16, 64, 128, 256)  # each K and N
    thinning: int = 1  # it has one row in this many of the source's

    @property
    def rows(self) -> int:
        return sum(self.counts)

    @property
    def types(self) -> int:
        return len(self.counts)

    @property
    def offsets(self) -> list[int]:
        return [0, *itertools.accumulate(self.counts)]

    def sorted_types(self, device: torch.device) -> Tensor:
        return torch.repeat_interleave(torch.tensor(self.counts, device=device))

    def shuffled_types(self, device: torch.device) -> Tensor:
        return self.sorted_types(device)[torch.randperm(self.rows, device=device)]

    def thinned_to(self, rows: float) -> "Workload":
        """The same types in the same proportions, in about this many rows at most."""
        step = math.ceil(self.rows / max(rows, 1))
        counts = tuple(math.ceil(count / step) for count in self.counts)
        return replace(self, counts=counts, thinning=step)

    def __str__(self) -> str:
        thinned = f" thinned to 1/{self.thinning}" if self.thinning > 1 else ""
        return f"{self.name}{thinned} ({self.rows:,} rows, {self.types:,} types)"


@functools.cache
def _published(graph: str) -> dict[str, Any]:
    table = resources.files("opsdispatch.bench.workloads").joinpath("type_counts.json")
    entry: dict[str, Any] = json.loads(table.read_text(encoding="utf-8"))[graph]
    return entry


def published_counts(graph: str) -> tuple[int, tuple[int, ...]]:
    """The nodes of a graph in type_counts.json, and the edges of each of its relations."""
    entry = _published(graph)
    return entry["num_nodes"], tuple(entry["edge_type_counts"])


def _real(name: str, graph: str, kind: str, inverses: bool = False) -> Workload:
    """One row for each node or each edge. An inverse relation is a type of its own."""
    entry = _published(graph)
    counts = tuple(entry[f"{kind}_type_counts"]) * (1 + inverses)
    source = f"the {kind}s of {graph}{' with inverses' * inverses}: {entry['credit']}"
    return Workload(name, counts, source)


def zipf(name: str, rows: int, types: int) -> Workload:
    """Skewed as real types are: the i-th has a share of the rows in proportion to 1/i."""
    total = sum(1 / rank for rank in range(1, types + 1))
    rest = [int(rows / (rank * total)) for rank in range(2, types + 1)]
    return Workload(name, (rows - sum(rest), *rest), "synthetic, by Zipf's law")


FB15K_237 = _real("fb15k-237", "FB15k-237", "edge", inverses=True)
MINI_BATCH = replace(zipf("mini-batch", rows=5_000, types=20), shapes=squares(64))
ODD_WIDTHS = replace(FB15K_237, name="odd-widths", shapes=((100, 349), (128, 1), (7, 64)))
WORKLOADS = {
    each.name: each
    for each in (
        FB15K_237,
        _real("fb15k-valid", "FB15k (valid only)", "edge"),
        _real("codex-m-nodes", "codex-m", "node"),
        _real("codex-m-edges", "codex-m", "edge"),
        _real("aifb", "AIFB", "edge"),
        _real("hetionet-nodes", "Hetionet v1.0", "node"),
        _real("hetionet-edges", "Hetionet v1.0", "edge"),
        _real("mag-nodes", "ogbn-mag", "node"),
        _real("mag-edges", "ogbn-mag", "edge"),
        _real("biokg", "ogbl-biokg", "edge"),
        ODD_WIDTHS,
        MINI_BATCH,
        replace(zipf("many-types", rows=20_000, types=2_000), shapes=squares(32, 128)),
        replace(zipf("wide", rows=65_536, types=16), shapes=squares(2048)),
    )
}


@dataclass(frozen=True)
class Precision:
    name: str
    dtype: torch.dtype
    tolerance: float  # of one row's relative error
    tf32: bool = False

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Allows or forbids TF32, for us and the peers alike."""
        matmul = torch.backends.cuda.matmul
        before = matmul.fp32_precision
        if self.tf32:
            matmul.allow_tf32 = True  # pyg-lib reads this older setting, and the two must agree
        matmul.fp32_precision = "tf32" if self.tf32 else "ieee"
        try:
            yield
        finally:
            if self.tf32:
                matmul.allow_tf32 = before == "tf32"
            matmul.fp32_precision = before


FLOAT64 = Precision("float64", torch.float64, 1e-12)
FLOAT32 = Precision("float32", torch.float32, 5e-5)
TF32 = Precision("tf32", torch.float32, 3e-3, tf32=True)
FLOAT16 = Precision("float16", torch.float16, 3e-3)
BFLOAT16 = Precision("bfloat16", torch.bfloat16, 2e-2)
# Of float32 tensors. A suite that times it turns autocast on by itself.
AUTOCAST = Precision("bfloat16 autocast", torch.float32, 2e-2)
PRECISIONS = {each.name: each for each in (FLOAT64, FLOAT32, TF32, FLOAT16, BFLOAT16)}


def usual_precisions(device: torch.device) -> tuple[Precision, ...]:
    """On most CPUs, torch takes minutes over a large product in a half type."""
    return (FLOAT32,) if device.type == "cpu" else (FLOAT32, TF32, BFLOAT16)
