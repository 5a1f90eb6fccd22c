"""Attention for all edge types of a layer, and the kernel of its first derivatives.

Only the operands are kept for the backward pass, which computes the scores again.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsdispatch._compat import modes
from opsdispatch.core.buffers import require_real
from opsdispatch.core.offload.layer import Offloadable
from opsdispatch.core.operator import Args, Needs
from opsdispatch.core.primitive import Primitive
from opsdispatch.core.recording import compute, launch, on_tensors, show
from opsdispatch.dispatch import Choice, select
from opsdispatch.dispatch.registry import once_for_each_group
from opsdispatch.ops.attention.composed import AttentionPlan, Span, SparsePattern
from opsdispatch.ops.matmul.grouped import has_old_batched
from opsdispatch.plans.checks import require_plan_tensors
from opsdispatch.plugin import sum_dtype
from opsdispatch.reference.attention import Attention, Form, Operands

_FIELDS = len(Operands._fields)
_OPTIONAL_GRADIENTS = "value", "bias", "edge"


class TypedAttention(NamedTuple):
    """One call. Its terms have the same widths, and the same operands are None in each."""

    form: Form
    terms: Sequence[Operands]
    spans: Sequence[Span]
    plan: AttentionPlan
    seed: Tensor | None
    leaves_out: bool
    """The plan may lack some of the edges that `bias` and `edge` have rows for."""
    backend: str


def typed_attention(call: TypedAttention) -> list[Tensor]:
    outs: list[Tensor] = _attention(*_written(call))
    return outs


def draw_seed(device: torch.device) -> Tensor:
    """From torch's generator, on the device, so that each replay of a CUDA graph has its own."""
    return torch.randint(-(2**63), 2**63 - 1, (1,), device=device)


def composed(call: TypedAttention, place: int) -> tuple[Attention, SparsePattern]:
    """One term, in steps that autograd can follow."""
    term = call.terms[place]
    edges = next((each.shape[0] for each in (term.bias, term.edge) if each is not None), None)
    span = call.spans[place]
    counts = term.query.shape[-2], term.value.shape[0], span.entries if edges is None else edges
    pattern = SparsePattern(call.plan, span, *counts, call.backend)
    return Attention(pattern, call.form, term, call.seed), pattern


def _written(call: TypedAttention) -> tuple[Any, ...]:
    """The operator's arguments. The layout ends with whether each kind of tensor is there."""
    form, shared = call.form, [*call.plan, call.seed]
    tensors = [x for own in (*call.terms, shared) for x in own if x is not None]
    layout = [form.heads, int(form.is_shared), int(call.leaves_out)]
    layout += [int(each is not None) for each in (*call.terms[0], *shared)]
    sizes = [number for span in call.spans for number in span]
    return tensors, sizes, layout, [*map(float, form[3:])], form.score, call.backend


def _read(
    tensors: Args, sizes: Args, layout: Args, numbers: Args, score: str, backend: str
) -> TypedAttention:
    heads, is_shared, leaves_out, *has = layout
    rest = iter(tensors)
    spans = [Span(*sizes[i : i + 4]) for i in range(0, len(sizes), 4)]
    terms = [Operands(*[next(rest) if flag else None for flag in has[:_FIELDS]]) for _ in spans]
    shared: Args = [next(rest) if flag else None for flag in has[_FIELDS:]]
    *plan, seed = shared
    form = Form(score, heads, bool(is_shared), *numbers)
    return TypedAttention(form, terms, spans, AttentionPlan(*plan), seed, bool(leaves_out), backend)


def _widths(call: TypedAttention) -> tuple[int, int]:
    """C and D."""
    form, first = call.form, call.terms[0]
    depth = first.value.shape[1] // (1 if form.is_shared else form.heads)
    return first.query.shape[-1] // (form.heads if first.query.dim() == 2 else 1), depth


def _output_shape(call: TypedAttention, term: Operands) -> tuple[int, ...]:
    shape = term.query.shape[-2], term.value.shape[1]
    return (call.form.heads, *shape) if call.form.is_shared else shape


