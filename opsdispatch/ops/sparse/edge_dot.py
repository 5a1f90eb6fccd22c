"""`edge_dot`: SDDMM over a graph's edges, in their own order."""

import math
from typing import Any

import torch
from torch import Tensor

from opsdispatch._compat.modes import is_tracing
from opsdispatch.core import arguments
from opsdispatch.core.operator import Args, Needs, add_terms
from opsdispatch.core.primitive import Primitive
from opsdispatch.core.recording import on_tensors
from opsdispatch.core.settings import bounds_mode
from opsdispatch.dispatch import requested_backend
from opsdispatch.ops.sparse.products import dot_shape, run_sddmm, weighted_sum
from opsdispatch.plans.bounds import begin_call
from opsdispatch.plans.csr import to_csr
from opsdispatch.plans.edges import Edges, read_edges, wants_transpose
from opsdispatch.plans.pattern import CsrPattern

_NAME = "edge_dot"


def edge_dot(sources: Tensor, targets: Tensor, edges: Any, *, backend: str | None = None) -> Tensor:
    """For each edge, the dot product of its ends' rows over the last dimension.

    Args:
        sources: `[sources, C]` or `[sources, H, C]`.
        targets: `[targets, C]` or `[targets, H, C]`.
        edges: an edge index `[2, E]` with the sources in row 0, or an `Edges`.
        backend: as OPSDISPATCH_BACKEND, which it overrides.

    Returns:
        `[E]` or `[E, H]`, in the order of the edges.
    """
    request = requested_backend(backend)
    begin_call()
    arguments.require_tensor(_NAME, "sources", sources)
    arguments.require_tensor(_NAME, "targets", targets)
    cast = arguments.autocast_dtype(sources)
    sources, targets = arguments.autocast(sources, cast), arguments.autocast(targets, cast)
    _check(sources, targets)
    size = sources.shape[0], targets.shape[0]
    plan = read_edges(_NAME, edges, size, sources.device)
    if is_tracing():  # where sizes are tensors, and only an operator can check them
        if isinstance(edges, Edges):
            sources = sources.reshape(plan._size[0], *sources.shape[1:])
            targets = targets.reshape(plan._size[1], *targets.shape[1:])
    elif size != plan._size:
        raise ValueError(
            f"{_NAME}: the Edges has the size {plan._size}, but sources has {size[0]} rows "
            f"and targets {size[1]}"
        )
    ends, is_bad = (plan._sources, plan._targets), None
    if not plan._is_sound():
        ends = plan._view("safe", lambda: (plan._sources.clamp(min=0), plan._targets.clamp(min=0)))
        is_bad = plan._bad_edges()
    views: list[Any] = []
    for rows, view in (sources, plan._by_source), (targets, plan._by_target):
        csr = view() if wants_transpose(rows) else None
        views += [None] * 3 if csr is None else [csr.ptr, csr.index, csr.order]
    heads = int(sources.shape[1]) if sources.dim() == 3 else 1
    matrices = sources.flatten(1), targets.flatten(1)
    out: Tensor = _dot(*matrices, heads, request, *ends, is_bad, *views)
    return (out if sources.dim() == 3 else out.squeeze(1)).to(sources.dtype)


def _check(sources: Tensor, targets: Tensor) -> None:
    arguments.require_values(_NAME, "sources", sources)
    arguments.require_like(_NAME, "targets", targets, sources, "sources")
    if sources.dim() not in (2, 3):
        raise ValueError(f"{_NAME}: sources must be [N, C] or [N, H, C], got {list(sources.shape)}")
    if not is_tracing() and (targets.dim() == 0 or targets.shape[1:] != sources.shape[1:]):
        raise ValueError(
            f"{_NAME}: the rows of targets must have the shape of those of sources, "
            f"{list(sources.shape[1:])}, got targets {list(targets.shape)}"
        )


def _body(sources: Tensor, targets: Tensor, heads: int, backend: str, *edges: Any) -> Tensor:
    source, target, is_bad = edges[:3]
    out = run_sddmm(targets, sources, heads, backend, target, source)
    if is_bad is not None:
        on_tensors(Tensor.masked_fill_, out, is_bad, 0.0 if bounds_mode() == "warn" else math.nan)
    return out


class _Derivatives:
    is_recordable = False

    def unused(self, needs_grad: Needs, args: Args) -> list[int]:
        return []

    def backward(self, args: Args, needs_grad: Needs, grad: Tensor) -> Args:
        rows, backend, ends, is_bad = args[:2], args[3], args[4:6], args[6]
        if is_bad is not None and torch.is_grad_enabled():  # else only the views' edges are read
            grad = grad.masked_fill(is_bad, 0)
        grads: list[Tensor | None] = [None, None]
        for own, other in (0, 1), (1, 0):
            if needs_grad[own]:
                ptr, index, order = args[7 + 3 * own : 10 + 3 * own]
                if ptr is None:  # the forward pass did not expect this one
                    keys = ends[own] if is_bad is None else ends[own].masked_fill(is_bad[:, 0], -1)
                    ptr, order, _, index, _, _ = to_csr(keys, rows[own].shape[0], ends[other])
                weight, pattern = grad.index_select(0, order), CsrPattern(ptr, index)
                grads[own] = weighted_sum(rows[other].conj(), weight, pattern, backend)
        return grads

    def jvp(self, args: Args, d_sources: Any, d_targets: Any, *_: None) -> Any:
        sources, targets, *rest = args
        return add_terms(
            None if d_sources is None else _dot(d_sources, targets, *rest),
            None if d_targets is None else _dot(sources, d_targets, *rest),
        )


_VIEWS = ", ".join(
    f"Tensor? {end}_{field}" for end in ("source", "target") for field in ("ptr", "index", "order")
)
_dot = Primitive(
    "edge_dot(Tensor sources, Tensor targets, int heads, str backend, Tensor source, "
    f"Tensor target, Tensor? is_bad, {_VIEWS}) -> Tensor",
    _body,
    lambda sources, targets, heads, backend, source, *_: dot_shape(sources, heads, source),
    _Derivatives(),
)
