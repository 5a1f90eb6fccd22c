"""`edge_attention` and `edge_softmax`."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from opsdispatch._compat.modes import is_tracing
from opsdispatch.core import arguments
from opsdispatch.core.settings import bounds_mode
from opsdispatch.dispatch import requested_backend
from opsdispatch.ops.attention.composed import AttentionPlan, Span, SparsePattern
from opsdispatch.ops.attention.typed import TypedAttention, composed, draw_seed, typed_attention
from opsdispatch.ops.sparse.functions import widened_weight
from opsdispatch.plans.bounds import begin_call
from opsdispatch.plans.checks import one_segment
from opsdispatch.plans.edges import Edges, node_count, read_edges, wants_transpose
from opsdispatch.plans.pattern import CsrPattern
from opsdispatch.plugin import FLOAT_DTYPES, sum_dtype
from opsdispatch.reference.attention import Attention, Form, Operands, softmax

_ANY_SOURCES = 1 << 40  # `edge_softmax` has no rows of sources to count


def edge_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    edges: Any,
    *,
    scale: float | None = None,
    bias: Tensor | None = None,
    dropout: float = 0.0,
    backend: str | None = None,
) -> Tensor:
    """For each target and head, `softmax(scale * query @ key.T + bias) @ value` over its edges.

    Args:
        query: `[targets, H, C]`.
        key: `[sources, H, C]`.
        value: `[sources, H, D]`.
        edges: an edge index `[2, E]` with the sources in row 0, or an `Edges`.
        scale: `C ** -0.5` by default.
        bias: `[E, H]`, in the order of the edges. It has the dtype of `query` or, where that is a
            half precision, float32. `-inf` leaves an edge out.
        dropout: the chance that an edge's weight is dropped. It always applies, so pass 0 when
            evaluating.
        backend: as OPSDISPATCH_BACKEND, which it overrides.

    Returns:
        `[targets, H, D]`, with zeros for a target that has no edges, or only scores of `-inf`.
    """
    name, request = "edge_attention", requested_backend(backend)
    begin_call()
    given = {"query": query, "key": key, "value": value}
    for argument, tensor in given.items():
        arguments.require_tensor(name, argument, tensor)
    cast = arguments.autocast_dtype(query)
    query, key, value = (arguments.autocast(each, cast) for each in given.values())
    _check_rows(name, query, key, value)
    _check_numbers(name, scale, dropout)
    size = key.shape[0], query.shape[0]
    plan = read_edges(name, edges, size, query.device)
    if is_tracing():  # where sizes are tensors, and only an operator can check them
        if isinstance(edges, Edges):
            query = query.reshape(plan._size[1], *query.shape[1:])
            key = key.reshape(plan._size[0], *key.shape[1:])
    elif size != plan._size:
        raise ValueError(
            f"{name}: the Edges has the size {plan._size}, but key has {size[0]} rows "
            f"and query {size[1]}"
        )
    heads, c, d = (int(each) for each in (*query.shape[1:], value.shape[2]))
    if bias is not None:
        arguments.require_tensor(name, "bias", bias)
        if not is_tracing() and bias.shape != (shape := (plan._sources.shape[0], heads)):
            raise ValueError(f"{name}: bias must be [E, H] = {list(shape)}, got {list(bias.shape)}")
        bias = _not_empty(widened_weight(name, bias, query, "query", "bias"))
    scale = max(c, 1) ** -0.5 if scale is None else scale
    query, key, value = (_not_empty(each).flatten(1) for each in (query, key, value))
    form = Form("dot", max(heads, 1), False, scale, 0.0, dropout)
    out = _attend(plan, form, Operands(query, key, value, bias=bias), request)
    out = out.view(out.shape[0], max(heads, 1), max(d, 1))
    return out if heads and d else out[:, :heads, :d]


def edge_softmax(
    scores: Tensor, edges: Any, *, num_targets: int | None = None, backend: str | None = None
) -> Tensor:
    """The softmax of the scores over each target's edges.

    Args:
        scores: `[E]` or `[E, H]`, in the order of the edges.
        edges: an edge index `[2, E]` with the targets in row 1, or an `Edges`.
        num_targets: needed with an edge index.
        backend: as OPSDISPATCH_BACKEND, which it overrides.

    Returns:
        A tensor like `scores`, with zeros where all of a target's scores are `-inf`.
    """
    name, request = "edge_softmax", requested_backend(backend)
    begin_call()
    arguments.require_tensor(name, "scores", scores)
    _require_real(name, "scores", scores)
    if num_targets is None and not isinstance(edges, Edges):
        raise ValueError(f"{name}: an edge index needs num_targets; or pass an Edges")
    targets = 0 if num_targets is None else node_count(name, "num_targets", num_targets)
    plan = read_edges(name, edges, (_ANY_SOURCES, targets), scores.device)
    count = plan._sources.shape[0]
    if scores.dim() not in (1, 2) or not (is_tracing() or scores.shape[0] == count):
        raise ValueError(
            f"{name}: scores must be [E] or [E, H] for {count} edges, got {list(scores.shape)}"
        )
    if num_targets is not None and not is_tracing() and targets != plan._size[1]:
        raise ValueError(
            f"{name}: the Edges has {plan._size[1]} targets, but num_targets is {targets}"
        )
    columns = (scores[:, None] if scores.dim() == 1 else scores).to(sum_dtype(scores.dtype))
    if is_tracing():
        columns = columns.reshape(count, columns.shape[1])
    span = Span(0, 0, 0, count)
    pattern = SparsePattern(_attention_plan(plan, False), span, plan._size[1], 0, count, request)
    out = pattern.add("edge", softmax(pattern, pattern.take("edge", columns)))
    if not plan._is_sound():
        lost = torch.nn.functional.pad(plan._by_target().spoiled, (0, 1), value=True)
        out = out.masked_fill(lost[plan._targets][:, None], _leftover())  # a bad target is -1
    return (out.squeeze(1) if scores.dim() == 1 else out).to(scores.dtype)


def _attend(plan: Edges, form: Form, term: Operands, backend: str) -> Tensor:
    """Attention over one graph, by the kernel."""
    goes_back = any(each is not None and wants_transpose(each) for each in term)
    call = _call(plan, form, term, goes_back, backend)
    if is_tracing():  # which cannot follow a list of sizes
        return _spoiled(plan, composed(call, 0)[0].output())
    return _spoiled(plan, typed_attention(call)[0])


def attend_in_steps(
    plan: Edges, form: Form, term: Operands, backend: str
) -> tuple[Tensor, Attention, SparsePattern]:
    """Attention over one graph by the composed form, for a caller that wants the weights too."""
    attention, pattern = composed(_call(plan, form, term, False, backend), 0)
    return _spoiled(plan, attention.output()), attention, pattern


def _call(plan: Edges, form: Form, term: Operands, goes_back: bool, backend: str) -> TypedAttention:
    seed = draw_seed(term.value.device) if form.dropout else None
    spans, tensors = [Span(0, 0, 0, plan._sources.shape[0])], _attention_plan(plan, goes_back)
    return TypedAttention(form, [term], spans, tensors, seed, not plan._is_sound(), backend)


def _attention_plan(plan: Edges, goes_back: bool) -> AttentionPlan:
    csr, (sources, targets) = plan._by_target(), plan._size
    type_ptr = plan._view("one type", lambda: one_segment(targets, csr.ptr))
    forwards = csr.ptr, csr.index, csr.order, type_ptr
    if not goes_back:
        return AttentionPlan(*forwards)
    pattern = CsrPattern(csr.ptr, csr.index, csr.owner)
    back = plan._view("transposed csr", lambda: pattern.with_transpose(sources)[3:])
    return AttentionPlan(*forwards, *back)


def _leftover() -> float:
    return 0.0 if bounds_mode() == "warn" else math.nan


def _spoiled(plan: Edges, out: Tensor) -> Tensor:
    if plan._is_sound():
        return out
    return out.masked_fill(plan._by_target().spoiled[:, None], _leftover())


def _not_empty(x: Tensor) -> Tensor:
    """The kernels take at least one head of one number, so zeros stand in for none."""
    lacking = [int(size == 0) for size in reversed(x.shape[1:])]
    if not any(lacking):
        return x
    return torch.nn.functional.pad(x, [side for each in lacking for side in (0, each)])


def _require_real(function: str, name: str, x: Tensor) -> None:
    if x.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{function}: {name} must be float64, float32, float16 or bfloat16, got {x.dtype}"
        )


def _check_rows(function: str, query: Tensor, key: Tensor, value: Tensor) -> None:
    _require_real(function, "query", query)
    arguments.require_like(function, "key", key, query, "query")
    arguments.require_like(function, "value", value, query, "query")
    if query.dim() != 3:
        raise ValueError(f"{function}: query must be [targets, H, C], got {list(query.shape)}")
    if is_tracing():
        return
    _, heads, c = query.shape
    if key.dim() != 3 or key.shape[1:] != query.shape[1:]:
        raise ValueError(
            f"{function}: key must be [sources, {heads}, {c}] to match query {list(query.shape)}, "
            f"got {list(key.shape)}"
        )
    if value.dim() != 3 or value.shape[:2] != key.shape[:2]:
        raise ValueError(
            f"{function}: value must be [{key.shape[0]}, {heads}, D] to match key "
            f"{list(key.shape)}, got {list(value.shape)}"
        )


def _check_numbers(function: str, scale: Any, dropout: Any) -> None:
    for name, number in ("scale", 1.0 if scale is None else scale), ("dropout", dropout):
        if not isinstance(number, (float, int, Real, torch.SymFloat)):
            raise TypeError(f"{function}: {name} must be a number, got {type(number).__name__}")
    if not 0 <= dropout <= 1:
        raise ValueError(f"{function}: dropout must be between 0 and 1, got {dropout}")
