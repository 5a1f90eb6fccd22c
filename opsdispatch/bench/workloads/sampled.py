"""Mini-batches of a heterogeneous graph, as neighbour sampling gives them. They are simulated."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

EdgeType = tuple[str, str, str]


@dataclass(frozen=True)
class Schema:
    nodes: dict[str, int]
    degrees: dict[EdgeType, float]
    """The mean number of edges of that type into a target."""


@dataclass(frozen=True)
class Batch:
    nodes: dict[str, int]
    edges: dict[EdgeType, Tensor]

    def untyped(self) -> Tensor:
        """All edges in one index, with the nodes numbered type after type."""
        starts = itertools.accumulate(self.nodes.values(), initial=0)
        firsts = dict(zip(self.nodes, starts, strict=False))
        parts = [
            torch.stack([index[0] + firsts[source], index[1] + firsts[target]])
            for (source, _, target), index in self.edges.items()
        ]
        return torch.cat(parts, dim=1)


# The node counts and rough mean degrees of ogbn-mag (Hu et al., 2020), with reverse edges.
MAG = Schema(
    {"paper": 736_389, "author": 1_134_649, "institution": 8_740, "field": 59_965},
    {
        ("author", "affiliated", "institution"): 119,
        ("author", "writes", "paper"): 10,
        ("paper", "cites", "paper"): 15,
        ("paper", "topic", "field"): 125,
        ("institution", "rev_affiliated", "author"): 1,
        ("paper", "rev_writes", "author"): 6,
        ("field", "rev_topic", "paper"): 10,
    },
)
# Likewise for the medium size of IGBH (Khatua et al., 2023).
IGB = Schema(
    {
        "paper": 10_000_000,
        "author": 15_000_000,
        "institute": 23_000,
        "field": 415_000,
        "journal": 37_000,
        "conference": 4_000,
    },
    {
        ("paper", "cites", "paper"): 24,
        ("paper", "written_by", "author"): 3,
        ("author", "affiliated", "institute"): 470,
        ("paper", "topic", "field"): 165,
        ("paper", "published", "journal"): 100,
        ("paper", "venue", "conference"): 30,
        ("author", "rev_written_by", "paper"): 4,
        ("institute", "rev_affiliated", "author"): 1,
        ("field", "rev_topic", "paper"): 7,
        ("journal", "rev_published", "paper"): 1,
        ("conference", "rev_venue", "paper"): 1,
    },
)


def _database(rows: dict[str, int], keys: Sequence[tuple[str, str]]) -> Schema:
    """A foreign key joins each row of a table to one row of its parent, in both directions."""
    up = {(table, "key", parent): rows[table] / rows[parent] for table, parent in keys}
    return Schema(rows, up | {(parent, "rev_key", table): 1 for table, parent in keys})


# The tables and rough row counts of RelBench's rel-trial and rel-hm (Robinson et al., 2024).
_OF_A_STUDY = {
    "outcomes": 410_000,
    "analyses": 225_000,
    "withdrawals": 380_000,
    "events": 380_000,
    "designs": 250_000,
    "eligibilities": 250_000,
}
_SHARED = {"interventions": 3_500, "conditions": 4_000, "facilities": 450_000, "sponsors": 53_000}
_JUNCTIONS = {
    "study_interventions": 170_000,
    "study_conditions": 410_000,
    "study_facilities": 1_800_000,
    "study_sponsors": 390_000,
}
TRIAL = _database(
    {"studies": 250_000, **_OF_A_STUDY, **_SHARED, **_JUNCTIONS},
    [
        *((table, "studies") for table in _OF_A_STUDY | _JUNCTIONS),
        ("analyses", "outcomes"),
        *zip(_JUNCTIONS, _SHARED, strict=True),
    ],
)
SHOP = _database(
    {"customer": 1_370_000, "article": 105_000, "order": 15_000_000},
    [("order", "customer"), ("order", "article")],
)


def popular(count: int, population: int) -> Tensor:
    """Draws nodes, the first ones far more often than the last."""
    return (torch.rand(count).square() * population).long()


class _Numbering:
    """The nodes of one type that the batch has so far, numbered as they were found."""

    def __init__(self, population: int) -> None:
        self.numbers = torch.full((population,), -1)
        self.count = 0

    def add(self, nodes: Tensor) -> Tensor:
        new = nodes[self.numbers[nodes] < 0].unique()
        self.numbers[new] = self.count + torch.randperm(len(new))
        self.count += len(new)
        return self.numbers[nodes]


def sample(schema: Schema, seed_type: str, seeds: int, fanouts: Sequence[int]) -> Batch:
    """Degrees are exponential, cut off at the fanout, and popular sources are drawn more often."""
    found = {name: _Numbering(population) for name, population in schema.nodes.items()}
    found[seed_type].add(torch.randperm(schema.nodes[seed_type])[:seeds])
    expanded = dict.fromkeys(found, 0)
    hops: dict[EdgeType, list[Tensor]] = {edge_type: [] for edge_type in schema.degrees}
    for fanout in fanouts:
        frontiers = {name: torch.arange(expanded[name], each.count) for name, each in found.items()}
        expanded = {name: each.count for name, each in found.items()}
        for (source, relation, target), mean in schema.degrees.items():
            degrees = torch.ones(len(frontiers[target]))
            if mean != 1:
                degrees = degrees.exponential_(1 / mean).round().clamp(max=fanout)
            targets = frontiers[target].repeat_interleave(degrees.long())
            drawn = popular(len(targets), schema.nodes[source])
            hops[source, relation, target].append(torch.stack([found[source].add(drawn), targets]))
    nodes = {name: each.count for name, each in found.items()}
    return Batch(nodes, {edge_type: torch.cat(parts, 1) for edge_type, parts in hops.items()})
