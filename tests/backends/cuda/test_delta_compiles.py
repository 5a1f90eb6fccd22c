"""The scans with a matrix state. Their sources assert the shared memory that the host reckons."""

import itertools
import sys
from functools import partial

import pytest
import torch

from opsdispatch.backends.cuda.ops import chunk_states, delta, delta_gradients
from opsdispatch.backends.cuda.runtime.compiler import compile_variant
from opsdispatch.backends.cuda.runtime.gpu import Chip
from opsdispatch.dispatch.sizes import sizes_of_class
from opsdispatch.plugin import Device, Problem

CHIPS = {
    "sm_75": Chip(40, 64 * 1024),
    "sm_86": Chip(28, 99 * 1024),
    "sm_90": Chip(132, 227 * 1024),
}
VARIANTS = {
    "chunked": delta.chunked_variant,
    "recurrent": lambda posed, chip: delta.recurrent_variant(posed),
    "gradients": delta_gradients.variant,
    "tensorop": partial(chunk_states.variant, tensor_cores=True),
    "simt": partial(chunk_states.variant, tensor_cores=False),
}


def problem(dtype, k, n, length, segments=1, flags=""):
    sizes = {"k": k, "n": n, "heads": 32}
    sizes |= sizes_of_class("gated_delta_scan", length * segments, segments)
    return Problem(
        op="", device=torch.device("cuda"), dtype=dtype, flags=frozenset(flags.split()), **sizes
    )


@pytest.mark.skipif(sys.platform != "linux", reason="the test tools include NVRTC there")
@pytest.mark.parametrize(
    ("kernel", "architecture", "posed"),
    [
        ("chunked", "sm_90", problem(torch.bfloat16, 128, 128, 8192, flags="beta")),
        ("chunked", "sm_86", problem(torch.float16, 256, 256, 512, 64, "beta")),
        ("chunked", "sm_90", problem(torch.float16, 72, 8, 8)),
        ("recurrent", "sm_90", problem(torch.bfloat16, 128, 128, 2, 512, "beta")),
        ("recurrent", "sm_75", problem(torch.bfloat16, 1, 1, 2)),
        ("recurrent", "sm_75", problem(torch.float16, 90, 33, 64, flags="beta")),
        ("recurrent", "sm_86", problem(torch.float32, 256, 256, 2, 512)),
        ("recurrent", "sm_90", problem(torch.float64, 256, 256, 2, 512, "beta")),
        ("gradients", "sm_90", problem(torch.bfloat16, 128, 128, 512, 32, "beta")),
        ("gradients", "sm_86", problem(torch.bfloat16, 256, 40, 512)),
        ("tensorop", "sm_90", problem(torch.bfloat16, 128, 128, 8, 32, "chunk64 extra")),
        ("tensorop", "sm_86", problem(torch.bfloat16, 24, 8, 8, flags="chunk16")),
        ("simt", "sm_75", problem(torch.bfloat16, 17, 33, 8, flags="chunk32")),
        ("simt", "sm_86", problem(torch.float32, 128, 128, 8, 512, "chunk64")),
        ("simt", "sm_90", problem(torch.float64, 256, 256, 8, flags="chunk64")),
    ],
    ids=str,
)
def test_variant_compiles(kernel, architecture, posed):
    variant = VARIANTS[kernel](posed, CHIPS[architecture])[0]
    assert compile_variant(variant, architecture).startswith(b"\x7fELF")


def test_chunks_of_any_head_size_fit_the_least_shared_memory():
    chip = CHIPS["sm_86"]
    for k, length, segments in itertools.product(range(8, 257, 8), (1, 64, 8192), (1, 512)):
        posed = problem(torch.bfloat16, k, 256, length, segments, "beta")
        _, shape = delta.chunked_variant(posed, chip)
        assert shape.keys >= k
        assert shape.stages * delta.stage_bytes(posed, shape) <= chip.shared_bytes


@pytest.mark.parametrize(
    ("length", "segments", "is_doubted"),
    [
        (1, 256, True),
        (4, 256, False),
        (4, 16, True),
        (16, 16, False),
        (100, 4, False),
        (16, 1, True),
        (128, 1, False),
    ],
)
def test_only_single_tokens_and_tiny_calls_go_token_by_token(length, segments, is_doubted):
    chunked, recurrent = delta.KERNELS
    posed = problem(torch.bfloat16, 128, 128, length, segments, "beta")
    assert chunked.rank > recurrent.rank
    assert bool(list(chunked.should_not(posed, Device(name="any")))) == is_doubted
