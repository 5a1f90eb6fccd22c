"""What a case is, and what it runs on."""

import abc
import zlib
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from opsdispatch.dispatch.selector import as_posed_to
from opsdispatch.dispatch.sizes import sizes_of_class
from opsdispatch.plugin import Device, Kernel, Offload, Problem, Run


class Mismatch(AssertionError):
    """A kernel broke its contract. The message says where and by how much."""


@dataclass(frozen=True, kw_only=True)
class Target:
    """One kernel on one of its backend's devices, given tensors of one kind."""

    backend: str
    kernel: Kernel
    device: Device
    torch_device: torch.device
    dtype: torch.dtype
    tf32: bool = False
    offload: Offload | None = None
    """What runs the kernel, if that is a resident one."""

    @property
    def op(self) -> str:
        return self.kernel.op

    def problem(
        self,
        *,
        k: int = 0,
        n: int = 0,
        heads: int = 1,
        rows: int = 0,
        segments: int = 0,
        flags: Iterable[str] = (),
    ) -> Problem:
        """The problem that the core would pose for a call of these exact sizes.

        It lacks the flags of any extension that the kernel does not list.
        """
        problem = Problem(
            op=self.op,
            device=self.torch_device,
            dtype=self.dtype,
            k=k,
            n=n,
            heads=heads,
            **sizes_of_class(self.op, rows, segments),
            flags=frozenset([*flags, "tf32"] if self.tf32 else flags),
        )
        return as_posed_to(self.kernel, problem)

    def __str__(self) -> str:
        precision = "tf32" if self.tf32 else str(self.dtype).removeprefix("torch.")
        kernel = f"{self.backend}:{self.device.index}/{self.kernel.name}"
        return f"{kernel}-{self.op}-{precision}-{self.torch_device}"


@dataclass(frozen=True)
class Case(abc.ABC):
    """One call of a primitive. Its name is unique within the primitive, and seeds its data."""

    name: str

    def generator(self) -> torch.Generator:
        """On the host, so that every device gets the same data."""
        return torch.Generator("cpu").manual_seed(zlib.crc32(self.name.encode()))

    @abc.abstractmethod
    def problem(self, target: Target) -> Problem:
        """What the kernel is asked about and built for."""

    @abc.abstractmethod
    def check(self, run: Run, target: Target) -> None:
        """Calls the built kernel, and raises `Mismatch` if it is wrong."""
