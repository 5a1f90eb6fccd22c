"""The one way from a call to its kernels.

A function of primitives is recorded once for each kind of operands. After that, a call tests the
guards, allocates and launches. With gradients it is one autograd node, whose backward pass is a
prepared function too.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from opsdispatch._compat import modes
from opsdispatch._compat.autograd import Function as AutogradFunction
from opsdispatch.core import flops, settings
from opsdispatch.core.program import MISS, Function, Program
from opsdispatch.core.recording import Recording
from opsdispatch.core.saved import forms, require_unchanged
from opsdispatch.core.sizes import NotRecordable
from opsdispatch.core.tape import Tape
from opsdispatch.dispatch import selector

Options = tuple[Hashable, ...]

_MAX_VARIANTS = 256  # for one key; the oldest goes first
_PLAIN = (Tensor, torch.nn.Parameter)

_variants = selector.Memo()


class _Route:
    """How a call differs from an ordinary eager one."""

    WATCHED = "a mode of torch's sees each operator"
    DIRECT = "the caller has seen to autograd, and knows that the operands are plain"
    ADOPTING = "it only finds the variant"


class Prepared:
    """`function(*options, *operands)`, for hashable options and a list of operands.

    An operand is a tensor, None, or an integer that may change from call to call. The function may
    check them as it likes, call primitives, and use what a `Buffer` has. If it does anything else,
    or a compiler or a transform is following, it runs on the real tensors.
    """

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self.function = name, function
        """`name` is for profiles and errors."""

    def __call__(self, options: Options, operands: list[Any]) -> Any:
        """The list is emptied."""
        if modes.needs_operators():
            return self.function(*options, *operands)
        if modes.is_watched():
            flops.teach_counters()
            return self._run(options, operands, torch.is_grad_enabled(), _Route.WATCHED)
        if modes.is_profiling():
            with torch.profiler.record_function(f"opsdispatch::{self.name}"):
                return self._run(options, operands, torch.is_grad_enabled(), None)
        return self._run(options, operands, torch.is_grad_enabled(), None)

    def directly(self, options: Options, operands: list[Any]) -> Any:
        """Runs the kernels on plain tensors, unseen by autograd and by torch's modes."""
        return self._run(options, operands, False, _Route.DIRECT)

    def adopt(self, out: Tensor, options: Options, operands: list[Any]) -> Tensor:
        """Gives `out`, which was computed elsewhere, the autograd node that this call would make.

        The operands must be plain, and the function must keep nothing else for its backward pass.
        """
        variant = self._run(options, operands, True, _Route.ADOPTING)
        return out if variant.tape is None else _Node.apply(variant, (out,), *operands)[0]

    def _run(
        self, options: Options, operands: list[Any], with_grad: bool, route: str | None
    ) -> Any:
        first = operands[0]
        # This only keeps the lists of variants short. Their guards decide.
        scale = first.numel().bit_length() if type(first) in _PLAIN else 0
        key = self, options, len(operands), scale, with_grad, route, settings.current()
        known: tuple[Variant, ...] = _variants.get(key, ())
        for variant in known:
            if (results := variant.run(operands)) is not MISS:
                return results
        if route != _Route.DIRECT and not all(map(_is_operand, operands)):
            return self.function(*options, *operands)
        with_grad = with_grad and not torch.is_inference_mode_enabled()
        # A call that adopts never runs, so it too selects no kernels.
        recording = Recording(operands, with_grad, route in (_Route.WATCHED, _Route.ADOPTING))
        try:
            variant = Variant(self, options, recording, route == _Route.ADOPTING)
        finally:
            recording.examples.clear()  # it is in a cycle, which would keep them alive for a while
        _variants.keep(key, (variant, *known[: _MAX_VARIANTS - 1]))
        results = variant.run(operands)
        assert results is not MISS, "a program must take the operands that it was recorded on"
        return results


def _is_operand(value: object) -> bool:
    return value is None or type(value) is int or modes.is_plain(value)


class Variant:
    """A function's program for one kind of operands, and its backward pass if it has one."""

    def __init__(
        self, prepared: Prepared, options: Options, recording: Recording, adopts: bool
    ) -> None:
        self.name, function = prepared.name, prepared.function
        self.tape: Tape | None = None
        then: Function | None = None
        try:
            with recording.active():
                results = function(*options, *recording.operands)
        except NotRecordable:
            recording.steps.clear()
            results, then = None, lambda operands: function(*options, *operands)
        else:
            if recording.tape:
                self.tape = Tape(recording, results)
                self.backward = Prepared(f"{self.name} backward", self.tape.backward)
                results, then = self.tape.take_results(), self._with_node
        self.program = Program(self.name, recording, results, (lambda _: self) if adopts else then)
        self.run = self.program.run

    def _with_node(self, operands: list[Any]) -> Any:
        assert self.tape is not None
        return self.tape.unpack(_Node.apply(self, None, *operands))


class _Node(AutogradFunction):
    """Its outputs are the function's, and then the kept values that have gradients of their own."""

    @staticmethod
    def forward(ctx: Any, variant: Any, outputs: tuple[Tensor] | None, *operands: Any) -> Any:
        if outputs is None:
            outputs, saved, ctx.sizes = variant.program.unguarded(list(operands))
        else:
            saved, ctx.sizes = variant.tape.kept_operands(operands)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        ctx.variant, ctx.forms = variant, forms(saved)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        variant = ctx.variant
        operands = [*grads, *ctx.saved_tensors]
        require_unchanged(variant.name, operands[len(grads) :], ctx.forms)
        operands += ctx.sizes
        if torch.is_grad_enabled() or not variant.tape.is_recordable:
            return None, None, *variant.tape.backward(*operands)
        if not torch.compiler.is_compiling():
            ctx.maybe_clear_saved_tensors()  # so that the program can free each after its last use
        return None, None, *variant.backward((), operands)
