"""Compiles one variant of one kernel source with NVRTC, or finds it in the cache."""

import functools
import hashlib
import logging
import os
import re
import threading
from pathlib import Path
from typing import Any, NamedTuple

from opsdispatch.backends.cuda.runtime import cache
from opsdispatch.backends.cuda.runtime.structs import Struct
from opsdispatch.backends.cuda.runtime.toolchain import toolchain
from opsdispatch.plugin import Unavailable

_KERNELS = Path(__file__).parents[1] / "kernels"
_OWN_INCLUDE = re.compile(rb'^#include "(.+)"', re.MULTILINE)
_SECONDS_BEFORE_NOTICE = 1.0

_log = logging.getLogger("opsdispatch")


class Source:
    """A file of `kernels/`, and the struct that each of its kernels takes."""

    def __init__(self, path: str, /, **kernels: Struct) -> None:
        self.path, self.kernels = path, kernels

    def variant(self, **macros: object) -> "Variant":
        return Variant(self, tuple(macros.items()))

    def assertions(self) -> str:
        """C++ that compiles only if the kernels take what Python will give them."""
        lines = ['#include "signatures.cuh"']
        for name, argument in self.kernels.items():
            takes = f"Matches<decltype(&{name}), void (*)({argument.name})>::value"
            lines += [f'static_assert({takes}, "the argument of {name}");', *argument.assertions()]
        return "\n" + "\n".join(dict.fromkeys(lines)) + "\n"


class Variant(NamedTuple):
    """A source and the macros to compile it with."""

    source: Source
    macros: tuple[tuple[str, object], ...] = ()
    architecture_suffix: str = ""
    """Is "a" for code that uses instructions which later architectures lack."""


@functools.lru_cache(maxsize=256)
def _digest(source: str) -> str:
    """Of a file and all that it includes from `kernels/`."""
    text = (_KERNELS / source).read_bytes()
    included = [_digest(name.decode()) for name in _OWN_INCLUDE.findall(text)]
    return hashlib.sha256(text + "".join(included).encode()).hexdigest()


def architecture_for(major: int, minor: int) -> str:
    """A GPU may be newer than NVRTC, and runs the code of any earlier one of its major version."""
    known = _checked(toolchain().nvrtc.nvrtcGetSupportedArchs())
    fitting = [each for each in known if 10 * major <= each <= 10 * major + minor]
    if not fitting:
        raise Unavailable(
            f"NVRTC compiles for sm_{min(known)} to sm_{max(known)}, not sm_{major}{minor}"
        )
    return f"sm_{max(fitting)}"


def compile_variant(variant: Variant, architecture: str) -> bytes:
    """The machine code for an architecture such as `sm_90`."""
    flags = [f"-arch={architecture}", "-std=c++17", "-default-device", "-DNDEBUG"]
    flags += [f"-D{name}={value}" for name, value in variant.macros]
    path, assertions = variant.source.path, variant.source.assertions()
    identity = repr((path, flags, _digest(path), assertions, toolchain().versions))
    key = f"{Path(path).stem}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    if code := cache.load(key):
        return code
    notice = threading.Timer(
        _SECONDS_BEFORE_NOTICE,
        _log.warning,
        ["opsdispatch: compiling a variant of %s; later runs reuse it", path],
    )
    notice.start()
    try:
        code = _run_nvrtc(path, flags, assertions)
    finally:
        notice.cancel()
    cache.store(key, code)
    return code


def _run_nvrtc(source: str, flags: list[str], assertions: str = "") -> bytes:
    nvrtc = toolchain().nvrtc
    includes = [f"-I{folder}" for folder in (_KERNELS, *toolchain().includes)]
    options = [os.fsencode(option) for option in flags + includes]
    text = (_KERNELS / source).read_bytes() + assertions.encode()
    program = _checked(nvrtc.nvrtcCreateProgram(text, source.encode(), 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            message = log.decode(errors="replace").strip("\0\n ")
            raise _error(status, f" for {source}: {message}")
        code = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, code))
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise _error(result[0])
    return result[-1]


def _error(status: Any, detail: str = "") -> Exception:
    """A lack of memory passes, whereas `Unavailable` rules the kernel out for good."""
    kind = MemoryError if status.name == "NVRTC_ERROR_OUT_OF_MEMORY" else Unavailable
    return kind(f"NVRTC gave {status.name}{detail}")
