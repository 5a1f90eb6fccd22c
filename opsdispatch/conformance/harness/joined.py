"""Runs a kernel the way the core does, if its backend joins launches."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from opsdispatch.core.program import Program
from opsdispatch.core.recording import Recording, Step
from opsdispatch.plugin import Join, Run


def through_a_program(run: Run, join: Join) -> Run:
    """`run`, recorded on stand-ins for its arguments and then replayed on the real ones."""

    def replay(*args: Any) -> None:
        operands = list(_operands(args))
        recording = Recording(operands, is_taping=False, is_watched=False)
        stand_ins = iter(recording.operands)

        def replaced(value: Any) -> Any:
            if isinstance(value, (list, tuple)):
                return type(value)(replaced(each) for each in value)
            return next(stand_ins) if _varies(value) else value

        recording.steps.append(Step(run, tuple(map(replaced, args)), join=(join, 0)))
        program = Program("conformance", recording, None)
        recording.examples.clear()
        program.run(operands)

    return replay


def _operands(value: Any) -> Iterator[Any]:
    if isinstance(value, (list, tuple)):
        for each in value:
            yield from _operands(each)
    elif _varies(value):
        yield value


def _varies(value: object) -> bool:
    return isinstance(value, Tensor) or type(value) is int
