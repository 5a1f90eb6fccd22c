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
from opsdispatch._compat.autograd import Function
from opsdispatch.core import flops, settings
from opsdispatch.core.program import Program
from opsdispatch.core.recording import Recording
from opsdispatch.core.saved import forms, require_unchanged
from opsdispatch.core.sizes import NotRecordable
from opsdispatch.core.tape import Tape
from opsdispatch.dispatch import selector

Options = tuple[Hashable, ...]

_MAX_VARIANTS = 256  # for one key; the oldest goes first
_PLAIN = (Tensor, torch.nn.Parameter)

_variants = selector.Memo()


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
        if is_watched := modes.is_watched():
            flops.teach_counters()
        variant = self.find(options, operands, torch.is_grad_enabled(), is_watched)
        if variant is None or variant.call is None:
            return self.function(*options, *operands)
        if modes.is_profiling() and not is_watched:
            with torch.profiler.record_function(f"opsdispatch::{self.name}"):
                return variant.call(operands)
        return variant.call(operands)

    def directly(self, options: Options, operands: list[Any]) -> Any:
        """Runs the kernels on plain tensors, unseen by autograd and by torch's modes."""
        variant = self.find(options, operands, False, None)
        assert variant is not None and variant.call is not None
        return variant.call(operands)

    def adopt(self, out: Tensor, options: Options, operands: list[Any]) -> Tensor:
        """Gives `out`, which was computed elsewhere, the autograd node that this call would make.

        The operands must be plain, and the function must keep nothing else for its backward pass.
        """
        # As if watched, which selects no kernel for a forward pass that will never run.
        variant = self.find(options, operands, True, True)
        assert variant is not None and variant.call is not None
        return out if variant.tape is None else _Node.apply(variant, (out,), *operands)[0]

    def find(
        self, options: Options, operands: list[Any], with_grad: bool, is_watched: bool | None
    ) -> "Variant | None":
        """The variant for these operands, or None if they are not plain.

        `is_watched` is None where the caller knows that they are plain.
        """
        first = operands[0]
        # This only keeps the lists of variants short. Their guards decide.
        scale = first.numel().bit_length() if type(first) in _PLAIN else 0
        key = self, options, len(operands), scale, with_grad, is_watched, settings.current()
        known: tuple[Variant, ...] = _variants.get(key, ())
        for variant in known:
            if variant.takes(operands):
                return variant
        if is_watched is not None and not all(map(_is_operand, operands)):
            return None
        with_grad = with_grad and not torch.is_inference_mode_enabled()
        recording = Recording(operands, with_grad, bool(is_watched))
        try:
            variant = Variant(self, options, recording)
        finally:
            recording.examples.clear()  # it is in a cycle, which would keep them alive for a while
        _variants.keep(key, (variant, *known[: _MAX_VARIANTS - 1]))
        return variant


def _is_operand(value: object) -> bool:
    return value is None or type(value) is int or modes.is_plain(value)


class Variant:
    """A function's program for one kind of operands, and its backward pass if it has one."""

    def __init__(self, prepared: Prepared, options: Options, recording: Recording) -> None:
        self.name = prepared.name
        self.tape: Tape | None = None
        self.call: Callable[[list[Any]], Any] | None = None
        """None if the function cannot be recorded."""
        try:
            with recording.active():
                results = prepared.function(*options, *recording.operands)
        except NotRecordable:
            recording.steps.clear()
            self.takes = Program(self.name, recording, None).takes
            return
        if recording.tape:
            self.tape = Tape(recording, results)
            self.backward = Prepared(f"{self.name} backward", self.tape.backward)
            results = self.tape.take_results()
        self.program = Program(self.name, recording, results)
        self.takes = self.program.takes
        self.call = self.program.run if self.tape is None else self._with_node

    def _with_node(self, operands: list[Any]) -> Any:
        assert self.tape is not None
        return self.tape.unpack(_Node.apply(self, None, *operands))


class _Node(Function):
    """Its outputs are the function's, and then the kept values that have gradients of their own."""

    @staticmethod
    def forward(ctx: Any, variant: Any, outputs: tuple[Tensor] | None, *operands: Any) -> Any:
        if outputs is None:
            outputs, saved, ctx.sizes = variant.program.run(list(operands))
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
