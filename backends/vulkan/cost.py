"""When `auto` should leave host tensors to the CPU."""

from collections.abc import Iterator

from opsdispatch.plugin import Device, Problem


def product_should_not(tier: str, problem: Problem, device: Device) -> Iterator[str]:
    yield "is slower than the CPU once the transfers are counted"


def sum_should_not(problem: Problem, device: Device) -> Iterator[str]:
    yield "moving the rows takes longer than adding them on the CPU"
