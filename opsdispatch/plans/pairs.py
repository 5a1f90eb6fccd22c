"""A graph's edges, grouped into the distinct pairs of an edge type and one end node.

A layer that multiplies once for each pair, not once for each edge, needs this plan. The end that
makes the pair is the *near* one, and the other is the *far* one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch._library.fake_impl import allocate_size

from opsdispatch.core.operator import define, has_values
from opsdispatch.ops.sparse.products import Links
from opsdispatch.plans import bounds
from opsdispatch.plans import cache as plan_cache
from opsdispatch.plans.checks import group_by_key, on_device


class Pairs(NamedTuple):
    """The pairs are sorted by type, and the edges by pair."""

    type_ptr: Tensor
    pair_ptr: Tensor
    counting: Tensor
    """0, 1, ... up to the number of pairs."""
    pair_type: Tensor
    pair_near: Tensor
    near_ptr: Tensor
    near_pairs: Tensor
    edge_order: Tensor
    """Where each edge was in the graph as given."""
    edge_pair: Tensor
    edge_far: Tensor
    far_ptr: Tensor
    far_pairs: Tensor
    far_edges: Tensor
    edge_share: Tensor
    """One over the number of edges in the edge's pair, as a column."""
    far_share: Tensor
    """The same, in the order of `far_edges`."""

    def far_to_pairs(self) -> Links:
        back = self.far_ptr, self.far_pairs, self.far_edges
        return Links(self.pair_ptr, self.edge_far, self.edge_pair, *back)

    def pairs_to_far(self) -> Links:
        positions = torch.arange(self.far_edges.shape[0], device=self.far_edges.device)
        back = self.pair_ptr, self.edge_far, positions.scatter(0, self.far_edges, positions)
        return Links(self.far_ptr, self.far_pairs, self.edge_far[self.far_edges], *back)

    def pairs_to_near(self) -> Links:
        return Links(self.near_ptr, self.near_pairs, None, self.counting, self.pair_near)

    def near_to_pairs(self) -> Links:
        return Links(self.counting, self.pair_near, None, self.near_ptr, self.near_pairs)

    def by_type_and_part(self, parts: int, types: int) -> tuple[Tensor, Tensor]:
        """The offsets and order for the pairs' rows cut into parts, each of its own type."""
        keys = self.pair_type[:, None] * parts + torch.arange(parts, device=self.pair_type.device)
        plan: tuple[Tensor, Tensor] = group_by_key(keys.flatten(), types * parts, "layer:edge_type")
        return plan


class _Graph(NamedTuple):
    """All that a plan depends on, but for the tensors' contents."""

    types: int
    nodes: Sequence[int]
    """How many there are for row 0 and for row 1 of an edge index."""
    spans: Sequence[int]
    """For each edge index and each of its rows, the first of its nodes and their number."""
    near_row: int
    dtype: torch.dtype
    layer: str
    loops: bool = False
    """Each node also gets an edge to itself, of one more type."""


def find_pairs(
    layer: str,
    edge_indices: list[Tensor],
    edge_type: Tensor | None,
    *,
    types: int,
    nodes: list[int],
    spans: list[int],
    near_row: int,
    dtype: torch.dtype,
    loops: bool = False,
) -> Pairs:
    """The plan of a graph, reused if the graph is as it was. See `_Graph` for the keywords.

    Without `edge_type`, each edge index is one type. On a GPU this waits for the device. `loops` is
    for plain eager code only.
    """
    graph = types, nodes, spans, near_row, dtype, layer
    if loops or has_values(edge_indices[0]):
        return _current_pairs(edge_indices, edge_type, _Graph(*graph, loops))
    return Pairs(*_pairs_op(edge_indices, edge_type, *graph))


def _current_pairs(edge_indices: list[Tensor], edge_type: Tensor | None, graph: _Graph) -> Pairs:
    if edge_indices[0].is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"{graph.layer} cannot be captured in a CUDA graph: it waits for the GPU to learn "
            "whether the edges have changed"
        )
    lengths = tuple(each.shape[1] for each in edge_indices)
    tensors = edge_indices if edge_type is None else [*edge_indices, edge_type]
    key = graph.types, *graph.nodes, *graph.spans, graph.near_row, graph.dtype, graph.loops, lengths

    def gathered() -> Tensor:
        if edge_type is None:
            return torch.cat(edge_indices, dim=1)
        return torch.cat([edge_indices[0], edge_type[None]])

    if kept := plan_cache.find(tensors, key):
        edges, pairs = kept
        if edges.is_cpu and edge_type is not None:  # where a copy costs more than a second look
            same = torch.equal(edges[:2], edge_indices[0]) and torch.equal(edges[2], edge_type)
        else:
            same = torch.equal(edges, gathered())
        if same:
            return cast(Pairs, pairs)
    # A plan outlives the call, so it must not be made of inference tensors.
    with torch.inference_mode(False):
        edges = gathered()
        built, sound = _build(edges.long(), lengths, graph)
    if sound:
        plan_cache.keep(tensors, key, edges, built)
    return built


