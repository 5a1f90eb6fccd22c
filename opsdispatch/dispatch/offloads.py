"""Finds the device that a request lets whole layers be offloaded to."""

from typing import NamedTuple

from opsdispatch.dispatch import selector
from opsdispatch.dispatch.registry import registry
from opsdispatch.dispatch.request import AUTO, Entry, parse
from opsdispatch.plugin import Backend, Device, Offload, Unavailable

_found = selector.Memo()
_offloads = selector.Memo()


class Destination(NamedTuple):
    request: str
    """It names the backend, the device, and the kernel if the user did."""
    name: str
    offload: Offload
    is_named: bool
    """If not, a layer goes there only where that is worth it."""


def destination_of(request: str) -> Destination | None:
    """Only the request's first entry counts, and `auto` takes the first device that is real."""
    request = request or selector.default_request()
    if request not in _found:
        _found.keep(request, _find(parse(request)[0]))
    found: Destination | None = _found.get(request)
    return found


def _find(entry: Entry) -> Destination | None:
    known, is_named = registry(), entry.backend != AUTO
    for backend in known.backends.values():
        if backend.offload is None or (is_named and backend.name != entry.backend):
            continue
        if entry.kernel not in (None, *[each.name for each in backend.kernels if each.resident]):
            continue
        devices = known.devices(backend)
        for device in () if isinstance(devices, Unavailable) else devices:
            is_soft = "software" in device.features
            if entry.device in (None, device.index) and (is_named or not is_soft):
                request = f"{backend.name}:{device.index}" + f"/{entry.kernel}" * bool(entry.kernel)
                return Destination(request, device.name, _offload_of(backend, device), is_named)
    return None


def _offload_of(backend: Backend, device: Device) -> Offload:
    """One for each device, so that all requests share what it holds."""
    assert backend.offload is not None
    if (key := (backend.name, device.index)) not in _offloads:
        _offloads.keep(key, backend.offload(device))
    found: Offload = _offloads[key]
    return found