def _check(call: TypedAttention) -> None:
    """A stored program comes without the caller's checks, so these are made again."""
    (c, d), heads, like = _widths(call), call.form.heads, call.terms[0].value
    for term, span in zip(call.terms, call.spans, strict=True):
        rows, sources = term.query.shape[-2], term.value.shape[0]
        query = (rows, heads * c) if term.query.dim() == 2 else (heads, rows, c)
        value = sources, d if call.form.is_shared else heads * d
        shapes = [query, (sources, heads * c), value, (1, heads, c)]
        shapes += (span.entries, heads), (span.entries, heads * c)
        for name, x, shape in zip(Operands._fields, term, shapes, strict=True):
            expected = shape, sum_dtype(like.dtype) if name == "bias" else like.dtype, like.device
            if x is not None and (found := (tuple(x.shape), x.dtype, x.device)) != expected:
                raise ValueError(f"typed_attention: {name} must match {expected}, got {found}")
    plan = call.plan
    require_plan_tensors(like, plan.ptr, plan.type_ptr, plan.back_ptr, call.seed)
    require_plan_tensors(like, plan.index, plan.order, *plan[5:], is_index=True)


def _choose(op: str, call: TypedAttention) -> Choice:
    form, first = call.form, call.terms[0]
    indices = [x for x in (*call.plan[1:3], *call.plan[5:]) if x is not None]
    options = {
        "keyless": first.key is None,
        "shared": form.is_shared,
        "bias": first.bias is not None,
        "edge": first.edge is not None,
        "dropout": call.seed is not None,
        "index32": all(each.dtype == torch.int32 for each in indices),
    }
    flags = (form.score, *[name for name, is_set in options.items() if is_set])
    sizes = *_widths(call), 0, len(call.terms)
    return select(call.backend, op, first.value, *sizes, flags, form.heads)


def _as_taken(choice: Choice, call: TypedAttention) -> tuple[list[Any], list[Any]]:
    """The kernel's terms, and its plan."""
    terms = [
        (*[x if x is None else x.contiguous() for x in term], *span)
        for term, span in zip(call.terms, call.spans, strict=True)
    ]
    is_narrow = "index32" in choice.problem.flags
    return terms, [x if x is None or is_narrow else x.long() for x in call.plan]


def _outputs(call: TypedAttention) -> list[Tensor]:
    return [term.value.new_empty(_output_shape(call, term)) for term in call.terms]


def _forward(*args: Any) -> Any:
    _check(call := _read(*args))
    outs, choice = _outputs(call), _choose("typed_attention", call)
    if choice.run is once_for_each_group:
        return compute(outs, partial(_composed_outputs, args[2:]), *args[:2])
    terms, plan = _as_taken(show(choice), call)
    if sum(out.numel() for out in outs):
        launch(choice, outs, terms, *plan[:4], call.seed, *call.form[3:])
    return outs


def _composed_outputs(options: Args, tensors: Args, sizes: Args) -> list[Tensor]:
    call = _read(tensors, sizes, *options)
    return [composed(call, place)[0].output().clone() for place in range(len(call.terms))]


def _read_with_gradients(
    tensors: Args, sizes: Args, wanted: Args, *options: Any
) -> tuple[TypedAttention, Args, list[Args]]:
    """Also the outputs' gradients, which come first, and which gradients each term is to give."""
    count = len(sizes) // 4
    by_term = [wanted[i : i + _FIELDS] for i in range(0, len(wanted), _FIELDS)]
    return _read(tensors[count:], sizes, *options), tensors[:count], by_term


def _chosen(terms: Sequence[Args], wanted: Sequence[Args]) -> list[Any]:
    pairs = (zip(own, flags, strict=True) for own, flags in zip(terms, wanted, strict=True))
    return [x for own in pairs for x, is_wanted in own if is_wanted]


def _spread(found: Args, wanted: Sequence[Args]) -> list[Operands]:
    """Undoes `_chosen`."""
    rest = iter(found)
    return [Operands(*[next(rest) if flag else None for flag in flags]) for flags in wanted]


