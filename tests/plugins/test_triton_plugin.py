import json

import numpy as np
import pytest
from packaging.version import Version

triton = pytest.importorskip("triton")

interpreted = pytest.mark.skipif(
    Version(triton.__version__) < Version("3.7") and Version(np.__version__) >= Version("2.4"),
    reason="this Triton's interpreter does not work with this NumPy",
)

CHECK = "-m", "opsdispatch", "check", "--json", "--backend", "triton"
PYTEST = "-m", "pytest", "-p", "no:cacheprovider"
WHY_NOT = """
import sys, torch
from opsdispatch import explain, segment_matmul
(choice,) = explain(segment_matmul, torch.ones(2, 2), None, torch.ones(1, 2, 2))
print(*choice.rejected["triton/tiled"])
print("triton" in sys.modules)
"""

# The interpreter is slow, so these stand for the rest.
INTERPRETED_CASES = [
    "widths-0x5-order-bias*",
    "widths-100x100-order-bias*",
    "one_segment-16x24-order-bias*",
    "empty_first-16x24",
    "leftover-19x35",
    "zero_leftover-fused",
]


@interpreted
def test_kernels_pass_in_the_interpreter(python):
    options = [f"--case={name}" for name in INTERPRETED_CASES]
    report = json.loads(python(*CHECK, "--dtype=float32", *options, TRITON_INTERPRET="1"))
    passed = {row["op"]: row["passed"] for row in report["kernels"]}
    assert passed == {"segment_matmul": 6, "segment_outer": 5}


@interpreted
def test_other_dtypes_pass_in_the_interpreter(python):
    report = json.loads(python(*CHECK, "--case=empty_last-16x24-order*", TRITON_INTERPRET="1"))
    assert report["totals"] == {"passed": 6, "failed": 0, "unsupported": 2}


@pytest.mark.parametrize(
    ("where", "interpret"),
    [pytest.param("cpu", "1", marks=interpreted), pytest.param("cuda", "0", marks=pytest.mark.gpu)],
)
def test_a_layer_trains(python, where, interpret):
    program = "tests/plugins/train_a_layer.py", where
    steps = python(*program, OPSDISPATCH_BACKEND="triton", TRITON_INTERPRET=interpret)
    assert sorted(steps.splitlines()) == [*["segment_matmul triton"] * 2, "segment_outer triton"]


def test_host_tensors_pass_it_over_without_importing_triton(python):
    assert python("-c", WHY_NOT) == "takes tensors on cuda or xpu\nFalse\n"


@interpreted
def test_auto_passes_the_interpreter_over(python):
    reasons = python("-c", WHY_NOT, TRITON_INTERPRET="1")
    assert reasons.startswith("Triton's interpreter is a software device")


def test_it_ranks_between_the_reference_and_the_cuda_kernels(python):
    backends = json.loads(python("-m", "opsdispatch", "info", "--json"))["backends"]
    ranks = {each["name"]: [kernel["rank"] for kernel in each["kernels"]] for each in backends}
    assert all(max(ranks["reference"]) < rank < min(ranks["cuda"]) for rank in ranks["triton"])


def test_kernels_compile_for_nvidia_and_amd(python, tmp_path):
    tests = "plugins/triton/tests/test_compile.py"
    assert "6 passed" in python(*PYTEST, tests, TRITON_CACHE_DIR=str(tmp_path))


@pytest.mark.gpu
def test_kernels_pass_every_case_on_the_gpu(python):
    assert {row["status"] for row in json.loads(python(*CHECK))["kernels"]} == {"passed"}
    assert "passed" in python(*PYTEST, "plugins/triton/tests/test_on_gpu.py")
