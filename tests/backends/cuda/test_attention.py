"""Attention over edges, without a GPU: its sources compile, and its teams cover every column."""

import itertools
import sys

import pytest
import torch

from opsdispatch.backends.cuda import tuning
from opsdispatch.backends.cuda.ops import attention, transpose
from opsdispatch.backends.cuda.ops.attention_shapes import Pass, choose, gradient_passes
from opsdispatch.backends.cuda.runtime.compiler import compile_variant
from opsdispatch.plugin import FLOAT_DTYPES, Device, Problem

ELF = b"\x7fELF"
FORMS = "dot", "dot keyless shared", "additive", "additive shared", "gatv2 keyless edge"

needs_nvrtc = pytest.mark.skipif(
    sys.platform != "linux", reason="the test tools include NVRTC there"
)


def problem(dtype, flags, heads, n, k=None, terms=1):
    sizes = {"heads": heads, "k": 1 if "additive" in flags else k or n, "n": n, "segments": terms}
    return Problem(
        op="", device=torch.device("cuda"), dtype=dtype, flags=frozenset(flags.split()), **sizes
    )


BUILDS = [
    (Pass.FORWARD, "sm_90", problem(torch.float32, "dot bias index32", 4, 32)),
    (Pass.FORWARD, "sm_75", problem(torch.float64, "additive dropout", 3, 5, terms=512)),
    (Pass.BY_TARGET, "sm_80", problem(torch.float16, "dot edge dropout index32", 1, 2056)),
    (Pass.BY_TARGET, "sm_90", problem(torch.float32, "additive shared index32", 4, 1024)),
    (Pass.BY_SOURCE, "sm_90", problem(torch.bfloat16, "gatv2 keyless bias edge", 4, 32, terms=32)),
    (Pass.BY_SOURCE, "sm_80", problem(torch.float32, "additive shared bias index32", 4, 128)),
    (Pass.SHARED_BY_SOURCE, "sm_90", problem(torch.float32, "dot keyless shared", 4, 128)),
]


@needs_nvrtc
@pytest.mark.parametrize(("kind", "architecture", "posed"), BUILDS, ids=str)
def test_pass_compiles(kind, architecture, posed):
    variant = attention.variant(posed, kind, choose(posed, kind, is_aligned=True))
    assert compile_variant(variant, architecture).startswith(ELF)


@needs_nvrtc
@pytest.mark.parametrize(
    ("dtype", "size"), list(zip(FLOAT_DTYPES[::2], transpose.TABLE_SIZES, strict=True))
)
def test_transpose_compiles(dtype, size):
    assert compile_variant(transpose.variant(dtype, size), "sm_90").startswith(ELF)


@pytest.mark.parametrize("flags", FORMS)
def test_teams_cover_every_head_and_column(flags):
    sizes = FLOAT_DTYPES, (1, 3, 4, 37, 1000), (1, 3, 6, 16, 72, 301, 1024, 2056), (False, True)
    for dtype, heads, n, is_aligned in itertools.product(*sizes):
        posed = problem(dtype, flags, heads, n, 24 if flags == "dot" else None)
        if list(attention.KERNELS[0].cannot(posed, Device(name="any"))):
            assert heads * n > 2**20
            continue
        shapes = {
            kind: choose(posed, kind, is_aligned)
            for kind in (Pass.FORWARD, *gradient_passes(posed))
        }
        for kind, shape in shapes.items():
            keys_only = kind is Pass.BY_TARGET or (kind is Pass.BY_SOURCE and "shared" in flags)
            written = posed.k if keys_only else n if kind is Pass.FORWARD else max(posed.k, n)
            assert shape.tiles * shape.lanes * shape.slots * shape.length >= written
            assert n % shape.length == 0 and (is_aligned or shape.length == 1)
            teams = shape.depth // shape.tiles * shape.block_heads
            assert teams >= (1 if kind is Pass.SHARED_BY_SOURCE else heads)
            assert (
                0 < shape.block_rows * shape.block_heads * shape.lanes <= tuning.ATTENTION_THREADS
            )
            assert shape.depth < 2**16
        if "additive" not in flags:  # each pass must add up a score in the same order
            assert len({(each.lanes, each.slots, each.length) for each in shapes.values()}) == 1
