"""A prepared function that a backend may run whole, with its backward pass on the same device."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsdispatch._compat import modes
from opsdispatch.core import settings
from opsdispatch.core.buffers import Buffer
from opsdispatch.core.offload.copies import Copies, Held, forget_plans, key_of
from opsdispatch.core.offload.schedule import NotWorthIt, OffloadedProgram
from opsdispatch.core.offload.weighing import Weighing
from opsdispatch.core.prepared import Node, Options, Prepared, is_operand
from opsdispatch.core.program import MISS, Program
from opsdispatch.core.recording import Recording
from opsdispatch.core.sizes import NotRecordable
from opsdispatch.core.tape import Tape
from opsdispatch.dispatch import selector
from opsdispatch.dispatch.offloads import Destination, destination_of

_MAX_VARIANTS = 32  # for one key; the oldest goes first
_CALLS_AFTER_FAILURE = 64  # calls that avoid the device after its memory has run out

_variants = selector.Memo()


class _Refused(Exception):
    """The call cannot be offloaded."""


class _Function(NamedTuple):
    name: str
    call: Callable[..., Any]
    is_of_plan: Callable[[int, Buffer], bool]
    shown: Callable[[Any], Any]
    """Picks the results that the caller will read, which must be downloaded."""


class Offloadable(Prepared):
    """A `Prepared` function that a backend may run on its device from the first step to the last.

    Args:
        request: the place of the requested backend among the options.
        plan: the places of the operands that nothing ever writes to, whose copies may stay on the
            device between calls. Integer tensors always count as such.
        has_parts: whether it is called through `with_a_node_each`.
    """

    def __init__(
        self, *args: Any, request: int = 0, plan: range = range(0), has_parts: bool = False
    ) -> None:
        super().__init__(*args)
        self._request, self._plan, self._has_parts = request, plan, has_parts
        self._weighing = Weighing()

    def _run(
        self, options: Options, operands: list[Any], with_grad: bool, route: str | None
    ) -> Any:
        if route is None and getattr(operands[0], "is_cpu", False):
            destination = destination_of(str(options[self._request]))
            if destination is not None:
                attempt = self._offloaded if destination.is_named else self._offloaded_if_worth_it
                if (results := attempt(destination, options, operands, with_grad)) is not None:
                    operands.clear()
                    return results
        return super()._run(options, operands, with_grad, route)

    def _offloaded_if_worth_it(
        self, destination: Destination, options: Options, operands: list[Any], with_grad: bool
    ) -> Any:
        if (call := self._weighing.undecided((options, with_grad), operands)) is None:
            return None
        try:
            return self._offloaded(destination, options, operands, with_grad)
        except NotWorthIt:
            call.note_declined()
            return None

    def _offloaded(
        self, destination: Destination, options: Options, operands: list[Any], with_grad: bool
    ) -> Any:
        function = _Function(
            self.name,
            partial(self.function, *options),
            lambda place, x: place in self._plan or not x.is_floating_point(),
            (lambda parts: [made[0] for made in parts]) if self._has_parts else _all,
        )
        copies, with_grad = Copies(destination), with_grad and not torch.is_inference_mode_enabled()
        trains = bool(self._has_parts and options[-2])  # `keeps` of `with_a_node_each`
        how = _How(with_grad, None if destination.is_named else trains, self._weighing.ration.spend)
        variant, results = _attempt((self, options), function, operands, copies, how)
        if variant is None:
            return None
        if modes.may_be_recomputed():  # saved-tensor hooks may read the values
            copies.fetch()
        of_plan = operands[self._plan.start : self._plan.stop]
        copies.plan = {key_of(each) for each in of_plan if isinstance(each, Tensor)}
        if self._has_parts:
            return [_Made(made, copies) for made in results]
        if variant.tape is None:
            return results
        outputs = Node.apply(variant, results, *operands)
        _attach(outputs, copies)
        return variant.tape.unpack(outputs)

    def adopt(self, made: Sequence[Tensor], options: Options, operands: list[Any]) -> Tensor:
        out = super().adopt(made, options, operands)
        if type(made) is _Made:
            _attach([out], made.copies)
        return out


def _all(results: Any) -> Any:
    return results


class _Made(list[Tensor]):
    """One part's results, of which all but the first may be hollow."""

    def __init__(self, made: Sequence[Tensor], copies: Copies) -> None:
        super().__init__(made)
        self.copies = copies


class _How(NamedTuple):
    with_grad: bool
    trains: bool | None
    """Whether a backward pass may follow, for `is_worth_it`. None offloads without asking that."""
    may_record: Callable[[], bool]
    """Rations the recordings. It is asked only if `trains` is not None."""


