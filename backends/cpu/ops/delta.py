"""The gated delta scan and its pass over chunks; see kernels/delta/matrix_state.h."""

import struct
from typing import Any

import torch

from opsdispatch.backends.cpu.runtime.loader import address, vector_entry
from opsdispatch.plugin import Device, Problem, Run


def bind_scan(build: str, problem: Problem, device: Device) -> Run:
    entry = vector_entry(build, problem)

    def run(*args: Any) -> None:
        *tensors, scale = args
        final, key_heads = tensors[1], tensors[2].shape[1]
        (bits,) = struct.unpack("q", struct.pack("d", scale))  # the module takes integers only
        entry(torch.get_num_threads(), *map(address, tensors), *final.shape, key_heads, bits)

    return run


def bind_chunk_states(build: str, problem: Problem, device: Device) -> Run:
    entry, reverse = vector_entry(build, problem), "reverse" in problem.flags

    def run(*tensors: Any) -> None:
        chunk_size, final = tensors[1].shape[2], tensors[2]
        entry(torch.get_num_threads(), *map(address, tensors), *final.shape, chunk_size, reverse)

    return run
