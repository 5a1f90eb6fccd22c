"""HGT's keys and values in one product each, for graphs whose nodes have few edge types each.

A node type's projection and an edge type's transform are both linear, so their product is made
once, and meets only the rows that an edge uses. That spares a sampled batch much memory traffic.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsdispatch._compat.layers import parameter_of
from opsdispatch.core.arguments import autocast, autocast_dtype
from opsdispatch.core.offload.layer import Offloadable
from opsdispatch.nn import source_pairs
from opsdispatch.nn.fusion import tuning
from opsdispatch.nn.source_pairs import Receivers, SourcePairs
from opsdispatch.ops.matmul.ragged import product
from opsdispatch.plans.checks import on_device
from opsdispatch.plans.graph import GraphPlan
from opsdispatch.reference.attention import Form, Operands


def is_worth_it(kqv_lin: Any, xs: dict[str, Tensor], plan: GraphPlan, heads: int) -> bool:
    """Folding an edge type's weight costs as much as projecting as many rows as a head is wide."""
    first, width = next(iter(xs.values())), kqv_lin.out_channels
    if not plan.has_values() or any(x.shape[1] != first.shape[1] for x in xs.values()):
        return False
    work = plan.sources * first.shape[1] * width
    rows = plan.pairs.pair_target.shape[0] + plan.pairs.type_ptr.shape[0] * (width // 3 // heads)
    is_large = work > tuning.LEAST_SAVING["cpu" if first.is_cpu else "gpu"]
    return bool(is_large and rows <= tuning.HGT_FOLDED_ROWS * plan.sources)


def _project_and_attend(backend: str, form: Form, x: Tensor, *given: Any) -> Tensor:
    (receiving, node_ptr, *weights), pairs = given[:8], SourcePairs.of(given[8:])
    queries = product(receiving, *weights[::3], node_ptr, None, backend)
    rows = pairs.copy_sources(x, backend)
    keys, values = (product(rows, *weights[i::3], pairs.type_ptr, None, backend) for i in (1, 2))
    return pairs.attend(form, Operands(queries, keys, values), False, backend)


_attending = Offloadable("folded_hgt", _project_and_attend)


def attend(
    kqv_lin: Any,
    xs: dict[str, Tensor],
    plan: GraphPlan,
    sources: Sequence[str],
    transforms: tuple[Tensor, Tensor],
    receivers: Receivers | None,
    form: Form,
    backend: str,
) -> Tensor:
    """What each node attends to, or each receiver.

    `sources` has the node type that sends along each edge type, and `transforms` that type's
    weights for the keys and for the values, as `[types, heads, depth, depth]`.
    """
    lins = [kqv_lin.lins[key] for key in xs]
    x = torch.cat(list(xs.values()))
    cast = autocast_dtype(x)
    x = receiving = autocast(x, cast)
    firsts = itertools.accumulate([each.shape[0] for each in xs.values()], initial=0)
    node_ptr = on_device(torch.tensor([*firsts], device="cpu"), x.device)
    if receivers is not None:
        receiving = x.index_select(0, receivers.nodes)
        node_ptr = torch.searchsorted(receivers.nodes, node_ptr)

    weight, bias = (
        torch.stack([parameter_of(lin, name) for lin in lins]) for name in ("weight", "bias")
    )
    by_node_type = torch.cat([weight, bias.unsqueeze(2)], 2)  # the bias is a further column
    # Unlike an index, a stack has a derivative that gives the same bits each time.
    own = dict(zip(xs, by_node_type.unbind(), strict=True))
    projections = torch.stack([own[key] for key in sources]).unflatten(1, (3, form.heads, -1))
    # One product serves the keys and the values, which lie on either side of the queries.
    folded = (torch.stack(transforms, 1).mT @ projections[:, ::2]).flatten(2, 3)
    # One copy lays all weights out as the products take them.
    whole = torch.cat([by_node_type.chunk(3, 1)[1], *folded.unbind(1)])
    weights, biases = autocast(whole, cast).mT.split([x.shape[1], 1], 1)
    counts, given = [len(xs), len(sources), len(sources)], [x, receiving, node_ptr]
    for each in weights.contiguous(), biases.squeeze(1).contiguous():
        given += each.split(counts)
    given += source_pairs.operands(plan, False, receivers)
    out: Tensor = _attending((backend, form), given)
    return out
