"""`Prepared`, through which every call reaches its kernels.

It wraps a function that calls primitives, and records that function as a program once for each
*kind* of call: the options, the operands' dtypes, devices, widths and layouts, and their row counts
to within a power of two. A later call of that kind only tests the guards, allocates and launches.
With gradients the whole program is one autograd node, whose backward pass is prepared in turn.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opsdispatch._compat import modes
from opsdispatch._compat.autograd import Function as AutogradFunction
from opsdispatch._postponed import building_together
from opsdispatch.core import flops, settings
from opsdispatch.core.buffers import Buffer
from opsdispatch.core.program import MISS, Function, Program, bases
from opsdispatch.core.ration import Ration
from opsdispatch.core.recording import Recording
from opsdispatch.core.saved import forms, require_unchanged
from opsdispatch.core.sizes import NotRecordable
from opsdispatch.core.tape import Tape
from opsdispatch.dispatch import selector

Options = tuple[Hashable, ...]

_MAX_VARIANTS = 256  # for one key; the oldest goes first
_PLAIN = (Tensor, torch.nn.Parameter)
_INDICES = (torch.int32, torch.int64)  # an operand of these belongs to a plan

# Recordings are rationed where new kinds keep coming. Reusing a program earns credit.
_FREE_RECORDINGS = 16
_SIGHTINGS = 4  # without credit, a kind is recorded once it has been seen this many times

_variants = selector.Memo()
_sightings = selector.Memo()
_adoptions = selector.Memo()


def picker(places: Sequence[int]) -> Callable[[Any], Any]:
    """As `operator.itemgetter(*places)`, but it gives a sequence for one place or none too."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class _Route:
    """How a call differs from an ordinary eager one."""

    WATCHED = "a mode of torch's sees each operator"
    DIRECT = "the caller has seen to autograd, and knows that the operands are plain"


class Prepared:
    """`function(*options, *operands)`, for hashable options and a list of operands.

    Options are fixed in a program. An operand may change from call to call, and is a tensor, an
    integer or None. The function may check its operands, call primitives, and use the methods that
    a `Buffer` has. If it does anything else, it is not recorded, and runs on the real tensors at
    every call. It also does so under the compiler, a tracer or a `torch.func` transform.

    `unrecorded`, if given, computes the same on real tensors and without gradients. It serves the
    kinds of call that are too rare to be worth recording.
    """

    def __init__(
        self, name: str, function: Callable[..., Any], unrecorded: Callable[..., Any] | None = None
    ) -> None:
        self.name, self.function, self._unrecorded = name, function, unrecorded
        """`name` is for profiles and errors."""
        self.ration = Ration(_FREE_RECORDINGS)

    def __call__(self, options: Options, operands: list[Any]) -> Any:
        """Runs the function. It may empty `operands`, to free each after its last use."""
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
        """Runs the kernels without autograd, and unseen by torch's dispatch modes.

        The caller must know that the tensors are plain: dense, and of no subclass but `Parameter`.
        """
        return self._run(options, operands, False, _Route.DIRECT)

    def with_a_node_each(
        self, options: Options, shared: list[Any], parts: list[tuple[Hashable, list[Any]]]
    ) -> list[list[Tensor]]:
        """Computes several outputs in one program, but gives each an autograd node of its own.

        With one node for all, a loss on one output would reach the parameters of the others.

        Each of `parts` describes one output: its layout, a hashable value that determines its
        steps, and its own operands, whose tensors must be plain. The `shared` operands serve all
        outputs and need no gradient.

        The call is `function(*options, keeps, layouts, *shared, *own_0, *own_1, ...)`, where
        `keeps` says whether a backward pass may follow. The function returns a list for each part:
        the output, and then the tensors that its backward pass needs. This returns those lists.
        """
        if modes.needs_operators():
            return [self.function(*options, False, (at,), *shared, *own)[0] for at, own in parts]
        layouts, operands = tuple([each[0] for each in parts]), shared.copy()
        for _, own in parts:
            operands += own
        if not torch.is_grad_enabled():
            results: list[list[Tensor]] = self((*options, False, layouts), operands)
            return results
        keeps = any(getattr(each, "requires_grad", False) for each in operands[len(shared) :])
        with torch.no_grad():
            found: list[list[Tensor]] = self((*options, keeps, layouts), operands)
        for made, (layout, own) in zip(found, parts, strict=True):
            made[0] = self.adopt(made, (*options, True, (layout,)), shared + own)
        return found

    def adopt(self, made: Sequence[Tensor], options: Options, operands: list[Any]) -> Tensor:
        """Attaches an autograd node to the output `made[0]`, without computing it again.

        `made` was computed without gradients, and must equal what `function(*options, *operands)`
        would return as `[made]`. The node is the one that such a call would have made.

        All that the backward pass needs must be in `made` or `operands`. Those of `made` that it
        saves become outputs of the node too. No guards are tested, so the options alone must
        determine the function's steps.
        """
        needs = tuple(
            [x if x is None else type(x) is not int and x.requires_grad for x in operands]
        )
        if True not in needs:
            return made[0]
        key = self, options, needs
        if (adoption := _adoptions.get(key)) is None:
            _adoptions.keep(key, adoption := _Adoption(self, options, operands))
        out: Tensor = Node.apply(adoption, [*made, *operands], *adoption.inputs(operands))[0]
        return out

    def _is_worth_recording(self, key: Hashable, operands: list[Any]) -> bool:
        if self.ration.spend():
            return True
        kind = hash((key, *[each.shape[1:] for each in operands if type(each) in _PLAIN]))
        count = _sightings.pop(kind, 0) + 1
        if count < _SIGHTINGS:
            _sightings.keep(kind, count)
        return bool(count >= _SIGHTINGS)

    def _run(
        self, options: Options, operands: list[Any], with_grad: bool, route: str | None
    ) -> Any:
        first = operands[0]
        # `scale` is in the key only to keep each list of variants short. The guards decide.
        scale = first.numel().bit_length() if type(first) in _PLAIN else 0
        key = self, options, len(operands), scale, with_grad, route, settings.current()
        known: tuple[Variant, ...] = _variants.get(key, ())
        for variant in known:
            if (results := variant.run(operands)) is not MISS:
                self.ration.credit += 1
                return results
        if route != _Route.DIRECT and not all(map(is_operand, operands)):
            return self.function(*options, *operands)
        with_grad = with_grad and not torch.is_inference_mode_enabled()
        is_watched = route == _Route.WATCHED
        if self._unrecorded is not None and not is_watched:
            has_node = with_grad and any(getattr(each, "requires_grad", False) for each in operands)
            if not (has_node or self._is_worth_recording(key, operands)):
                return self._unrecorded(*options, *operands)
        variant = building_together(partial(self._record, options, operands, with_grad, is_watched))
        _variants.keep(key, (variant, *known[: _MAX_VARIANTS - 1]))
        results = variant.run(operands)
        assert results is not MISS, "a program must take the operands that it was recorded on"
        return results

    def _record(
        self, options: Options, operands: list[Any], with_grad: bool, is_watched: bool
    ) -> "Variant":
        recording = Recording(operands, with_grad, is_watched)
        try:
            return Variant(self, options, recording)
        finally:
            # The recording is in a reference cycle, which would keep the real tensors alive.
            recording.examples.clear()


