"""Optional primitives: a backend's single kernel for what the core could also compose."""

from typing import Any

from opsdispatch.dispatch.request import AUTO, BackendError
from opsdispatch.dispatch.selector import Choice, select


def select_beside(basic: Choice, op: str, *problem: Any) -> Choice | None:
    """The kernel for `op` where a basic primitive runs, or None if the caller is to compose it.

    It is on that backend and device, and bound by what the request said of kernels. `problem` is
    the rest of `select`'s arguments.
    """
    named = f"/{basic.entry.kernel}" if basic.entry.kernel else ""
    try:
        choice = select(f"{basic.backend}:{basic.device_index}{named}", op, *problem)
    except BackendError:
        return None
    return None if choice.is_doubted and basic.entry.backend == AUTO else choice
