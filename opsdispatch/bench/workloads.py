"""What is measured: rows per type, and the precisions to multiply them in."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources

import torch
from torch import Tensor


@dataclass(frozen=True)
class Workload:
    name: str
    counts: tuple[int, ...]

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

    def __str__(self) -> str:
        return f"{self.name} ({self.rows:,} rows, {self.types:,} types)"


def published_counts(graph: str) -> tuple[int, tuple[int, ...]]:
    """The nodes of a graph in type_counts.json, and the edges of each of its relations."""
    table = resources.files("opsdispatch.bench").joinpath("type_counts.json")
    entry = json.loads(table.read_text(encoding="utf-8"))[graph]
    return entry["num_nodes"], tuple(entry["edge_type_counts"])


def edges_with_inverses(graph: str) -> Workload:
    """One row per edge; each inverse relation is a type too."""
    return Workload(f"{graph} with inverses", published_counts(graph)[1] * 2)


def zipf(name: str, rows: int, types: int) -> Workload:
    """Skewed as real types are: the i-th has a share of the rows in proportion to 1/i."""
    total = sum(1 / rank for rank in range(1, types + 1))
    rest = [int(rows / (rank * total)) for rank in range(2, types + 1)]
    return Workload(name, (rows - sum(rest), *rest))


FB15K_237 = edges_with_inverses("FB15k-237")
MINI_BATCH = zipf("mini-batch", rows=5_000, types=20)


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
        matmul.fp32_precision = "tf32" if self.tf32 else "ieee"
        try:
            yield
        finally:
            matmul.fp32_precision = before


FLOAT64 = Precision("float64", torch.float64, 1e-12)
FLOAT32 = Precision("float32", torch.float32, 5e-5)
TF32 = Precision("tf32", torch.float32, 3e-3, tf32=True)
FLOAT16 = Precision("float16", torch.float16, 3e-3)
BFLOAT16 = Precision("bfloat16", torch.bfloat16, 2e-2)
PRECISIONS = {each.name: each for each in (FLOAT64, FLOAT32, TF32, FLOAT16, BFLOAT16)}


def usual_precisions(device: torch.device) -> tuple[Precision, ...]:
    return (FLOAT32, FLOAT64 if device.type == "cpu" else TF32, BFLOAT16, FLOAT16)
