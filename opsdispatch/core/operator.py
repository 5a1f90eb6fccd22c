"""Makes a primitive into a torch operator that behaves as the built-in ones do.

The derivatives sit in the operator's own autograd kernel, so eager, compiled, exported and traced
programs all share them. `torch.library.register_autograd` is not enough for that: it has no forward
mode, where it gives zeros, and does not work under `torch.func`.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.utils._pytree import tree_map

from opsdispatch.core.saved import forms, require_unchanged

library = torch.library.Library("opsdispatch", "DEF")

Args = Sequence[Any]
Needs = tuple[bool, ...]

_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_CONSTANTS = frozenset([type(None), bool, int, str])

_below_autograd = torch._C._AutoDispatchBelowAutograd
_transforming = torch._C._are_functorch_transforms_active
_is_tracing = torch._C._is_tracing
_requires_grad = torch._C._any_requires_grad
_is_included = torch._C._dispatch_tls_is_dispatch_key_included
_has_storage = torch._C._has_storage
_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._len_torch_function_stack
_profiling = torch._C._autograd._profiler_enabled
_OLD_VMAP: Any = torch._C._parse_dispatch_key("VmapMode")  # as `is_grads_batched` uses


class Function(_SingleLevelFunction):
    """Spares the host time of `torch.autograd.Function.apply`."""

    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


class Derivatives(Protocol):
    """An operator's derivatives. A gradient or tangent that is zero comes as None."""

    def unused(self, needs_grad: Needs, /) -> Collection[int]:
        """The positions of the arguments that `backward` can do without; they come as None."""

    def backward(self, args: Args, needs_grad: Needs, /, *grads: Any) -> Args:
        """The gradients of the leading arguments."""

    def jvp(self, args: Args, /, *tangents: Any) -> Any:
        """The outputs' tangents, given one for each argument."""


def is_recording() -> bool:
    """Whether a compiler, tracer or `torch.func` transform is following the calls."""
    return torch.compiler.is_compiling() or _transforming() or torch._C._is_tracing()


def has_values(tensor: Tensor) -> bool:
    """Whether the tensor can be read now, without baking its values into a graph."""
    return (
        not is_recording()
        and type(tensor) is Tensor
        and not tensor.is_meta
        and not _dispatch_modes()
    )