def is_operand(value: object) -> bool:
    return value is None or type(value) is int or modes.is_plain(value)


class Variant:
    """A function's program for one kind of operands, and its backward pass if it has one."""

    def __init__(self, prepared: Prepared, options: Options, recording: Recording) -> None:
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
        self.program = Program(self.name, recording, results, then)
        self.run = self.program.run

    def _with_node(self, operands: list[Any]) -> Any:
        assert self.tape is not None
        return self.tape.unpack(Node.apply(self, operands, *operands))

    def forward(self, operands: list[Any]) -> Any:
        """Returns the node's outputs, and the tensors and sizes to save for the backward pass."""
        return self.program.unguarded(list(operands))

    def inputs(self, by_operand: list[Any]) -> Any:
        """Given an entry for each operand, picks those of the node's inputs. Here that is all."""
        return by_operand

    exposed = inputs
    """Picks the saved tensors that user code could replace, which must be checked. Here, all."""


class _Adoption:
    """Takes a `Variant`'s place in the node that `Prepared.adopt` makes.

    The results exist already, so it needs only the tape. It selects no kernels and has no guards.
    """

    def __init__(self, prepared: Prepared, options: Options, operands: list[Any]) -> None:
        recording = Recording(operands, True, True)  # fills the tape, and selects no kernels
        recording.examples.clear()
        with recording.active():
            (made,) = prepared.function(*options, *recording.operands)
        self.name, self.tape = prepared.name, Tape(recording, made[0])
        self.backward = Prepared(f"{self.name} backward", self._gradients, self.tape.backward)
        if not prepared.ration.spend():  # new layouts keep coming, and this one may be rare too
            self.backward.ration.credit = 0
        places = {id(each): place for place, each in enumerate([*made, *recording.operands])}
        _, kept, _ = results = self.tape.take_results()
        self._outputs, self._tensors, self._sizes = (
            picker([places[id(each)] for each in kind]) for kind in results
        )
        are_exposed = (each.is_operand and each.dtype not in _INDICES for each in kept)
        self.exposed = picker([place for place, flag in enumerate(are_exposed) if flag])
        needs = (type(each) is Buffer and each.requires_grad for each in recording.operands)
        self.inputs = picker([place for place, is_needed in enumerate(needs) if is_needed])

    def _gradients(self, *operands: Any) -> Any:
        """The backward pass, with the gradients kept out of `host_cache`.

        Autograd adds up the gradients from the several outputs' nodes. It does so in place only if
        nothing else holds the memory, and the cache would.
        """
        grads = self.tape.backward(*operands)
        for each in bases(grads):
            each.is_cached = False
        return grads

    def forward(self, values: list[Any]) -> Any:
        return tuple(self._outputs(values)), self._tensors(values), self._sizes(values)


class Node(AutogradFunction):
    """The autograd node of a whole program.

    Its outputs are the function's results, followed by the saved intermediate values that need
    gradients. Second derivatives flow back through those.
    """

    @staticmethod
    def forward(ctx: Any, variant: Any, values: list[Any], *inputs: Any) -> Any:
        outputs, saved, ctx.sizes = variant.forward(values)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        ctx.variant, ctx.compared = variant, list if modes.may_be_recomputed() else variant.exposed
        ctx.forms, ctx.resident = forms(ctx.compared(saved)), None
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        variant = ctx.variant
        operands = [*grads, *ctx.saved_tensors]
        require_unchanged(variant.name, ctx.compared(operands[len(grads) :]), ctx.forms)
        operands += ctx.sizes
        if ctx.resident is not None:  # the forward pass was offloaded
            found = ctx.resident.backward(variant, operands, len(grads))
            if found is not None:
                return None, None, *variant.inputs(found)
        if torch.is_grad_enabled() or not variant.tape.is_recordable:
            return None, None, *variant.inputs(variant.tape.backward(*operands))
        if not torch.compiler.is_compiling():
            ctx.maybe_clear_saved_tensors()  # so that the program can free each after its last use
        return None, None, *variant.inputs(variant.backward((), operands))
