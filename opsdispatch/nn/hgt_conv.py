"""`HGTConv` by pairs: each (edge type, source) pair that occurs is transformed once."""

import itertools
import math
from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor
from torch_geometric.nn import MessagePassing, SumAggregation
from torch_geometric.typing import Adj, EdgeType, Metadata, NodeType

from opsdispatch.core.arguments import autocast, autocast_dtype
from opsdispatch.core.reach import tied_for_ddp
from opsdispatch.dispatch import layer_log, requested_backend
from opsdispatch.nn import fast_path, hgt_folding, source_pairs
from opsdispatch.nn.hetero_dict_linear import HeteroDictLinear
from opsdispatch.nn.hetero_linear import HeteroLinear
from opsdispatch.nn.relational import multiply_parts
from opsdispatch.nn.source_pairs import Receivers
from opsdispatch.ops.sparse.products import weighted_sum
from opsdispatch.plans.checks import on_device
from opsdispatch.plans.graph import GraphPlan, find_plan
from opsdispatch.plans.pairs import Graph
from opsdispatch.plugin import sum_dtype
from opsdispatch.reference.attention import Form, Operands

_PygConv = torch_geometric.nn.HGTConv


class HGTConv(torch_geometric.nn.HGTConv):
    """PyG's `HGTConv`, with no tensor of edges by features, and right in any dict order."""

    # propagate_type: (k: Tensor, q: Tensor, v: Tensor, edge_attr: Tensor)
    # See `RGCNConv` for why both of these are here.
    propagate = MessagePassing.propagate

    def __init__(
        self,
        in_channels: int | dict[str, int],
        out_channels: int,
        metadata: Metadata,
        heads: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(in_channels, out_channels, metadata, heads, **kwargs)
        self.kqv_lin.__class__ = self.out_lin.__class__ = HeteroDictLinear
        self.k_rel.__class__ = self.v_rel.__class__ = HeteroLinear

    def forward(
        self, x_dict: dict[NodeType, Tensor], edge_index_dict: dict[EdgeType, Adj]
    ) -> dict[NodeType, Tensor | None]:
        if not edge_index_dict:
            edge_index_dict = self._without_edges(x_dict)
        reason = self._why_unfused(edge_index_dict) if edge_index_dict else ""
        layer_log.note(self, reason)
        if reason:
            if not (isinstance(self.k_rel, HeteroLinear) and isinstance(self.v_rel, HeteroLinear)):
                # PyG's own trusts the edge types to come in order.
                in_order = sorted(edge_index_dict.keys(), key=self.edge_types_map.__getitem__)
                edge_index_dict = {key: edge_index_dict[key] for key in in_order}
            result: dict[NodeType, Tensor | None] = super().forward(x_dict, edge_index_dict)
            return result

        edge_types = list(edge_index_dict.keys())
        xs = hgt_folding.foldable(self.kqv_lin, x_dict) if edge_types else None
        rows = xs or self._project(x_dict)
        if not rows:
            return {}
        counts, like = {key: each.shape[0] for key, each in rows.items()}, next(iter(rows.values()))
        if not edge_types:  # no edge type joins any two of these node types
            gathered = like.new_zeros(sum(counts.values()), self.out_channels)
        else:
            plan, backend = _plan(counts, edge_index_dict, like), requested_backend(None)
            transforms, receivers = self._transforms(edge_types), None
            if xs and hgt_folding.is_cheaper(plan, self.out_channels // self.heads):
                sources = [edge_type[0] for edge_type in edge_types]
                receivers = source_pairs.few_receivers(plan)
                term = hgt_folding.project(
                    self.kqv_lin, xs, plan, sources, transforms, receivers, backend
                )
            else:
                kqv_dict = self._project(x_dict) if xs else rows
                term = _transformed(kqv_dict, plan, transforms, backend)
            gathered = _gathered(plan, self.heads, Operands(*term), receivers, backend)
        by_type = zip(counts, gathered.split(list(counts.values())), strict=True)
        received = {key: rows for key, rows in by_type if key in self.dst_node_types}
        transformed = self.out_lin(received)
        outs = [self._skip(key, x_dict[key], transformed[key]) for key in received]
        return dict(zip(received, tied_for_ddp(outs), strict=True))

    def _project(self, x_dict: dict[NodeType, Tensor]) -> dict[NodeType, Tensor]:
        """Each node's key, query and value, side by side. Errors name this layer, not its child."""
        try:
            kqv_dict: dict[NodeType, Tensor] = self.kqv_lin(x_dict)
        except (TypeError, ValueError) as error:
            child, _, message = str(error).partition(": ")
            if child != "HeteroDictLinear":
                raise
            raise type(error)(f"HGTConv: {message}") from None
        for key, kqv in kqv_dict.items():
            if kqv.dim() != 2:
                raise ValueError(
                    f"HGTConv: x_dict[{key!r}] must be [nodes, features], "
                    f"got {list(x_dict[key].shape)}"
                )
        return kqv_dict

    def _without_edges(self, x_dict: dict[NodeType, Tensor]) -> dict[EdgeType, Adj]:
        """An empty edge index for each edge type between these node types."""
        return {
            edge_type: x_dict[edge_type[0]].new_empty((2, 0), dtype=torch.int64)
            for edge_type in self.edge_types
            if edge_type[0] in x_dict and edge_type[-1] in x_dict
        }

    def _why_unfused(self, edge_index_dict: dict[EdgeType, Adj]) -> str:
        if self.flow != "source_to_target":
            return f"its flow is {self.flow}"
        if reason := fast_path.why_propagated(self, _PygConv):
            return reason
        if reason := fast_path.why_called("aggr", self.aggr_module, SumAggregation):
            return reason
        linears = HeteroLinear, torch_geometric.nn.HeteroLinear
        for name, child in ("k_rel", self.k_rel), ("v_rel", self.v_rel):
            if reason := fast_path.why_called(name, child, *linears):
                return reason
            if child.bias is not None:
                return f"its {name} has a bias"
        device = self.k_rel.weight.device
        for edge_index in edge_index_dict.values():
            if reason := fast_path.why_unplanned(edge_index, device):
                return reason
        return ""

    def _transforms(self, edge_types: list[EdgeType]) -> tuple[Tensor, Tensor]:
        """The weights for the keys, with the scores' scale, and those for the values."""
        keys, values = (self._by_type(lin, edge_types) for lin in (self.k_rel, self.v_rel))
        priors = torch.cat([self.p_rel["__".join(edge_type)] for edge_type in edge_types])
        return keys * (priors / math.sqrt(keys.shape[2]))[:, :, None, None], values

    def _by_type(self, linear: HeteroLinear, edge_types: list[EdgeType]) -> Tensor:
        """The weights of these edge types, as `[types, heads, depth, depth]`."""
        weight: Tensor = linear.weight.unflatten(0, (self.heads, -1)).transpose(0, 1)
        numbers = [self.edge_types_map[edge_type] for edge_type in edge_types]
        if numbers == list(range(len(self.edge_types))):
            return weight
        return weight.index_select(0, on_device(torch.tensor(numbers, device="cpu"), weight.device))

    def _skip(self, node_type: NodeType, x: Tensor, out: Tensor) -> Tensor:
        if out.shape[-1] != x.shape[-1]:
            return out
        share = self.skip[node_type].sigmoid()
        if x.dtype == out.dtype == share.dtype:
            return torch.lerp(x, out, share)
        mixed: Tensor = share * out + (1 - share) * x
        return mixed


def _transformed(
    kqv_dict: dict[NodeType, Tensor],
    plan: GraphPlan,
    transforms: tuple[Tensor, Tensor],
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """The queries by node, and the keys and values by pair."""
    parts = list(kqv_dict.values())
    keys, queries, values = (torch.cat(parts) if len(parts) > 1 else parts[0]).chunk(3, dim=1)
    cast, by_head = autocast_dtype(keys), plan.by_type_and_part(transforms[0].shape[1])

    def by_pair(rows: Tensor, weight: Tensor) -> Tensor:
        own = weighted_sum(autocast(rows, cast), None, plan.targets_to_pairs(), backend)
        return multiply_parts(own, autocast(weight, cast), *by_head, backend)

    keys, values = by_pair(keys, transforms[0]), by_pair(values, transforms[1])
    return queries.to(keys.dtype), keys, values


def _gathered(
    plan: GraphPlan, heads: int, term: Operands, receivers: Receivers | None, backend: str
) -> Tensor:
    """The GELU of what each node attends to."""
    attended = source_pairs.attend(plan, Form("dot", heads), term, backend, receivers)
    rows = torch.nn.functional.gelu(plan.spoil_if_faulty(attended))
    if receivers is None:
        return rows
    return rows.new_zeros(plan.sources, rows.shape[1]).index_put_((receivers.nodes,), rows)


def _plan(
    counts: dict[NodeType, int], edge_index_dict: dict[EdgeType, Adj], like: Tensor
) -> GraphPlan:
    firsts = dict(zip(counts, itertools.accumulate(counts.values(), initial=0), strict=False))
    spans = []
    for edge_type in edge_index_dict:
        for node_type in edge_type[0], edge_type[-1]:
            if node_type not in counts:
                raise KeyError(f"HGTConv: x_dict has no '{node_type}', which {edge_type} needs")
            spans += [firsts[node_type], counts[node_type]]
    nodes = sum(counts.values())
    graph = Graph(len(edge_index_dict), nodes, nodes, tuple(spans), True, sum_dtype(like.dtype))
    edge_indices = [fast_path.unwrapped(each) for each in edge_index_dict.values()]
    return find_plan("HGTConv", edge_indices, None, graph, with_transpose=True)