def add_terms(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """The sum of two derivatives, where None stands for zero."""
    return second if first is None else first if second is None else first + second


def define(
    schema: str,
    run: Callable[..., Any],
    shapes: Callable[..., Any],
    derivatives: Derivatives | None = None,
    *,
    guard: Callable[..., None] | None = None,
    tags: tuple[torch.Tag, ...] = (),
) -> Callable[..., Any]:
    """Registers `opsdispatch::<schema>` and returns the function that calls it.

    `run` takes real tensors, and `shapes` takes the same arguments and makes empty outputs. `guard`
    repeats the checks of the operator's callers, which a traced program comes without. If the first
    argument is a list of tensors, `derivatives` gets them as so many arguments.
    """

    def guarded(*args: Any) -> Any:
        if guard is not None:
            guard(*args)
        return run(*args)

    def underneath(*args: Any) -> Any:
        """In plain eager code, with autograd seen to."""
        if _are_plain(args) and not _profiling():  # a profile should name the operator
            return run(*args)
        with _below_autograd():
            return op(*args)

    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    op = getattr(torch.ops.opsdispatch, name).default
    library.impl(name, guarded, "CompositeExplicitAutograd")
    torch.library.register_fake(f"opsdispatch::{name}", shapes, lib=library)
    torch.library.register_vmap(
        f"opsdispatch::{name}", functools.partial(_map, op, shapes), lib=library
    )
    recorded = _with_traced_sizes(op, schema) if "SymInt " in schema else op
    if derivatives is None:
        return lambda *args: recorded(*args) if is_recording() else underneath(*args)
    apply = _differentiable(op, underneath, derivatives)

    def autograd_kernel(*args: Any) -> Any:
        modes = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()
        if not _transforming():
            return apply(modes, *args)
        with enable_single_level_autograd_function():
            return apply(modes, *args)

    library.impl(name, autograd_kernel, "Autograd")

    def call(*args: Any) -> Any:
        if is_recording() or _is_included(_OLD_VMAP):
            return recorded(*args)
        # Each trip through torch's dispatcher costs as much as a small kernel, so skip what we can.
        if forward_ad._current_level >= 0 or (torch.is_grad_enabled() and _requires_grad(*args)):
            return op(*args) if torch.is_inference_mode_enabled() else apply(None, *args)
        return underneath(*args)

    return call


def _with_traced_sizes(op: Any, schema: str) -> Callable[..., Any]:
    """`torch.jit.trace` follows sizes as tensors, and would freeze one passed as a number."""
    kinds = [argument.split()[0] for argument in schema.partition("(")[2].split(", ")]
    size = kinds.index("SymInt")
    name = library.define(schema.replace("(", "_traced(", 1).replace("SymInt ", "Tensor "))
    twin = getattr(torch.ops.opsdispatch, name).default

    def run(*args: Any) -> Any:
        return op(*args[:size], int(args[size]), *args[size + 1 :])

    library.impl(name, run, "CompositeImplicitAutograd")
    return lambda *args: (twin if isinstance(args[size], Tensor) else op)(*args)


def is_undisturbed() -> bool:
    """Whether nothing watches or transforms the calls, except autograd's backward mode."""
    return not (
        torch.compiler.is_compiling()
        or _transforming()
        or _is_tracing()
        or forward_ad._current_level >= 0
        or _is_included(_OLD_VMAP)
        or _dispatch_modes()
        or _function_modes()
        or _profiling()
    )


def is_plain(value: Any) -> bool:
    """Whether it is a dense tensor with some elements, whose memory holds just their values."""
    return (
        type(value) in _PLAIN_TENSORS
        and _has_storage(value)
        and value.data_ptr() != 0
        and not (value.is_neg() or value.is_conj() or value.is_nested)
    )


def is_plain_eager(*tensors: Tensor | None) -> bool:
    """Whether kernels may be run on the tensors directly, with only backward mode to see to."""
    if is_recording() or forward_ad._current_level >= 0 or _is_included(_OLD_VMAP):
        return False
    return _are_plain(tensors)


def _are_plain(args: Args) -> bool:
    """Whether the dispatcher would pass the arguments to `run` untouched."""
    for arg in args:
        if type(arg) not in _CONSTANTS and not is_plain(arg):
            return False
    return not (_dispatch_modes() or _function_modes())


def _differentiable(
    op: Any, underneath: Callable[..., Any], derivatives: Derivatives
) -> Callable[..., Any]:
    """The operator as an autograd function.

    Its first argument is None in plain eager code. From the dispatcher, it is whether backward and
    forward mode were on.
    """
    types = [str(argument.type) for argument in op._schema.arguments]
    takes_list = types[0] == "List[Tensor]"
    # The constants stand together. They are counted from the end, as a list may be of any length.
    places = [place - len(types) for place, kind in enumerate(types) if "Tensor" not in kind]
    constants = slice(places[0], places[-1] + 1 or None)
    assert len(types[constants]) == len(places)

    def forward(ctx: Any, modes: tuple[bool, bool] | None, *args: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.modes, ctx.constants = modes, args[constants]
        tensors = list(args)
        tensors[constants] = [None] * len(places)
        ctx.save_for_forward(*tensors)
        for position in derivatives.unused(ctx.needs_input_grad[1:]):
            tensors[position] = None
        ctx.save_for_backward(*tensors)
        ctx.forms = forms(tensors)
        if takes_list:
            args = list(args[: places[0]]), *ctx.constants
        if modes is None:
            out = underneath(*args)
        else:  # `apply` switched both modes off, but any enclosing transforms need them
            grad_mode, forward_mode = modes if _transforming() else (False, False)
            with (
                _below_autograd(),
                torch.set_grad_enabled(grad_mode),
                forward_ad._set_fwd_grad_enabled(forward_mode),
            ):
                out = op(*args)
        return tuple(out) if takes_list else out

    def saved(ctx: Any) -> list[Any]:
        args = list(ctx.saved_tensors)
        require_unchanged(op._opname, args, ctx.forms)
        args[constants] = ctx.constants
        return args

    def backward(ctx: Any, *grads: Any) -> Any:
        results: list[Any] = [None] * len(ctx.needs_input_grad)
        if any(grad is not None for grad in grads):
            leading = derivatives.backward(saved(ctx), ctx.needs_input_grad[1:], *grads)
            results[1 : 1 + len(leading)] = leading
        return tuple(results)

    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        args = saved(ctx)
        if ctx.modes is None or not _transforming():
            return derivatives.jvp(args, *tangents)
        # An enclosing forward-mode transform must see this work, and this level must not.
        with forward_ad._set_fwd_grad_enabled(ctx.modes[1]):
            primals = [
                arg if tangent is None else torch._unpack_dual(arg, 0)[0]
                for arg, tangent in zip(args, tangents, strict=True)
            ]
            return derivatives.jvp(primals, *tangents)

    rules: list[Callable[..., Any]] = [forward, backward, jvp]
    methods = {rule.__name__: staticmethod(rule) for rule in rules}
    name = op._opname.title().replace("_", "")
    function: Any = type(name, (Function,), methods)

    if takes_list:
        return lambda modes, tensors, *rest: list(function.apply(modes, *tensors, *rest))
    apply: Callable[..., Any] = function.apply
    return apply


def _map(
    op: Callable[..., Any], shapes: Callable[..., Any], info: Any, dims: tuple[Any, ...], *args: Any
) -> Any:
    """The `vmap` rule: one call for each sample."""

    def sample(index: int, arg: Any, dim: Any) -> Any:
        if isinstance(dim, list):
            return [sample(index, *pair) for pair in zip(arg, dim, strict=True)]
        if dim is None:
            return arg
        return arg.select(dim, index) if info.batch_size else arg.sum(dim).to(arg.dtype)

    if info.batch_size:
        results = [op(*sample(index, args, list(dims))) for index in range(info.batch_size)]
        stacked = tree_map(lambda *parts: torch.stack(parts), *results)
    else:
        stacked = tree_map(lambda out: out[None][:0], shapes(*sample(0, args, list(dims))))
    return stacked, tree_map(lambda _: 0, stacked)