def _gradient_shapes(*args: Any) -> list[Tensor]:
    call, _, wanted = _read_with_gradients(*args)
    return [x.new_empty(x.shape) for x in _chosen(call.terms, wanted)]


def _backward(*args: Any) -> Any:
    call, d_outs, wanted = _read_with_gradients(*args)
    _check(call)
    found, choice = _gradient_shapes(*args), _choose("typed_attention_gradients", call)
    if choice.run is once_for_each_group:
        return compute(found, partial(_composed_gradients, args[2:]), *args[:2])
    grads, (terms, plan) = _spread(found, wanted), _as_taken(show(choice), call)
    if call.leaves_out and (by_edge := [x for own in grads for x in own[4:] if x is not None]):
        on_tensors(_fill_with_zeros, by_edge)
    if sum(each.numel() for each in found):
        given = [*map(tuple, grads)], [each.contiguous() for each in d_outs], terms
        launch(choice, *given, *plan, call.seed, *call.form[3:])
    return found


def _fill_with_zeros(tensors: Args) -> None:
    for each in tensors:
        each.zero_()


def _composed_gradients(options: Args, tensors: Args, sizes: Args) -> list[Tensor]:
    call, d_outs, wanted = _read_with_gradients(tensors, sizes, *options)
    found = [composed(call, place)[0].gradients(d_out) for place, d_out in enumerate(d_outs)]
    return [each.clone(memory_format=torch.contiguous_format) for each in _chosen(found, wanted)]


class _Derivatives:
    is_recordable = True

    def unused(self, needs_grad: Needs, args: Args) -> list[int]:
        return []

    def backward(self, args: Args, needs_grad: Needs, *grads: Any) -> Args:
        call, needs = _read(args[:-5], *args[-5:]), _read(needs_grad, *args[-5:]).terms
        places = [place for place, grad in enumerate(grads) if grad is not None]
        is_followed = torch.is_grad_enabled() or modes.is_transforming() or modes.in_forward_mode()
        if is_followed or call.plan.back_ptr is None or has_old_batched(grads):
            require_real(grads[places[0]])
            found = [composed(call, place)[0].gradients(grads[place]) for place in places]
        else:
            terms, spans = [call.terms[p] for p in places], [call.spans[p] for p in places]
            tensors, sizes, *options = _written(call._replace(terms=terms, spans=spans))
            wanted = [
                [
                    int(need is not None and (need or name not in _OPTIONAL_GRADIENTS))
                    for name, need in zip(Operands._fields, needs[place], strict=True)
                ]
                for place in places
            ]
            given = [*[grads[place] for place in places], *tensors]
            flat = [flag for own in wanted for flag in own]
            found = _spread(_gradients(given, sizes, flat, *options), wanted)
        by_place = dict(zip(places, found, strict=True))
        return [
            by_place[place][field] if need and place in by_place else None
            for place, own in enumerate(needs)
            for field, need in enumerate(own)
            if need is not None
        ]

    def jvp(self, args: Args, *tangents: Tensor | None) -> Any:
        call, outs = _read(args[:-5], *args[-5:]), []
        for place, own in enumerate(_read(tangents, *args[-5:]).terms):
            pairs = zip(call.terms[place], own, strict=True)
            filled = [torch.zeros_like(x) if d is None and x is not None else d for x, d in pairs]
            outs.append(composed(call, place)[0].tangent(Operands(*filled)))
        return tuple(outs)


_OPTIONS = "int[] layout, float[] numbers, str score, str backend"
_attention = Primitive(
    f"typed_attention(Tensor[] operands, SymInt[] sizes, {_OPTIONS}) -> Tensor[]",
    _forward,
    lambda *args: _outputs(_read(*args)),
    _Derivatives(),
    prepare=partial(Offloadable, request=3),
)
_gradients = Primitive(
    f"typed_attention_gradients(Tensor[] operands, SymInt[] sizes, int[] wanted, {_OPTIONS})"
    " -> Tensor[]",
    _backward,
    _gradient_shapes,
)
