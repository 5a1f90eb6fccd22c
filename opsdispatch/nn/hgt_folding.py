"""HGT's keys and values in one product each, for graphs whose nodes have few edge types each.

A node type's projection and an edge type's transform are both linear, so their product is made
once, and meets only the rows that an edge uses. That spares a sampled batch much memory traffic.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor

from opsdispatch._compat.modes import needs_operators
from opsdispatch.core.arguments import autocast, autocast_dtype
from opsdispatch.nn import fast_path
from opsdispatch.nn.fusion import tuning
from opsdispatch.nn.hetero_dict_linear import HeteroDictLinear
from opsdispatch.nn.source_pairs import Receivers
from opsdispatch.ops.matmul.ragged import product
from opsdispatch.ops.sparse.products import weighted_sum
from opsdispatch.plans.checks import on_device
from opsdispatch.plans.graph import GraphPlan


def foldable(kqv_lin: Any, x_dict: dict[str, Any]) -> dict[str, Tensor] | None:
    """The features in the projections' order, if those are large, alike and need not be called."""
    if needs_operators() or fast_path.why_called("kqv_lin", kqv_lin, HeteroDictLinear):
        return None
    xs = {key: x_dict[key] for key in kqv_lin.lins if key in x_dict}
    if not xs or not all(map(fast_path.is_matrix, xs.values())):
        return None
    first = next(iter(xs.values()))
    work = sum([x.numel() for x in xs.values()]) * kqv_lin.out_channels
    if work <= tuning.LEAST_SAVING["cpu" if first.is_cpu else "gpu"]:
        return None
    for key, x in xs.items():
        lin = kqv_lin.lins[key]
        if fast_path.why_called(key, lin, pyg.Linear) or lin.bias is None:
            return None
        are_alike = x.shape[1] == first.shape[1] == lin.weight.shape[1]
        kinds = {(each.dtype, each.device) for each in (first, x, lin.weight, lin.bias)}
        if not are_alike or len(kinds) > 1:
            return None
    return xs


def is_cheaper(plan: GraphPlan, depth: int) -> bool:
    """Folding an edge type's weight costs as much as projecting `depth` rows."""
    rows = plan.pairs.pair_target.shape[0] + plan.pairs.type_ptr.shape[0] * depth
    return plan.has_values() and rows <= tuning.HGT_FOLDED_ROWS * plan.sources


def project(
    kqv_lin: Any,
    xs: dict[str, Tensor],
    plan: GraphPlan,
    sources: Sequence[str],
    transforms: tuple[Tensor, Tensor],
    receivers: Receivers | None,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """The queries by node or by receiver, and the keys and values by pair.

    `sources` has the node type that sends along each edge type, and `transforms` that type's
    weights for the keys and for the values, as `[types, heads, depth, depth]`.
    """
    lins = [kqv_lin.lins[key] for key in xs]
    x = torch.cat(list(xs.values()))
    cast = autocast_dtype(x)
    x = autocast(x, cast)
    weight, bias = (
        torch.stack([getattr(lin, name) for lin in lins]) for name in ("weight", "bias")
    )
    firsts = itertools.accumulate([each.shape[0] for each in xs.values()], initial=0)
    node_ptr = on_device(torch.tensor([*firsts], device="cpu"), x.device)

    def affine(rows: Tensor, matrices: Tensor, ptr: Tensor) -> Tensor:
        """The last column of each matrix is its bias."""
        weights, biases = autocast(matrices, cast).split([x.shape[1], 1], 2)
        out: Tensor = product(rows, weights.mT, biases.squeeze(2), ptr, None, backend)
        return out

    by_node_type = torch.cat([weight, bias.unsqueeze(2)], 2)
    # Unlike an index, a stack has a derivative that gives the same bits each time.
    own = dict(zip(xs, by_node_type.unbind(), strict=True))
    for_keys, _, for_values = torch.stack([own[key] for key in sources]).chunk(3, 1)
    rows = weighted_sum(x, None, plan.targets_to_pairs(), backend)
    by_pair = []
    for projection, transform in zip((for_keys, for_values), transforms, strict=True):
        by_head = projection.unflatten(1, transform.shape[1:3])
        by_pair.append(affine(rows, (transform.mT @ by_head).flatten(1, 2), plan.pairs.type_ptr))
    if receivers is not None:
        x = x.index_select(0, receivers.nodes)
        node_ptr = torch.searchsorted(receivers.nodes, node_ptr)
    return affine(x, by_node_type.chunk(3, 1)[1], node_ptr), by_pair[0], by_pair[1]
