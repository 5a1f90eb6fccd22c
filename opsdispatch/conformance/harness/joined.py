"""Runs a kernel the way the core does, if its backend joins launches or offloads programs."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from opsdispatch.core.offload.copies import Copies
from opsdispatch.core.offload.schedule import OffloadedProgram
from opsdispatch.core.program import Program
from opsdispatch.core.recording import Recording, Step
from opsdispatch.dispatch.offloads import Destination
from opsdispatch.plugin import Join, Offload, Run


def through_a_program(run: Run, join: Join) -> Run:
    """`run`, recorded on stand-ins for its arguments and then replayed on the real ones."""

    def replay(*args: Any) -> None:
        operands, recording = _recorded(Step(run, args, join=(join, 0)))
        program = Program("conformance", recording, None)
        recording.examples.clear()
        program.run(operands)

    return replay


def through_an_offload(run: Run, op: str, offload: Offload) -> Run:
    """Likewise for a resident kernel. Its outputs go up too, so that their poison is there."""

    def replay(*args: Any) -> None:
        operands, recording = _recorded(Step(run, args, resident_op=op))
        program = OffloadedProgram("conformance", recording, offload, None, None, lambda *_: False)
        recording.examples.clear()
        program.run(operands, Copies(Destination("", "the device", offload, True)), None)

    return replay


def _recorded(step: Step) -> tuple[list[Any], Recording]:
    operands = list(_operands(step.args))
    recording = Recording(operands, is_taping=False, is_watched=False)
    stand_ins = iter(recording.operands)

    def replaced(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return type(value)(replaced(each) for each in value)
        return next(stand_ins) if _varies(value) else value

    recording.steps.append(step._replace(args=replaced(step.args)))
    return operands, recording


def _operands(value: Any) -> Iterator[Any]:
    if isinstance(value, (list, tuple)):
        for each in value:
            yield from _operands(each)
    elif _varies(value):
        yield value


def _varies(value: object) -> bool:
    return isinstance(value, Tensor) or type(value) is int
