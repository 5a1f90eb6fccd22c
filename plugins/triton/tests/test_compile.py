"""The interpreter accepts code that the compiler does not. Compiling needs no GPU."""

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from opsdispatch.plugin import Problem
from opsdispatch_triton.kernels import segment_matmul, segment_outer
from opsdispatch_triton.runtime import TILE_SHIFT, constants

GPUS = {"sm_90": GPUTarget("cuda", 90, 32), "gfx942": GPUTarget("hip", "gfx942", 64)}
KERNELS = {
    "product": segment_matmul.multiply,
    "outer": segment_outer.multiply,
    "add_partials": segment_outer.add_partials,
}


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("name", KERNELS)
def test_float32_compiles_without_tf32_or_atomics(name, gpu):
    kernel = KERNELS[name]
    problem = Problem(op=name, device=torch.device("cuda"), dtype=torch.float32, k=64, n=64)
    values = constants(problem) | {"SHIFT": TILE_SHIFT, "TRANSPOSED": True}
    values |= {"ELEMENTS": 128, "PIECES": 16}
    signature = {each.name: each.annotation for each in kernel.params}
    signature |= {each: "*fp32" for each, kind in signature.items() if kind == "tensor"}
    signature |= {each: "*i64" for each in ("ptr", "order") if each in signature}
    source = ASTSource(kernel, signature, {k: v for k, v in values.items() if k in signature})
    compiled = triton.compile(source, target=GPUS[gpu])
    assembly = compiled.asm["ptx" if gpu == "sm_90" else "amdgcn"]
    for instruction in (".tf32", "_xf32", "atom.", "_atomic_"):
        assert instruction not in assembly
