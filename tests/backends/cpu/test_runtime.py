"""Loading the extension, choosing a kernel, and what a call does besides its arithmetic."""

import ctypes
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
import torch

import opsdispatch
from opsdispatch.backends.cpu.ops import library
from opsdispatch.backends.cpu.runtime import loader
from opsdispatch.backends.cpu.runtime.probe import probe
from opsdispatch.dispatch import select
from opsdispatch.plugin import Device, Problem


def multiply(rows: int, width: int) -> torch.Tensor:
    return opsdispatch.segment_matmul(torch.ones(rows, width), None, torch.ones(1, width, width))


def test_the_extension_loaded() -> None:
    # Being optional, it hides its own compile errors: `pip install -v -e .` shows them.
    assert probe()[0].name


def test_the_features_cover_those_that_torch_found() -> None:
    needed = {"AVX512": {"avx2", "avx512"}, "AVX2": {"avx2"}}
    assert needed.get(torch.backends.cpu.get_cpu_capability(), set()) <= set(probe()[0].features)


def test_auto_takes_the_widest_build() -> None:
    features = probe()[0].features
    widest = next((name for name in ("avx512", "avx2") if name in features), "portable")
    (choice,) = opsdispatch.explain(multiply, 100, 64)
    assert (choice.backend, choice.kernel) == ("cpu", widest)


@pytest.mark.parametrize("op", ["check_ptr", "group_by_key"])
def test_plans_are_built_natively(op: str) -> None:
    assert select("auto", op, torch.arange(3), 0, 0, 3, 3).backend == "cpu"


@pytest.mark.parametrize(
    ("dtype", "features", "threads", "width", "rows", "flags", "preferred"),
    [
        (torch.float32, ["avx2"], 1, 2048, 4096, [], True),
        (torch.float32, ["avx2"], 16, 2048, 4096, [], False),
        (torch.float32, [], 16, 2048, 4096, [], True),
        (torch.float32, [], 1, 2048, 4096, ["order"], False),
        (torch.float32, [], 1, 2048, 8, [], False),
        (torch.float32, ["avx512.bf16"], 1, 256, 4096, [], False),
        (torch.bfloat16, [], 1, 2048, 4096, [], False),
        (torch.bfloat16, ["avx512.bf16"], 1, 256, 4096, ["order"], True),
        (torch.bfloat16, ["avx512.bf16"], 16, 256, 4096, ["order"], False),
        (torch.bfloat16, ["avx512.bf16"], 1, 128, 4096, ["order"], False),
        (torch.bfloat16, ["avx512.bf16"], 1, 256, 8, [], False),
        (torch.bfloat16, ["avx512.bf16"], 1, 256, 128, [], True),
        (torch.bfloat16, ["avx512.bf16"], 16, 256, 128, [], False),
    ],
)
def test_the_library_is_preferred_only_for_large_segments(
    monkeypatch: pytest.MonkeyPatch,
    dtype: torch.dtype,
    features: list[str],
    threads: int,
    width: int,
    rows: int,
    flags: list[str],
    preferred: bool,
) -> None:
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    torch.set_num_threads(threads)
    problem = Problem(
        op="segment_outer",
        device=torch.device("cpu"),
        dtype=dtype,
        k=width,
        n=width,
        rows=16 * rows,
        segments=16,
        flags=frozenset(flags),
    )
    reasons = list(library.should_not(problem, Device(name="test", features=features)))
    assert (not reasons) == preferred


@pytest.mark.parametrize(("rows", "preferred"), [(1, True), (4096, False)])
def test_avx512_leaves_a_wide_product_to_the_library_only_for_tiny_segments(
    rows: int, preferred: bool
) -> None:
    place = {"op": "segment_matmul", "device": torch.device("cpu"), "dtype": torch.float32}
    problem = Problem(**place, k=2048, n=2048, rows=16 * rows, segments=16)
    reasons = list(library.should_not(problem, Device(name="test", features=["avx2", "avx512"])))
    assert (not reasons) == preferred


Body = Callable[[int, int, int], None]
ParallelFor = Callable[[int, int, int, Body, int], int]


@pytest.fixture
def lend_threads() -> Iterator[Callable[[ParallelFor], None]]:
    """Puts a Python function in the place of `torch_parallel_for`."""
    int64, pointer = ctypes.c_int64, ctypes.c_void_p
    body_type = ctypes.CFUNCTYPE(None, int64, int64, pointer)
    function_type = ctypes.CFUNCTYPE(ctypes.c_int32, int64, int64, int64, body_type, pointer)
    alive = []

    def lend(function: ParallelFor) -> None:
        alive.append(function_type(function))
        loader.extension().set_parallel_for(ctypes.cast(alive[-1], pointer).value)

    yield lend
    loader.extension().set_parallel_for(loader._parallel_for())


@pytest.mark.parametrize(
    ("threads", "rows", "expected"), [(1, 5000, []), (3, 5000, [3]), (3, 20, [])]
)
def test_threads_are_woken_only_if_allowed_and_useful(
    lend_threads: Callable[[ParallelFor], None], threads: int, rows: int, expected: list[int]
) -> None:
    asked = []

    def in_turn(begin: int, end: int, grain: int, body: Body, context: int) -> int:
        asked.append(end - begin)
        body(begin, end, context)
        return 0

    lend_threads(in_turn)
    torch.set_num_threads(threads)
    assert (multiply(rows, 64) == 64).all()
    assert asked == expected


def test_a_failure_of_the_threads_raises(lend_threads: Callable[[ParallelFor], None]) -> None:
    lend_threads(lambda *_: 1)
    torch.set_num_threads(2)
    with pytest.raises(RuntimeError, match="on its threads"):
        multiply(5000, 64)


def test_a_workspace_that_cannot_be_had_is_a_memory_error() -> None:
    # The list of splits for this many rows exceeds any address space, and comes before any read.
    ptr, data = torch.tensor([0, 2**62]), torch.ones(1, 1)
    run = select("cpu", "segment_outer", data, 1, 1, 1, 1).run
    with pytest.raises(MemoryError, match="workspace"):
        run(data, None, data, data, ptr, None)


WITHOUT_THE_EXTENSION = f"""
import sys
sys.modules["{loader.EXTENSION}"] = None
import torch, opsdispatch
inputs, other = torch.ones(2, 3), torch.ones(1, 3, 1)
print(opsdispatch.typed_matmul(inputs, [0, 0], other).tolist())
opsdispatch.segment_matmul(inputs, None, other, backend="cpu")
"""


def test_without_the_extension_it_says_what_was_lost() -> None:
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_THE_EXTENSION],
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert result.stdout.strip() == "[[3.0], [3.0]]"
    warning, _, error = result.stderr.partition("BackendError")
    assert warning.count("RuntimeWarning") == 1
    for message in (warning, error):
        assert "not compiled" in message
        assert "loop of torch.mm" in message
        assert "install gcc or clang" in message
