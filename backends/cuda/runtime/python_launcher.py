"""What `launcher.c` does, for an installation that had no compiler. That file has the format."""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

DRIVER = struct.Struct("6Q")
LAUNCH = struct.Struct("8q")
TENSOR_MAP = struct.Struct("10q")
PATCH = struct.Struct("5q")

_CONFIG = struct.Struct("7I4x2QI4x")  # a CUlaunchConfig
_INVALID_VALUE, _SWIZZLE_128B, _PROMOTION_256B = 1, 3, 3
_MAP_BYTES, _MAP_ALIGNMENT = 128, 64

_Pointer = ctypes.c_void_p


@functools.lru_cache(maxsize=64)
def _functions(driver: bytes) -> list[Any]:
    context, *addresses = DRIVER.unpack(driver)
    return [context, *(ctypes.CFUNCTYPE(ctypes.c_int)(each) for each in addresses)]


def launch(
    driver: bytes,
    template: bytes,
    patches: bytes,
    get_stream: Callable[[int], int],
    device: int,
    fail: Callable[[int, int], None],
    *numbers: int,
) -> None:
    batch = ctypes.create_string_buffer(template, len(template))
    for number, offset, size, least, most in PATCH.iter_unpack(patches):
        if not least <= (value := numbers[number]) <= most:
            raise OverflowError(f"{value} is too large for a kernel")
        struct.pack_into(f"{size}s", batch, offset, value.to_bytes(8, "little", signed=True))
    context, get_context, push_context, pop_context, *calls = _functions(driver)
    current, stream = _Pointer(), get_stream(device)
    pushes = get_context(ctypes.byref(current)) or current.value != context
    if pushes and (status := push_context(_Pointer(context))):
        return fail(status, 0)
    try:
        offset = done = 0
        while offset < len(template):
            if status := _launch_one(*calls, batch, offset, stream):  # type: ignore[call-arg]
                return fail(status, done)
            *_, argument_bytes, maps = LAUNCH.unpack_from(batch, offset)
            offset, done = offset + LAUNCH.size + argument_bytes + maps * TENSOR_MAP.size, done + 1
    finally:
        if pushes:
            pop_context(ctypes.byref(current))


def _launch_one(launch_kernel: Any, encode_map: Any, batch: Any, offset: int, stream: int) -> int:
    function, blocks, depth, threads, shared, attribute, size, maps = LAUNCH.unpack_from(
        batch, offset
    )
    if not 0 < blocks < 2**31:
        return _INVALID_VALUE if blocks else 0
    argument = ctypes.addressof(batch) + offset + LAUNCH.size
    for place in range(maps):
        fields = TENSOR_MAP.unpack_from(
            batch, offset + LAUNCH.size + size + place * TENSOR_MAP.size
        )
        if status := _encode(encode_map, argument, *fields):
            return status
    setting = (ctypes.c_int64 * 9)(attribute, 1)  # a CUlaunchAttribute
    shape = blocks, depth, 1, threads, 1, 1, shared
    config = _CONFIG.pack(*shape, stream, ctypes.addressof(setting), attribute != 0)
    return int(launch_kernel(config, _Pointer(function), (_Pointer * 1)(argument), None))


def _encode(encode_map: Any, argument: int, field: int, kind: int, address: int, *rest: int) -> int:
    sizes, strides, box = rest[:3], rest[3:5], rest[5:]
    if 0 in sizes:  # it is never read
        return 0
    room = ctypes.create_string_buffer(_MAP_BYTES + _MAP_ALIGNMENT)
    encoded = ctypes.addressof(room) + -ctypes.addressof(room) % _MAP_ALIGNMENT
    status = encode_map(
        *(_Pointer(encoded), kind, 3, _Pointer(address)),
        *((ctypes.c_uint64 * 3)(*sizes), (ctypes.c_uint64 * 2)(*strides)),
        *((ctypes.c_uint32 * 3)(*box, 1), (ctypes.c_uint32 * 3)(1, 1, 1)),
        *(0, _SWIZZLE_128B, _PROMOTION_256B, 0),
    )
    ctypes.memmove(argument + field, encoded, _MAP_BYTES)
    return int(status)
