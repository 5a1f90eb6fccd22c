"""Compiles memory_check.c against each build, with AddressSanitizer, and runs it."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

from opsdispatch.backends import cpu

KERNELS = Path(cpu.__file__).parent / "kernels"


def compile_and_run(folder: Path, *options: str) -> None:
    program = folder / "memory_check"
    sources = [
        Path(__file__).with_name("memory_check.c"),
        KERNELS / "runtime" / "threads.c",
        KERNELS / "runtime" / "memory.c",
        *(KERNELS / "plans").glob("*.c"),
    ]
    compiler = shlex.split(os.environ.get("CC", "cc"))
    flags = ["-std=gnu11", "-O0", "-fsanitize=address", "-Wno-psabi", "-DOPS=ops", *options]
    flags.append("-Dalways_inline=unused")  # inlining without optimising is very slow to compile
    subprocess.run(
        [*compiler, *flags, "-iquote", KERNELS, *sources, "-lm", "-o", program], check=True
    )
    # The leak check needs ptrace, which containers often forbid.
    subprocess.run([program], env={**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}, check=True)


@pytest.mark.parametrize("real_bytes", [4, pytest.param(8, marks=pytest.mark.exhaustive)])
def test_nothing_is_touched_out_of_bounds(build: str, real_bytes: int, tmp_path: Path) -> None:
    compile_and_run(tmp_path, f"-DTARGET_{build.upper()}", f"-DREAL_BYTES={real_bytes}")


@pytest.mark.parametrize(
    ("vector_bytes", "rows", "vectors"), [(64, 6, 4), (16, 5, 4)], ids=["avx512", "arm"]
)
def test_the_tile_shapes_of_other_processors(
    vector_bytes: int, rows: int, vectors: int, tmp_path: Path
) -> None:
    shape = [f"-DVECTOR_BYTES={vector_bytes}", f"-DTILE_ROWS={rows}", f"-DTILE_VECTORS={vectors}"]
    compile_and_run(tmp_path, "-DREAL_BYTES=4", *shape)
