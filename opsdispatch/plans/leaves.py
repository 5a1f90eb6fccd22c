"""The tensors of a plan as a pytree map sees them."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from opsdispatch._compat.modes import has_values, is_traced
from opsdispatch._compat.tensors import counts_writes, version
from opsdispatch.plans.checks import fit_for_training, is_capturing


class Leaves:
    """Tensors that other code holds too, and may have cut, replaced or written to.

    A plan that has leaves follows them, but kernels index only with its own checked copies.
    """

    __slots__ = ("_versions", "tensors")

    def __init__(self, tensors: Iterable[Any]) -> None:
        self.tensors = list(tensors)
        self._versions: list[int] | None = None

    def are_checked(self) -> bool:
        """Whether they hold what the plan's copies do. A traced program cannot know that."""
        if is_traced() or self._versions is None:
            return False
        return self._versions == [version(each) for each in self.tensors]

    def once_checked(self) -> "Leaves | None":
        """What a plan keeps that has just copied them: nothing, if a write would go unseen."""
        if not all(map(counts_writes, self.tensors)):
            return None
        self._versions = [version(each) for each in self.tensors]
        return self


def leaves_for(*own: Tensor) -> Leaves:
    """Leaves for a plan that has none yet. Under a tracer they are its own tensors."""
    if not is_lasting(own[0]):
        return Leaves(own)
    with fit_for_training():
        leaves = Leaves(each.clone() for each in own)
    return leaves.once_checked() or leaves


def is_lasting(tensor: Tensor) -> bool:
    """Whether what is computed from it now may be kept: no tracer or CUDA graph owns that."""
    return has_values(tensor) and not is_capturing(tensor)