def _build(edges: Tensor, lengths: tuple[int, ...], graph: _Graph) -> tuple[Pairs, bool]:
    """`edges` has the two ends of each edge, and its type unless each edge index is one."""
    if len(edges) == 3:
        _, rows, _, columns = graph.spans
        limits = _constants([[rows], [columns], [graph.types]], edges)
        ends, types = edges[:2], edges[2]
    else:
        types = torch.repeat_interleave(_constants(lengths, edges), output_size=edges.shape[1])
        spans = _constants(graph.spans, edges).view(-1, 2, 2)[types].permute(2, 1, 0)
        ends, limits = edges + spans[0], spans[1]
    bad = (edges < 0) | (edges >= limits)
    nears, fars = graph.nodes[graph.near_row], graph.nodes[1 - graph.near_row]
    count = graph.types + graph.loops
    if graph.loops:
        nodes = torch.arange(nears, device=edges.device)
        ends = torch.cat([ends, nodes.expand(2, -1)], dim=1)
        types = torch.nn.functional.pad(types, (0, nears), value=graph.types)
    near, far = ends[graph.near_row], ends[1 - graph.near_row]

    keys = torch.add(near, types, alpha=nears)
    keys, order = (keys.int() if count * nears < 2**31 else keys).sort(stable=True)
    pair = (keys.diff(prepend=keys[:1]) != 0).cumsum(0)
    last, faulty = torch.stack([pair[-1:].sum(), bad.any()]).tolist()  # the one wait
    if faulty:
        _complain(edges, bad, limits, lengths, graph.layer)
        kept = ~torch.nn.functional.pad(bad.any(0), (0, nears * graph.loops))[order]
        order, pair = order[kept], keys[kept].unique_consecutive(return_inverse=True)[1]
        last = int(pair[-1:].sum())

    counting = torch.arange(last + 2 if len(pair) else 1, device=edges.device)
    pair_ptr = torch.searchsorted(pair, counting)
    first_edges = order[pair_ptr[:-1]]
    pair_type, pair_near, edge_far = types[first_edges], near[first_edges], far[order]
    near_ptr, near_pairs = group_by_key(pair_near, nears, f"{graph.layer}:edge_index")
    far_ptr, far_edges = group_by_key(edge_far, fars, f"{graph.layer}:edge_index")
    share = pair_ptr.diff().to(graph.dtype).reciprocal()[pair, None]
    pairs = Pairs(
        type_ptr=torch.searchsorted(pair_type, torch.arange(count + 1, device=edges.device)),
        pair_ptr=pair_ptr,
        counting=counting,
        pair_type=pair_type,
        pair_near=pair_near,
        near_ptr=near_ptr,
        near_pairs=near_pairs,
        edge_order=order,
        edge_pair=pair,
        edge_far=edge_far,
        far_ptr=far_ptr,
        far_pairs=pair[far_edges],
        far_edges=far_edges,
        edge_share=share,
        far_share=share[far_edges],
    )
    return pairs, not faulty


def _constants(values: Sequence[object], like: Tensor) -> Tensor:
    return on_device(torch.tensor(values, dtype=torch.int64, device="cpu"), like.device)


def _complain(
    edges: Tensor, bad: Tensor, limits: Tensor, lengths: tuple[int, ...], layer: str
) -> None:
    position, row = bad.T.nonzero()[0].tolist()
    value, limit = int(edges[row, position]), int(limits.expand_as(edges)[row, position])
    name = "edge_type" if row == 2 else f"edge_index[{row}]"
    if len(edges) == 2:
        number = 0
        while position >= lengths[number]:
            position, number = position - lengths[number], number + 1
        name = f"in entry {number} of edge_index_dict, {name}"
    bounds.report_range(f"{layer}:{name}", position, value, limit, "such edges are left out")


def _run(edge_indices: list[Tensor], edge_type: Tensor | None, *graph: Any) -> list[Tensor]:
    # Copies, since a compiled program may reuse the memory of an operator's outputs.
    return [each.clone() for each in _current_pairs(edge_indices, edge_type, _Graph(*graph))]


def _shapes(edge_indices: list[Tensor], edge_type: Tensor | None, *args: Any) -> list[Tensor]:
    graph, context = _Graph(*args), torch.library.get_ctx()
    # Without `fullgraph`, `new_dynamic_size` breaks the graph, lest these sizes reach code that
    # branches on them. They never leave the layer.
    pairs, edges = (
        allocate_size(context._shape_env) if context._shape_env else context.new_dynamic_size()
        for _ in range(2)
    )
    nears, fars = graph.nodes[graph.near_row], graph.nodes[1 - graph.near_row]
    lengths: list[Any] = [graph.types + 1, pairs + 1, pairs + 1, pairs, pairs, nears + 1, pairs]
    lengths += [edges, edges, edges, fars + 1, edges, edges]
    like = edge_indices[0]
    vectors = [like.new_empty(length, dtype=torch.int64) for length in lengths]
    return [*vectors, *(like.new_empty((edges, 1), dtype=graph.dtype) for _ in range(2))]


_pairs_op = define(
    "find_pairs(Tensor[] edge_indices, Tensor? edge_type, int types, SymInt[] nodes, "
    "SymInt[] spans, int near_row, ScalarType dtype, str layer) -> Tensor[]",
    _run,
    _shapes,
    tags=(torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe),
)
