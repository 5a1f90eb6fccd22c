"""Names a pipeline without needing a device."""

from typing import NamedTuple

import torch

# As in kernels/common.glsl.
TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
PLAIN_THREADS = 128  # the most that every device allows


class Variant(NamedTuple):
    """A file of spirv/ and its specialization constants.

    Sizes of tensors are never among the constants, so a process makes only a few pipelines.
    """

    shader: str
    constants: tuple[int, ...]
    """By constant_id: the workgroup size, the element type, then the shader's own."""
    subgroup_size: int = 0
    """Set if the shader counts on full subgroups of this size."""


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def padded(width: int) -> int:
    """The elements from one row to the next on the device."""
    return ceil_div(width, 8) * 8
