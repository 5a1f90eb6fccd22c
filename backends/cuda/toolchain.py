"""Finds NVRTC, and the headers that pip installed."""

import functools
import importlib
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from opsdispatch.plugin import Unavailable

# For each major version of CUDA: a distribution, its include folder, and a header in it.
_CUTLASS = ("nvidia-cutlass", "cutlass_library/source/include", "cutlass/cutlass.h")
_HEADERS = {
    13: [
        _CUTLASS,
        ("nvidia-cuda-runtime", "nvidia/cu13/include", "cuda_fp16.h"),
        ("nvidia-cuda-crt", "nvidia/cu13/include", "crt/host_defines.h"),
        ("nvidia-cuda-cccl", "nvidia/cu13/include", "nv/target"),
        ("nvidia-cuda-cccl", "nvidia/cu13/include/cccl", "cuda/std/cstdint"),
    ],
    12: [
        _CUTLASS,
        ("nvidia-cuda-runtime-cu12", "nvidia/cuda_runtime/include", "cuda_fp16.h"),
        ("nvidia-cuda-nvcc-cu12", "nvidia/cuda_nvcc/include", "crt/host_defines.h"),
        ("nvidia-cuda-cccl-cu12", "nvidia/cuda_cccl/include", "cuda/std/cstdint"),
    ],
}


@dataclass(frozen=True)
class Toolchain:
    nvrtc: Any
    includes: tuple[Path, ...]
    versions: tuple[str, ...]
    """Of everything above, for the cache's keys."""


def _missing(reason: str) -> Unavailable:
    extra = "cuda12" if (torch.version.cuda or "").startswith("12.") else "cuda"
    return Unavailable(reason, remedy=f"run: pip install 'opsdispatch[{extra}]'")


@functools.cache
def toolchain() -> Toolchain:
    """Needs no GPU. Raises `Unavailable` if a part is missing."""
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
    except ImportError as error:
        raise _missing(f"cuda-bindings cannot be imported ({error})") from error
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except Exception as error:  # the type depends on the version of cuda-bindings
        raise _missing(f"NVRTC cannot be loaded ({str(error).splitlines()[0]})") from error
    if major not in _HEADERS:
        raise Unavailable(f"NVRTC is version {major}.{minor}, and the kernels need 12 or 13")
    includes: dict[Path, None] = {}
    versions = [f"nvrtc {major}.{minor}"]
    for name, folder, header in _HEADERS[major]:
        try:
            distribution = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            raise _missing(f"{name} is not installed") from None
        path = Path(str(distribution.locate_file(folder)))
        if not (path / header).is_file():
            raise _missing(f"{name} {distribution.version} has no {header}")
        includes[path] = None
        versions.append(f"{name} {distribution.version}")
    return Toolchain(nvrtc, tuple(includes), tuple(versions))
