"""Declares a primitive once, for eager code, for programs and for torch's compiler."""

import operator
from collections.abc import Callable
from typing import Any

from opsdispatch._compat import modes
from opsdispatch.core import flops as flop_counts
from opsdispatch.core.buffers import Buffer
from opsdispatch.core.operator import Derivatives, Operator
from opsdispatch.core.prepared import Options, Prepared


def _picker(places: list[int]) -> Callable[[tuple[Any, ...]], Any]:
    """A quick way to take those entries of a tuple, as a tuple however few they are."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class Primitive:
    """The operator `opsdispatch::<schema>`, which may be called on tensors or on `Buffer`s.

    Args:
        schema: a list of tensors may be the first argument, and `derivatives` gets its entries as
            so many arguments.
        body: takes buffers. It checks them, selects a kernel, makes the outputs and launches.
        shapes: takes the same arguments, and only makes the outputs.
        flops: takes them too, and counts the multiplications and additions.
    """

    def __init__(
        self,
        schema: str,
        body: Callable[..., Any],
        shapes: Callable[..., Any],
        derivatives: Derivatives | None = None,
        *,
        flops: Callable[..., int] | None = None,
    ) -> None:
        self._body, self._shapes, self._derivatives = body, shapes, derivatives
        self._operator = Operator(schema, self._run, shapes, derivatives)
        self._takes_list = self._operator.types[0] == "Tensor[]"
        varies = [kind.startswith(("Tensor", "SymInt")) for kind in self._operator.types]
        self._operand_places = [place for place, flag in enumerate(varies) if flag]
        self._option_places = [place for place, flag in enumerate(varies) if not flag]
        self._options, self._operands = _picker(self._option_places), _picker(self._operand_places)
        self.prepared = Prepared(self._operator.name, self._call_with_options_first)
        if flops is not None:
            flop_counts.register(self._operator.packet, flops)

    def __call__(self, *args: Any) -> Any:
        if type(args[0][0] if self._takes_list else args[0]) is Buffer:
            return self._record(args)
        if modes.needs_operators():
            return self._operator(*args)
        return self.prepared(*self.split(args))

    def split(self, args: tuple[Any, ...]) -> tuple[Options, list[Any]]:
        """The arguments as `prepared` takes them."""
        options, operands = self._options(args), list(self._operands(args))
        return options, [*operands[0], *operands[1:]] if self._takes_list else operands

    def _call_with_options_first(self, *given: Any) -> Any:
        options, operands = given[: len(self._option_places)], given[len(self._option_places) :]
        if self._takes_list:
            length = len(operands) - len(self._operand_places) + 1
            operands = list(operands[:length]), *operands[length:]
        by_place = dict(
            zip(self._option_places + self._operand_places, options + operands, strict=True)
        )
        args = tuple(by_place[place] for place in range(len(by_place)))
        if type(given[len(options)]) is Buffer:
            return self._record(args)
        return self._operator(*args)

    def _record(self, args: tuple[Any, ...]) -> Any:
        flat = (*args[0], *args[1:]) if self._takes_list else args
        recording = flat[0].recording
        with recording.below_autograd():
            if recording.is_watched:
                out = recording.compute(self._shapes(*args), self._operator, *args)
            else:
                out = self._body(*args)
        if self._derivatives is not None:
            recording.note(self._derivatives, flat, [out] if type(out) is Buffer else out)
        return out

    def _run(self, *args: Any) -> Any:
        """The operator's kernel."""
        return self.prepared.directly(*self.split(args))
