"""Launches the grouped products, with the tiles that the ragged ones would have."""

import struct
from collections.abc import Iterator, Sequence

from torch import Tensor

from opsdispatch.backends.cuda.ops import segment_matmul, segment_outer
from opsdispatch.backends.cuda.ops.tiling import ceil_div
from opsdispatch.backends.cuda.runtime.gpu import address, open_gpu
from opsdispatch.plugin import Device, Problem, Run

# A launch copies the whole table, so few groups get a short one. Arguments end at 32 KB.
TABLE_SIZES = (32, 500)

_PRODUCT_GROUP = struct.Struct("4Qq2iIi")
_OUTER_GROUP = struct.Struct("5Qq2i2I")

Tensors = Sequence[Tensor]


def _table_size(problem: Problem) -> int:
    return TABLE_SIZES[problem.segments > TABLE_SIZES[0]]


def _batches(count: int, size: int) -> Iterator[range]:
    return (range(start, min(start + size, count)) for start in range(0, count, size))


def build_matmul(problem: Problem, device: Device, tensor_cores: bool) -> Run:
    gpu, size = open_gpu(device.index), _table_size(problem)
    chosen = segment_matmul.choose(problem, tensor_cores)
    code = chosen.variant("matmul/grouped_matmul.cu", MAX_GROUPS=size)
    kernel = gpu.function(code, "multiply", f"2i{size * _PRODUCT_GROUP.size}s")
    width, threads = chosen.tiling.shape.width, chosen.tiling.shape.threads
    shift = chosen.split_shift(problem.rows, problem.n, gpu.chip)
    weight_tiles = chosen.weight_tiles(problem.k, gpu.chip)
    shared_bytes = chosen.shared_bytes(weight_tiles)

    def run(outs: Tensors, inputs: Tensors, others: Tensors, biases: Tensors | None) -> None:
        for batch in _batches(len(outs), size):
            table, blocks = [], 0
            for i in batch:
                rows, (k, n) = outs[i].shape[0], others[i].shape
                tensors = map(
                    address, (outs[i], inputs[i], others[i], biases[i] if biases else None)
                )
                table.append(_PRODUCT_GROUP.pack(*tensors, rows, k, n, blocks, weight_tiles))
                blocks += ceil_div(rows, 1 << shift) * ceil_div(n, width)
            if blocks:
                kernel.launch(blocks, threads, shared_bytes, (len(table), shift, b"".join(table)))

    return run


def build_outer(problem: Problem, device: Device, tensor_cores: bool) -> Run:
    gpu, size = open_gpu(device.index), _table_size(problem)
    tiling = segment_outer.choose(problem, tensor_cores)
    code = segment_outer.variant(tiling, "matmul/grouped_outer.cu", MAX_GROUPS=size)
    layout = f"2i{size * _OUTER_GROUP.size}s"
    multiply, finish = (gpu.function(code, name, layout) for name in ("multiply", "finish"))
    shape, shared_bytes = tiling.shape, segment_outer.shared_bytes(tiling)
    shift = segment_outer.split_shift(problem, shape, gpu.chip)

    def run(outs: Tensors, sums: Tensors | None, inputs: Tensors, grads: Tensors) -> None:
        for batch in _batches(len(outs), size):
            table, blocks, partials = [], 0, []
            for i in batch:
                rows, (k, n) = inputs[i].shape[0], outs[i].shape
                splits, partial = max(ceil_div(rows, 1 << shift), 1), None
                if splits > 1:
                    partial = outs[i].new_empty(splits * (k + 1) * n, dtype=tiling.sum_dtype)
                    partials.append(partial)
                own = splits * segment_outer.count_tiles(k, n, shape)
                tensors = outs[i], sums[i] if sums else None, inputs[i], grads[i], partial
                table.append(_OUTER_GROUP.pack(*map(address, tensors), rows, k, n, blocks, own))
                blocks += own
            values = len(table), shift, b"".join(table)
            if blocks:
                multiply.launch(blocks, shape.threads, shared_bytes, values)
            if blocks and partials:
                depth = segment_outer.finishing_depth(blocks, gpu.chip)
                finish.launch(blocks, segment_outer.FINISHING_THREADS, 0, values, depth)

    return run
