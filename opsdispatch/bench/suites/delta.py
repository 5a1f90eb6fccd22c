"""`gated_delta_scan`: the selector's choice beside each algorithm and flash-linear-attention."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from opsdispatch import Segments, gated_delta_scan
from opsdispatch.bench.harness import backends, floors
from opsdispatch.bench.harness.comparison import (
    REUSED,
    Case,
    Comparison,
    Contender,
    Job,
    against_best_kernel,
    compare,
)
from opsdispatch.bench.harness.settings import Settings
from opsdispatch.bench.workloads.delta_inputs import Inputs, Shape, worst_error
from opsdispatch.bench.workloads.ragged import FLOAT32, PRECISIONS, Precision

Scan = Callable[[Sequence[Tensor]], tuple[Tensor, Tensor]]

TOKENS = 8192
MOST_SEQUENCES = 256  # each has a final state, as large as 64 tokens
TRAINED_SEQUENCES = 1, 16
# Sequences and their tokens, around where a GPU's two algorithms cross over.
SMALL_CALLS = (1, 16), (1, 128), (1, 220), (1, 256), (2, 170), (4, 100), (8, 55), (16, 16), (16, 24)


def jobs(settings: Settings) -> Iterator[Job]:
    is_host = settings.device.type == "cpu"
    heads, width, usual = (2, 64, FLOAT32) if is_host else (32, 128, PRECISIONS["bfloat16"])
    for precision, each in settings.sweep([width], [usual]):
        lengths = [TOKENS >> halvings for halvings in range(TOKENS.bit_length())]
        for length in lengths:
            shape = Shape(min(TOKENS // length, MOST_SEQUENCES), length, heads, each)
            yield partial(measure, shape, precision, False, settings)
        for size in () if is_host else SMALL_CALLS:
            yield partial(measure, Shape(*size, heads, each), precision, False, settings)
        for count in TRAINED_SEQUENCES:
            shape = Shape(count, TOKENS // count, heads, each)
            yield partial(measure, shape, precision, True, settings)


def measure(shape: Shape, precision: Precision, backward: bool, settings: Settings) -> Comparison:
    inputs, device = Inputs(shape, precision.dtype, settings.device), settings.device
    plan = Segments.from_ptr(inputs.ptr)

    def ours(name: str, request: str | None) -> Contender:
        def scan(operands: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
            q, k, v, g, beta = operands
            return gated_delta_scan(q, k, v, g, beta, plan, backend=request)

        return replace(_contender(name, scan, inputs, backward), plan=REUSED)

    every = backends.kernels(device, "gated_delta_scan")
    kernels = [each for each in every if not each.startswith("reference/")]
    contenders = [ours("chosen", None), *(ours(each, each) for each in kernels)]
    for name, function in _peers(device, backward):
        peer = _contender(name, partial(_fla, function, inputs), inputs, backward)
        contenders.append(replace(peer, is_peer=True))

    # The backward pass reads the operands and one gradient, and writes five.
    moved = inputs.least_bytes
    moved += backward * (2 * sum(x.nbytes for x in inputs.operands) + inputs.upstream.nbytes)
    variant = "forward and backward" if backward else "forward"
    case = Case(str(shape), precision, shape.width, shape.width, variant)
    floor = moved / floors.copy_bandwidth(device)
    comparison = compare(case, contenders, settings, floor, memory=backward, rivals=kernels)
    return replace(comparison, ratios=against_best_kernel(*comparison.rows))


def _contender(name: str, scan: Scan, inputs: Inputs, backward: bool) -> Contender:
    if not backward:
        return Contender(name, partial(scan, inputs.operands), lambda: inputs.expected, worst_error)
    leaves = [each.detach().requires_grad_() for each in inputs.operands]

    def step() -> Sequence[Tensor]:
        return torch.autograd.grad(scan(leaves)[0], leaves, inputs.upstream)

    return Contender(name, step, lambda: inputs.expected_gradients, worst_error)


def _peers(device: torch.device, backward: bool) -> Iterator[tuple[str, str]]:
    if device.type == "cuda":
        yield "fla chunked", "chunk_gated_delta_rule"
        if not backward:  # this one has none
            yield "fla recurrent", "fused_recurrent_gated_delta_rule"


def _fla(function: str, inputs: Inputs, operands: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """It gets a dense batch, which spares it the offsets."""
    scan = getattr(importlib.import_module("fla.ops.gated_delta_rule"), function)
    q, k, v, g, beta = inputs.batched(operands)
    out, final = scan(q, k, v, g=g, beta=beta, output_final_state=True)
    return out.flatten(0, 1), final
