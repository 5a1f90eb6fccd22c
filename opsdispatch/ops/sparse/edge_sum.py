"""`edge_sum`: SpMM over a graph's edges."""

from typing import Any

import torch
from torch import Tensor

from opsdispatch._compat.modes import is_tracing
from opsdispatch.core import arguments
from opsdispatch.core.offload.layer import Offloadable
from opsdispatch.dispatch import requested_backend
from opsdispatch.ops.sparse.fixed import CsrMatrix, spmm
from opsdispatch.ops.sparse.functions import widened_weight
from opsdispatch.ops.sparse.products import weighted_sum
from opsdispatch.plans.bounds import begin_call
from opsdispatch.plans.csr import Csr
from opsdispatch.plans.edges import Edges, node_count, read_edges, wants_transpose
from opsdispatch.plans.pattern import CsrPattern
from opsdispatch.plugin import sum_dtype

_NAME = "edge_sum"


def edge_sum(
    x: Tensor,
    edges: Any,
    weight: Tensor | None = None,
    *,
    reduce: str = "sum",
    num_targets: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """For each target, the sum or the mean of `weight[e] * x[source[e]]` over its edges.

    Args:
        x: `[sources, *]`.
        edges: an edge index `[2, E]` with the sources in row 0, or an `Edges`.
        weight: `[E]`, or `[E, H]` for `x` of `[sources, H, C]`, in the order of the edges. It has
            the dtype of `x` or, where that is a half precision, float32.
        reduce: "sum" or "mean". A mean divides by the number of edges, whatever their weights.
        num_targets: for an edge index; `len(x)` by default.
        backend: as OPSDISPATCH_BACKEND, which it overrides.

    Returns:
        `[targets, *]`, with zeros for a target that has no edges.
    """
    request = requested_backend(backend)
    begin_call()
    arguments.require_tensor(_NAME, "x", x)
    arguments.require_values(_NAME, "x", x)
    if x.dim() == 0:
        raise ValueError(f"{_NAME}: x must be [sources, *], got a scalar")
    if reduce not in ("sum", "mean"):
        raise ValueError(f"{_NAME}: reduce must be 'sum' or 'mean', got {reduce!r}")
    sources = x.shape[0]
    targets = sources if num_targets is None else node_count(_NAME, "num_targets", num_targets)
    plan = read_edges(_NAME, edges, (sources, targets), x.device)
    if is_tracing():  # where sizes are tensors, and only an operator can check them
        x = x.reshape(plan._size[0], *x.shape[1:]) if isinstance(edges, Edges) else x
    elif sources != plan._size[0]:
        raise ValueError(
            f"{_NAME}: the Edges has {plan._size[0]} sources, but x has {sources} rows"
        )
    elif num_targets is not None and targets != plan._size[1]:
        raise ValueError(
            f"{_NAME}: the Edges has {plan._size[1]} targets, but num_targets is {targets}"
        )
    matrix = x if x.dim() == 2 else x.unsqueeze(-1).flatten(1)
    if weight is None and plan._is_sound():
        out = _unweighted(matrix, plan, reduce == "mean", request)
    else:
        columns = None if weight is None else _columns_of_weights(weight, x, plan._sources.shape[0])
        out = _weighted(matrix, columns, plan, reduce == "mean", request)
    return out if x.dim() == 2 else out.view(out.shape[0], *x.shape[1:])


def _columns_of_weights(weight: Tensor, x: Tensor, edges: int) -> Tensor:
    arguments.require_tensor(_NAME, "weight", weight)
    shapes = [(edges,), (edges, x.shape[1])] if x.dim() == 3 else [(edges,)]
    if not is_tracing() and not any(weight.shape == shape for shape in shapes):
        raise ValueError(
            f"{_NAME}: weight must be {' or '.join(str(list(shape)) for shape in shapes)} for "
            f"{edges} edges and x {list(x.shape)}, got {list(weight.shape)}"
        )
    weight = widened_weight(_NAME, weight, x, "x")
    return weight[:, None] if weight.dim() == 1 else weight


def _inverse_degrees(csr: Csr, targets: Tensor, dtype: torch.dtype) -> Tensor:
    """One over the degree of each of the targets, as a column."""
    degrees = torch.nn.functional.pad(csr.ptr.diff(), (0, 1))  # a bad edge names target 0 anyhow
    return degrees.clamp(min=1).to(dtype).reciprocal().index_select(0, targets)[:, None]


def _unweighted(x: Tensor, plan: Edges, is_mean: bool, backend: str) -> Tensor:
    csr = plan._by_target()
    operands = [x, csr.ptr, csr.index, _shares(plan, x, False) if is_mean else None]
    if wants_transpose(x):
        csc = plan._by_source()
        operands += csc.ptr, csc.index, _shares(plan, x, True) if is_mean else None
    out: Tensor = _prepared((backend,), operands)
    return out


def _multiply(backend: str, x: Tensor, *plan: Any) -> Tensor:
    return spmm(x, CsrMatrix(*plan[:3]), CsrMatrix(*plan[3:]) if plan[3:] else None, backend)


_prepared = Offloadable(_NAME, _multiply, plan=range(1, 7))


def _shares(plan: Edges, x: Tensor, is_transposed: bool) -> Tensor:
    """Each entry's weight in its target's mean."""
    csr, dtype = plan._by_target(), sum_dtype(x.dtype)
    targets = plan._by_source().index if is_transposed else csr.owner
    shares: Tensor = plan._view(
        (dtype, is_transposed), lambda: _inverse_degrees(csr, targets, dtype)
    )
    return shares


def _weighted(x: Tensor, weight: Tensor | None, plan: Edges, is_mean: bool, backend: str) -> Tensor:
    csr, is_sound = plan._by_target(), plan._is_sound()
    if weight is not None:
        if not is_sound:  # so that a bad edge's weight gets no gradient
            weight = weight.masked_fill(plan._bad_edges(), 0)
        weight = weight.index_select(0, csr.order)
    if is_mean:
        shares = _shares(plan, x, False)
        weight = shares if weight is None else weight * shares
    pattern = CsrPattern(csr.ptr, csr.index, csr.owner)
    if wants_transpose(x):
        csc = plan._by_source()
        order = None if weight is None else plan._view("csc in csr", lambda: _positions(csr, csc))
        pattern = CsrPattern(*pattern[:3], csc.ptr, csc.index, order)
    return weighted_sum(x, weight, pattern, backend, None if is_sound else csr.spoiled)


def _positions(csr: Csr, csc: Csr) -> Tensor:
    """Where each entry of the transposed view is in the first."""
    places = torch.arange(csr.order.shape[0], device=csr.order.device, dtype=csr.order.dtype)
    return places.scatter(0, csr.order.long(), places).index_select(0, csc.order)
