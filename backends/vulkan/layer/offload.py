"""The backend's `Offload`: what the core asks of one GPU to keep a layer on it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from opsdispatch.backends.vulkan.layer import rates
from opsdispatch.backends.vulkan.layer.builder import Builder
from opsdispatch.backends.vulkan.layer.program import Program
from opsdispatch.backends.vulkan.runtime import devices
from opsdispatch.plugin import Device, Run

if TYPE_CHECKING:
    from opsdispatch.backends.vulkan.runtime.gpu import Gpu
    from opsdispatch.backends.vulkan.runtime.resident import Copy


class Offload:
    """`runtime.resident` is imported late, since it opens the Vulkan loader."""

    def __init__(self, device: Device) -> None:
        self.device = device

    def record(
        self,
        calls: Sequence[tuple[Run, tuple[Any, ...]]],
        inputs: Sequence[Any],
        results: Sequence[Sequence[Any]],
    ) -> tuple[Program, Sequence[Any]]:
        builder = Builder()
        for run, args in calls:
            run(builder, *args)
        return Program(builder, inputs, results), builder.numbers

    def is_worth_it(
        self, programs: Sequence[tuple[Program, Sequence[int]]], up: int, down: int, trains: bool
    ) -> bool:
        return rates.is_worth_it(self.device.index, programs, up, down, trains)

    def run(
        self, program: Program, numbers: Sequence[int], inputs: Sequence["Copy"]
    ) -> list["Copy"]:
        with devices.streaming(self.device.index) as stream:
            if _are_on(stream.gpu, inputs):
                return program.run(stream, numbers, inputs)
        raise self._lost()

    def upload(self, tensors: Sequence[Tensor]) -> list["Copy"]:
        from opsdispatch.backends.vulkan.runtime import resident

        with devices.using(self.device.index) as gpu:
            copies = resident.allocate(gpu, [each.nbytes for each in tensors])
            resident.transfer(gpu, copies, tensors, goes_up=True)
        return copies

    def download(self, copies: Sequence["Copy"], tensors: Sequence[Tensor]) -> None:
        from opsdispatch.backends.vulkan.runtime import resident

        with devices.using(self.device.index) as gpu:
            if _are_on(gpu, copies):
                return resident.transfer(gpu, copies, tensors, goes_up=False)
        raise self._lost()

    def holds(self, copy: "Copy") -> bool:
        return devices.is_open(copy.block.gpu)

    def _lost(self) -> RuntimeError:
        """It is raised once the device is let go of, since an error before that closes it."""
        return RuntimeError(
            f"{self.device.name} was lost or interrupted in the middle of this layer; "
            "the next call will find it open afresh"
        )


def _are_on(gpu: "Gpu", copies: Sequence["Copy"]) -> bool:
    """Another thread's call may have closed the device since the core last asked."""
    return all(each.block.gpu is gpu for each in copies)