class _Variant:
    """As `prepared.Variant`, but the program runs before the node is made."""

    def __init__(self, function: _Function, recording: Recording, destination: Destination) -> None:
        self.name, self.wait = function.name, 0
        self.tape: Tape | None = None
        try:
            with recording.active(), selector.preferring_resident(destination.request):
                results = function.call(*recording.operands)
        except NotRecordable:
            recording.steps.clear()
        if not any(step.resident_op for step in recording.steps):
            recording.steps.clear()
            guards = Program(self.name, recording, None, _refuse)
            self.run: Callable[..., Any] = lambda operands, *_: guards.run(operands)
            return
        shown = function.shown(results)
        if recording.tape:
            self.tape = Tape(recording, results)
            self.backward = Prepared(f"{self.name} backward", self.tape.backward)
            results = self.tape.take_results()
        self.run = OffloadedProgram(
            self.name, recording, destination.offload, results, shown, function.is_of_plan
        ).run

    forward = inputs = exposed = staticmethod(_all)


def _refuse(operands: list[Any]) -> Any:
    raise _Refused


def _attempt(
    key: Hashable, function: _Function, operands: list[Any], copies: Copies, how: _How
) -> tuple[_Variant | None, Any]:
    """The variant and its results, or two Nones if the call is not offloaded."""
    key = key, copies.destination.request, len(operands), how.with_grad, settings.current()
    known: tuple[_Variant, ...] = _variants.get(key, ())
    try:
        for variant in known:
            if (results := _run(variant, operands, copies, how)) is not MISS:
                return variant, results
        if not all(map(is_operand, operands)) or (how.trains is not None and not how.may_record()):
            return None, None
        recording = Recording(operands, how.with_grad, False)
        try:
            variant = _Variant(function, recording, copies.destination)
        finally:
            recording.examples.clear()
        _variants.keep(key, (variant, *known[: _MAX_VARIANTS - 1]))
        results = _run(variant, operands, copies, how)
        assert results is not MISS, "a program must take the operands that it was recorded on"
        return variant, results
    except _Refused:
        return None, None


def _run(variant: _Variant, operands: list[Any], copies: Copies, how: _How) -> Any:
    if variant.wait:
        variant.wait -= 1
        raise _Refused
    trains = None if how.trains is None else how.trains or variant.tape is not None
    try:
        with torch.no_grad():
            return variant.run(operands, copies, trains)
    except torch.OutOfMemoryError:
        variant.wait = _CALLS_AFTER_FAILURE
        forget_plans()
        raise _Refused from None


def _attach(outputs: Sequence[Tensor], copies: Copies) -> None:
    """Gives the outputs' autograd node the device's copies of the tensors that it has saved."""
    node: Any = next((each.grad_fn for each in outputs if each.grad_fn is not None), None)
    if node is not None:
        saved = [] if modes.may_be_recomputed() else node.saved_tensors
        held = copies.held_for(saved)
        plan = [place for place, x in enumerate(saved) if key_of(x) in copies.plan]
        node.resident = _Resident(copies.destination, held, frozenset(plan))


@dataclass
class _Resident:
    """An autograd node's copies on a device, freed with the node or by its last backward pass."""

    destination: Destination
    held: list[Held | None] | None
    """None once a backward pass has taken it, even if that was cut short."""
    plan: frozenset[int]
    """The places of the saved tensors that nothing ever writes to."""

    def backward(self, variant: Any, operands: list[Any], first_saved: int) -> Any:
        """Runs the backward pass on the device, and returns the gradients.

        If it cannot, it downloads the saved tensors and returns None, and the host runs the pass.
        """
        if torch.compiler.is_compiling():  # not a decorator, which would import the compiler
            eager = torch.compiler.disable(_Resident.backward)
            return eager(self, variant, operands, first_saved)
        if self.held is None:
            raise RuntimeError(
                f"{variant.name}: an earlier backward pass has freed what this one needs from "
                f"{self.destination.name}; run the forward pass again, or pass retain_graph=True"
            )
        tape, saved, copies = variant.tape, operands[first_saved:], Copies(self.destination)
        copies.take_back(saved, self.held, variant.name)
        if not modes.keeps_autograd_graph():
            self.held = None
        is_plain = not (torch.is_grad_enabled() or modes.needs_operators() or modes.is_watched())
        if is_plain and tape.is_recordable:
            function = _Function(
                f"{variant.name} backward",
                tape.backward,
                lambda place, x: place - first_saved in self.plan or not x.is_floating_point(),
                _all,
            )
            how = _How(False, None, bool)
            ran, found = _attempt((tape, self.plan), function, operands, copies, how)
            if ran is not None:
                return found
        copies.fetch([each for each in saved if isinstance(each, Tensor)])
        return None
