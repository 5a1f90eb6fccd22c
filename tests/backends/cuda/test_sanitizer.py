"""Every CUDA kernel under compute-sanitizer, on odd shapes and bad input.

The tests run this file as a program, with each tensor in an allocation of its own.
"""

import itertools
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import opsdispatch as od
from opsdispatch.conformance import Status, cases, run_case, targets
from opsdispatch.nn import HeteroConv, RGCNConv, SAGEConv
from opsdispatch.ops.delta.chunk_states import chunk_states

SIZES = [0, 1, 130, 0, 700, 65, 0]
KERNELS = (
    "multiply|finish|_sums|dot_rows|scan|mark_starts|check_ptr|_index|spoil|_keys|_bins|_offsets"
    "|clear|delta_|chunk_states|_edges|coo_to_csr|group_pairs|convert|add|join_splits|attention_"
    "|grouped_transpose|pad_batch"
)


def values(dtype, *shape):
    return torch.randn(*shape, device="cuda", dtype=dtype, requires_grad=True)


def train(*outs):
    torch.autograd.backward(outs, [torch.ones_like(out) for out in outs])


def products(dtype, backend, ptr, types):
    rows, segments = sum(SIZES), len(SIZES)
    for k, n in [(7, 33), (24, 31), (64, 64), (200, 136)]:
        x, w, b = values(dtype, rows, k), values(dtype, segments, k, n), values(dtype, segments, n)
        train(od.segment_matmul(x, ptr, w, backend=backend))
        train(od.typed_matmul(x, types, w, b, backend=backend))
    inputs, others = [values(dtype, m, 40) for m in SIZES], [values(dtype, 40, 33) for _ in SIZES]
    train(*od.grouped_matmul(inputs, others, backend=backend))


def sums_and_scans(dtype, ptr, index):
    rows = sum(SIZES)
    for width in 3, 72:
        train(od.segment_sum(values(dtype, 7, width), ptr, index, values(dtype, rows)))
    for width, reverse in itertools.product((1, 72), (False, True)):
        a, b = values(dtype, 11, rows, 1), values(dtype, 11, rows, width)
        initial = values(dtype, len(SIZES), 11, width)
        od.scan(b, ptr, reverse=reverse, dim=1)
        od.linear_scan(a, b, ptr, initial=initial, reverse=reverse, dim=1)


def delta_scans(dtype, ptr, tool):
    rows, wide = sum(SIZES), torch.promote_types(dtype, torch.float32)
    for keys, width in (5, 3), (32, 40):
        q, k, v = (
            values(dtype, rows, 1, keys),
            values(dtype, rows, 1, keys),
            values(dtype, rows, 2, width),
        )
        initial = values(wide, len(SIZES), 2, keys, width)
        g, beta = -values(wide, rows, 2).abs(), values(wide, rows, 2).sigmoid()
        outputs = od.gated_delta_scan(q, k / keys, v, g, beta, ptr, initial=initial)
        # Odd heads compose their gradients, and cuBLAS's bfloat16 `mm` faults under racecheck.
        if (dtype, tool) != (torch.bfloat16, "racecheck") or keys % 8 == 0:
            train(*outputs)


def passes_over_chunks(dtype):
    ptr, wide = torch.tensor([0, 0, 1, 6], device="cuda"), torch.promote_types(dtype, torch.float32)
    for (keys, width), reverse in itertools.product([(5, 3), (32, 40)], (False, True)):
        reads, writes, given = (values(dtype, 6, 2, 16, size) for size in (keys, keys, width))
        decay, extra = values(wide, 6, 2), values(dtype, 6, 2, keys, width)
        chunk_states(reads, writes, given, decay, extra, None, ptr, reverse, "cuda")


def graphs(dtype):
    x = values(dtype, 300, 8)
    for edges, high in (0, 300), (9001, 300), (9001, 400):
        edge_index = torch.randint(high, (2, edges), device="cuda")
        train(od.edge_sum(x, edge_index, reduce="mean"), od.edge_dot(x, x, edge_index))
        heads, bias = values(dtype, 300, 3, 5), values(dtype, edges, 3)
        train(od.edge_attention(heads, heads, heads, edge_index, bias=bias, dropout=0.5))
        layer = RGCNConv(8, 8, 5).to("cuda", dtype)
        train(layer(x, edge_index, torch.randint(5, (edges,), device="cuda")))
        hubs = torch.stack([edge_index[0], edge_index[1] % 2])
        by_type = {("a", "to", "a"): edge_index, ("a", "hub", "a"): hubs}
        layer = HeteroConv({key: SAGEConv(8, 3) for key in by_type}, "mean").to("cuda", dtype)
        train(layer({"a": x}, by_type)["a"])


def attention(dtype):
    """The conformance cases reach every score, and hubs in both directions."""
    chosen = {
        "typed_attention": ("hubs-", "empty_parts-"),
        "typed_attention_gradients": ("hubs-", "empty_parts-"),
        "grouped_transpose": "",
        "pad_batch": "",
    }
    for op, starts in chosen.items():
        own = torch.float32 if op == "pad_batch" else dtype  # it has no cases in float64
        target = next(each for each in targets("cuda", op) if each.dtype == own)
        for case in cases(op):
            if case.name.startswith(starts):
                result = run_case(target, case)
                assert result.status is Status.PASSED, str(result)


def exercise(dtype, backend, tool):
    ptr = torch.tensor([0, *itertools.accumulate(SIZES)], device="cuda")
    types = torch.randint(len(SIZES), (sum(SIZES),), device="cuda")
    for offsets, keys in [(ptr, types), (ptr * 1000 - 5, (types - 3) * 1000)]:
        products(dtype, backend, offsets, keys)
        sums_and_scans(dtype, offsets, keys)
        delta_scans(dtype, offsets, tool)
    passes_over_chunks(dtype)
    graphs(dtype)
    attention(dtype)
    for count in 50, 5000:
        od.Segments.from_types(torch.randint(-1, count + 1, (20_000,), device="cuda"), count)
    torch.cuda.synchronize()


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize(
    ("dtype", "backend"), [("float32", "cuda"), ("bfloat16", "cuda"), ("float64", "cuda/simt")]
)
def test_kernels_are_clean(tool, dtype, backend):
    if tool == "racecheck" and backend == "cuda":
        # It takes `wgmma`'s ring for a race, as it does not follow barriers that copies arrive on.
        backend = "cuda/tensorop"
    paths = [str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH", "")]
    settings = {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
        "OPSDISPATCH_BACKEND": "cuda",
        "OPSDISPATCH_BOUNDS_CHECK": "warn",
    }
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    # The CUDA bindings look up functions that the driver may lack, which counts as an API error.
    options = ["--report-api-errors", "no", "--kernel-name", f"regex={KERNELS}"]
    finished = subprocess.run(
        [*sanitizer, *options, sys.executable, __file__, dtype, backend, tool],
        env={**os.environ, **settings},
        capture_output=True,
        text=True,
        check=False,
    )
    assert finished.returncode == 0, finished.stdout[:4000] + finished.stderr[-2000:]
    assert "0 errors" in finished.stdout


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    exercise(getattr(torch, sys.argv[1]), *sys.argv[2:])
