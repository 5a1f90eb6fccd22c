"""R-GCN and HGT edge by edge, as their papers state them. Autograd gives the gradients."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from opsdispatch.bench.workloads.graphs import Graph

NODE = "node"


def edge_types(graph: Graph) -> list[tuple[str, str, str]]:
    return [(NODE, f"r{kind}", NODE) for kind in range(graph.types)]


def rgcn(graph: Graph, x: Tensor, parameters: Mapping[str, Tensor]) -> Tensor:
    sources, targets, sizes = _sorted_by_type(graph)
    parts = zip(x[sources].split(sizes), targets.split(sizes), parameters["weight"], strict=True)
    messages = [rows @ weight / ends.bincount()[ends, None] for rows, ends, weight in parts]
    return (x @ parameters["root"] + parameters["bias"]).index_add(0, targets, torch.cat(messages))


def hgt(graph: Graph, x: Tensor, parameters: Mapping[str, Tensor]) -> Tensor:
    sources, targets, sizes = _sorted_by_type(graph)
    priors = torch.cat([parameters["p_rel." + "__".join(each)] for each in edge_types(graph)])
    heads = priors.shape[1]

    def linear(name: str, rows: Tensor) -> Tensor:
        prefix = f"{name}.lins.{NODE}"
        return rows @ parameters[f"{prefix}.weight"].T + parameters[f"{prefix}.bias"]

    def sent(name: str, rows: Tensor) -> Tensor:
        weights = parameters[f"{name}.weight"].unflatten(0, (heads, -1)).unbind(1)
        parts = zip(rows[sources].split(sizes), weights, strict=True)
        return torch.cat([torch.einsum("ehk,hkn->ehn", *part) for part in parts])

    keys, queries, values = linear("kqv_lin", x).unflatten(1, (3, heads, -1)).unbind(1)
    scores = (queries[targets] * sent("k_rel", keys)).sum(2) / math.sqrt(keys.shape[2])
    powers = (scores * priors[graph.edge_type.sort().values]).exp()
    shares = powers / powers.new_zeros(len(x), heads).index_add(0, targets, powers)[targets]
    messages = (sent("v_rel", values) * shares[:, :, None]).flatten(1)
    received = torch.zeros_like(x).index_add(0, targets, messages)
    out = linear("out_lin", torch.nn.functional.gelu(received))
    return torch.lerp(x, out, parameters[f"skip.{NODE}"].sigmoid())


def _sorted_by_type(graph: Graph) -> tuple[Tensor, Tensor, list[int]]:
    sources, targets = graph.edge_index[:, graph.edge_type.argsort()]
    return sources, targets, graph.edge_type.bincount(minlength=graph.types).tolist()
