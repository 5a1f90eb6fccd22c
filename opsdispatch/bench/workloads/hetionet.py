"""A whole graph with the counts of Hetionet v1.0 (Himmelstein et al., 2017) and random edges."""

import torch

from opsdispatch.bench.workloads.sampled import Batch, popular

NODES = {
    "anatomy": 402,
    "process": 11_381,
    "component": 1_391,
    "compound": 1_552,
    "disease": 137,
    "gene": 20_945,
    "function": 2_884,
    "pathway": 1_822,
    "drug_class": 345,
    "side_effect": 5_734,
    "symptom": 438,
}
EDGES = {
    ("anatomy", "downregulates", "gene"): 102_240,
    ("anatomy", "expresses", "gene"): 526_407,
    ("anatomy", "upregulates", "gene"): 97_848,
    ("compound", "binds", "gene"): 11_571,
    ("compound", "causes", "side_effect"): 138_944,
    ("compound", "downregulates", "gene"): 21_102,
    ("compound", "palliates", "disease"): 390,
    ("compound", "resembles", "compound"): 6_486,
    ("compound", "treats", "disease"): 755,
    ("compound", "upregulates", "gene"): 18_756,
    ("disease", "associates", "gene"): 12_623,
    ("disease", "downregulates", "gene"): 7_623,
    ("disease", "localizes", "anatomy"): 3_602,
    ("disease", "presents", "symptom"): 3_357,
    ("disease", "resembles", "disease"): 543,
    ("disease", "upregulates", "gene"): 7_731,
    ("gene", "covaries", "gene"): 61_690,
    ("gene", "interacts", "gene"): 147_164,
    ("gene", "participates", "process"): 559_504,
    ("gene", "participates", "component"): 73_566,
    ("gene", "participates", "function"): 97_222,
    ("gene", "participates", "pathway"): 84_372,
    ("gene", "regulates", "gene"): 265_672,
    ("drug_class", "includes", "compound"): 1_029,
}


def simulate(scale: float) -> Batch:
    """Each edge type is followed by its reverse."""
    nodes = {name: max(2, int(count * scale)) for name, count in NODES.items()}
    edges = {}
    for (source, relation, target), count in EDGES.items():
        sources, targets = (popular(int(count * scale), nodes[end]) for end in (source, target))
        edges[source, relation, target] = torch.stack([sources, targets])
        edges[target, f"rev_{relation}", source] = torch.stack([targets, sources])
    return Batch(nodes, edges)
