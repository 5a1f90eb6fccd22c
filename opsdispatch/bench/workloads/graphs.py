"""The graph that the model suites run on: one from a file, or a synthetic one."""

import gzip
import math
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from opsdispatch.bench.workloads.ragged import published_counts


@dataclass(frozen=True, eq=False)
class Graph:
    """The second half of the types are the inverses of the first."""

    name: str
    nodes: int
    types: int
    edge_index: Tensor
    edge_type: Tensor

    def copy_to(self, device: torch.device) -> "Graph":
        """In new tensors, for which no plan can have been kept."""
        index, kind = (each.to(device, copy=True) for each in (self.edge_index, self.edge_type))
        return replace(self, edge_index=index, edge_type=kind)

    def shuffled(self) -> "Graph":
        """As much work in other contents: the nodes are renumbered and the edges reordered."""
        device = self.edge_type.device
        numbers = torch.randperm(self.nodes, device=device)
        order = torch.randperm(len(self.edge_type), device=device)
        index = numbers[self.edge_index[:, order]]
        return replace(self, edge_index=index, edge_type=self.edge_type[order])

    def merged(self, relations: int) -> "Graph":
        """Every edge, in at most this many relations and their inverses."""
        half = self.types // 2
        relations = min(relations, half)
        kind = self.edge_type % half % relations + self.edge_type // half * relations
        name = f"{self.name}, relations merged"
        return replace(self, name=name, types=2 * relations, edge_type=kind)

    def commonest(self, relations: int) -> "Graph":
        """Only the edges of the commonest relations and their inverses."""
        half = self.types // 2
        sizes = self.edge_type.bincount(minlength=self.types)[:half]
        top = sizes.argsort(descending=True, stable=True)[:relations]
        kept, kind = (self.edge_type[:, None] == torch.cat([top, top + half])).nonzero().unbind(1)
        name = f"{self.name}, commonest relations"
        return Graph(name, self.nodes, 2 * len(top), self.edge_index[:, kept], kind)

    def edges_by_type(self) -> list[Tensor]:
        return [self.edge_index[:, self.edge_type == kind] for kind in range(self.types)]

    def __str__(self) -> str:
        sizes = f"{self.nodes:,} nodes, {len(self.edge_type):,} edges, {self.types:,} types"
        return f"{self.name} ({sizes})"


def read(path: Path) -> Graph:
    """Reads lines of head, relation and tail, split by tabs. Raises ValueError if it cannot."""
    try:
        data = path.read_bytes()
        text = (gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data).decode("utf-8-sig")
    except (OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
        raise ValueError(f"cannot read {str(path)!r}: {error}") from error
    nodes: dict[str, int] = {}
    relations: dict[str, int] = {}
    numbers = []
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        fields = line.strip().split("\t")
        if len(fields) != 3 or not all(fields):
            raise ValueError(f"{path}:{number}: expected 3 names split by tabs, got {line[:80]!r}")
        for name, known in zip(fields, (nodes, relations, nodes), strict=True):
            numbers.append(known.setdefault(name, len(known)))
    if not numbers:
        raise ValueError(f"{path}: holds no triples")
    name = "/".join(path.absolute().parts[-2:])
    return _with_inverses(name, len(nodes), len(relations), torch.tensor(numbers).view(-1, 3).T)


def like_codex_m(scale: float = 1) -> Graph:
    nodes, counts = published_counts("codex-m")
    name = "synthetic, with CoDEx-M's counts" + (f" times {scale:g}" if scale != 1 else "")
    return synthetic(name, max(2, int(nodes * scale)), tuple(math.ceil(n * scale) for n in counts))


def synthetic(name: str, nodes: int, counts: tuple[int, ...]) -> Graph:
    """Skewed as knowledge graphs are: a relation has many heads and a few popular tails.

    The pools are sized so that, as in CoDEx-M, there are about 27 (type, target) pairs for every
    100 edges.
    """
    generator = torch.Generator().manual_seed(0)
    parts = []
    for relation, count in enumerate(counts):
        heads = torch.randint(min(nodes, count + 1), (count,), generator=generator)
        ranks = min(nodes, count // 14 + 2) ** torch.rand(count, generator=generator)
        heads, tails = (
            torch.randperm(nodes, generator=generator)[each] for each in (heads, ranks.long() - 1)
        )
        parts.append(torch.stack([heads, torch.full_like(heads, relation), tails]))
    triples = torch.cat(parts, dim=1)[:, torch.randperm(sum(counts), generator=generator)]
    return _with_inverses(name, nodes, len(counts), triples)


def _with_inverses(name: str, nodes: int, relations: int, triples: Tensor) -> Graph:
    heads, kinds, tails = triples
    edge_index = torch.stack([torch.cat([heads, tails]), torch.cat([tails, heads])])
    return Graph(name, nodes, 2 * relations, edge_index, torch.cat([kinds, kinds + relations]))
