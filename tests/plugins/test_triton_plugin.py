import json

import numpy as np
import pytest
import torch
from packaging.version import Version

from opsdispatch.cli import main

triton = pytest.importorskip("triton")

interpreted = pytest.mark.skipif(
    Version(triton.__version__) < Version("3.7") and Version(np.__version__) >= Version("2.4"),
    reason="this Triton's interpreter does not work with this NumPy",
)

CHECK = "-m", "opsdispatch", "check", "--json", "--backend", "triton"
PYTEST = "-m", "pytest", "-p", "no:cacheprovider"
OTHER_MODELS = "sage gatv2 transformer han hgt rgcn rgat"
WHY_NOT = """
import sys, torch
from opsdispatch import explain, segment_matmul
(choice,) = explain(segment_matmul, torch.ones(2, 2), None, torch.ones(1, 2, 2))
print(*choice.rejected["triton/tiled"])
print("triton" in sys.modules)
"""

# The interpreter is slow, so these stand for the rest.
INTERPRETED_CASES = {
    "segment_matmul": "widths-0x5-order-bias* leftover-19x35",
    "segment_outer": "widths-0x5-order-bias* one_segment-16x24-order-bias* empty_first-16x24",
    "grouped_matmul": "even_and_odd-bias-transposed empty_parts",
    "grouped_outer": "empty_parts-bias one_group-bias",
    "segment_sum": "one_leftover-19-index-weight",
    "typed_sum": "pairs_to_targets-width-3 pairs_to_sources-width-3",
    "gathered_dot": "unsorted-index",
    "typed_attention": "flags-dot-bias-edge-dropout",
    "typed_attention_gradients": "misaligned-vector misaligned-all",
    "convert": "rounding-float16 shape-9-float32-addend",
    "grouped_add": "mixed-float64",
    "grouped_transpose": "mixed",
    "check_ptr": "good-1025 every_fault",
    "check_index": "bad_several",
    "group_by_key": "half_bad-300-5",
    "check_edges": "some_bad-small compare-size-1",
    "coo_to_csr": "size-1025",
    "group_pairs": "size-1025",
}
RUN_CASES = """
import fnmatch, json, sys, torch
from opsdispatch.conformance import cases, run_case, targets
from opsdispatch_triton import tuning
tuning.SPLIT = 4  # so that short rows are split as hubs are
chosen, passed = json.loads(sys.argv[1]), set()
for target in targets("triton"):
    for pattern in chosen[target.op].split() if str(target.dtype)[6:] in sys.argv[2:] else ():
        found = [case for case in cases(target.op) if fnmatch.fnmatch(case.name, pattern)]
        assert found, (target.op, pattern)
        for case in found:
            result = run_case(target, case)
            assert result.status.value == "passed", str(result)
            passed.add(target.op)
print(*passed)
"""


@interpreted
@pytest.mark.parametrize(
    "dtypes", ["float32 int64", pytest.param("float64 float16 int32", marks=pytest.mark.exhaustive)]
)
def test_kernels_pass_in_the_interpreter(python, dtypes):
    arguments = json.dumps(INTERPRETED_CASES), *dtypes.split()
    passed = python("-c", RUN_CASES, *arguments, TRITON_INTERPRET="1").split()
    only_int64 = {"check_ptr", "check_index", "group_by_key"} if "int32" in dtypes else set()
    assert set(passed) == INTERPRETED_CASES.keys() - only_int64


@interpreted
def test_other_dtypes_pass_in_the_interpreter(python):
    options = "--op=segment_matmul", "--case=empty_last-16x24-order*"
    report = json.loads(python(*CHECK, *options, TRITON_INTERPRET="1"))
    assert report["totals"] == {"passed": 3, "failed": 0, "unsupported": 1}


@pytest.mark.parametrize(
    ("where", "models"),
    [
        pytest.param("cpu", "gat", marks=interpreted),
        pytest.param("cpu", OTHER_MODELS, marks=[interpreted, pytest.mark.exhaustive]),
        pytest.param("cuda", f"gat {OTHER_MODELS}", marks=pytest.mark.gpu),
    ],
)
def test_fused_layers_need_no_other_backend(python, where, models):
    program = "tests/plugins/train_on_triton.py", where, *models.split()
    printed = python(*program, TRITON_INTERPRET=str(int(where == "cpu")))
    assert printed.splitlines() == [f"{name} triton" for name in models.split()]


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


@pytest.mark.parametrize("gpu", ["rocm", "xpu", None])
def test_info_sends_amd_and_intel_users_to_it(monkeypatch, capsys, gpu):
    main(["info"])  # so that the backends have been probed on the real hardware
    capsys.readouterr()
    monkeypatch.setattr(torch.version, "hip", "7.0" if gpu == "rocm" else None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu != "xpu")
    monkeypatch.setattr(torch.xpu, "is_available", lambda: gpu == "xpu")
    main(["info"])
    assert ("pip install ./plugins/triton" in capsys.readouterr().out) == (gpu is not None)


def test_it_ranks_between_the_reference_and_the_cuda_kernels(python):
    backends = json.loads(python("-m", "opsdispatch", "info", "--json"))["backends"]
    ranks = {each["name"]: [kernel["rank"] for kernel in each["kernels"]] for each in backends}
    assert all(max(ranks["reference"]) < rank < min(ranks["cuda"]) for rank in ranks["triton"])


@pytest.mark.parametrize(
    ("chosen", "count"),
    [
        ("reach or segment_outer or (typed and gfx942)", 6),
        pytest.param("compile", 35, marks=pytest.mark.exhaustive),
    ],
)
def test_kernels_compile_for_nvidia_and_amd(python, tmp_path, chosen, count):
    tests = "plugins/triton/tests/test_compile.py", "-k", chosen
    assert f"{count} passed" in python(*PYTEST, *tests, TRITON_CACHE_DIR=str(tmp_path))


@pytest.mark.gpu
@pytest.mark.exhaustive
def test_kernels_pass_every_case_on_the_gpu(python):
    assert {row["status"] for row in json.loads(python(*CHECK))["kernels"]} == {"passed"}
    assert "passed" in python(*PYTEST, "plugins/triton/tests/test_on_gpu.py")
