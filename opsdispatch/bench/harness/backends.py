"""Which backends are here to be measured, and on which tensors."""

from collections.abc import Sequence

import torch

from opsdispatch.dispatch.registry import kernels_for, registry
from opsdispatch.dispatch.request import parse
from opsdispatch.plugin import Unavailable

BUILT_IN = "cuda", "cpu", "vulkan"


def takes(request: str, device: torch.device) -> bool:
    """Whether the request's first backend is meant for tensors on this device."""
    backend = registry().backends.get(parse(request)[0].backend)
    return backend is None or backend.device_types is None or device.type in backend.device_types


def present(device: torch.device) -> list[str]:
    """The backends that run such tensors on real hardware."""
    names = []
    for name, backend in registry().backends.items():
        if takes(name, device):
            found = registry().devices(backend)
            if not isinstance(found, Unavailable) and any(
                "software" not in each.features for each in found
            ):
                names.append(name)
    return names


def kernels(device: torch.device, op: str) -> list[str]:
    """A request for each kernel that those backends have for the op."""
    every = (
        f"{name}/{kernel.name}"
        for name in present(device)
        for kernel in kernels_for(registry().backends[name], op)
    )
    return list(dict.fromkeys(every))


def plugins(device: torch.device) -> list[str]:
    return [name for name in present(device) if name not in (*BUILT_IN, "reference")]


def requests(device: torch.device, asked: Sequence[str]) -> list[str | None]:
    """The main request first. None is what a program gets that names no backend."""
    if asked:
        return [request for request in asked if takes(request, device)]
    built_in = [name for name in present(device) if name in BUILT_IN]
    return [None, *built_in] if len(built_in) > 1 else [None]
