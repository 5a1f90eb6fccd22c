"""`segment_sum`."""

from torch import Tensor
from torch.jit._trace import is_tracing

from opsdispatch.core import arguments
from opsdispatch.core.arguments import Integers
from opsdispatch.dispatch import requested_backend
from opsdispatch.ops.sparse.products import Links, weighted_sum
from opsdispatch.plans import bounds
from opsdispatch.plans.checks import check_index, on_device, one_segment
from opsdispatch.plans.segments import Segments, read_ptr, safe_ptr
from opsdispatch.plugin import sum_dtype

_INDEX = "segment_sum:index"


def segment_sum(
    inputs: Tensor,
    ptr: Integers | Segments | None,
    index: Integers | None = None,
    weight: Tensor | None = None,
    *,
    backend: str | None = None,
) -> Tensor:
    """Gathers rows, weights them and sums them by segment, in one pass.

    `out[s] = sum(weight[j] * inputs[index[j]] for j in range(ptr[s], ptr[s + 1]))`

    Args:
        inputs: `[M, *]`.
        ptr: `S + 1` offsets that rise from 0 to E, or a `Segments`; None for one segment.
        index: E rows of `inputs`; None for all of them in order.
        weight: `[E]`, in the dtype of `inputs` or, where that is a half precision, float32.
        backend: as OPSDISPATCH_BACKEND, which it overrides.
    """
    request = requested_backend(backend)
    arguments.begin_call()
    arguments.require_tensor("segment_sum", "inputs", inputs)
    arguments.require_values("segment_sum", "inputs", inputs)
    if inputs.dim() == 0:
        raise ValueError("segment_sum: inputs must be [rows, *], got a scalar")
    rows = None if index is None else arguments.integer_vector("segment_sum", "index", index)
    if rows is not None:
        arguments.require_reachable("segment_sum", "index", rows, inputs.device)
    positions = (inputs if rows is None else rows).shape[0]
    if weight is not None:
        weight = _column_of_weights(weight, inputs, positions)

    offsets = read_ptr("segment_sum", ptr, inputs, positions)
    if rows is None:
        offsets = safe_ptr("segment_sum:ptr", ptr, offsets, inputs, positions)
        spoiled = (offsets[-1] != positions).expand(offsets.shape[0] - 1).contiguous()
    else:
        if rows.is_cpu and not offsets.is_cpu:
            if bounds.mode() != "warn":  # on the host, bad input raises at once
                check_index(rows, one_segment(positions, rows.device), inputs.shape[0], _INDEX)
            rows = on_device(rows, inputs.device)
        offsets = safe_ptr("segment_sum:ptr", ptr, offsets, rows, positions)
        checked = offsets, *check_index(rows, offsets, inputs.shape[0], _INDEX)
        offsets, rows, spoiled = (on_device(each, inputs.device) for each in checked)
    matrix = inputs if inputs.dim() == 2 else inputs.unsqueeze(-1).flatten(1)
    out = weighted_sum(matrix, weight, Links(offsets, rows), request, spoiled)
    return out if inputs.dim() == 2 else out.view(out.shape[0], *inputs.shape[1:])


def _column_of_weights(weight: Tensor, inputs: Tensor, positions: int) -> Tensor:
    arguments.require_tensor("segment_sum", "weight", weight)
    if not is_tracing() and weight.shape != (positions,):
        raise ValueError(
            f"segment_sum: weight must be [{positions}], one for each term, "
            f"got {list(weight.shape)}"
        )
    wide = sum_dtype(inputs.dtype)
    from_autocast = weight.dtype == arguments.autocast_dtype(inputs)
    if weight.dtype != wide and not from_autocast:
        arguments.require_like("segment_sum", "weight", weight, inputs)
    arguments.require_beside("segment_sum", "weight", weight, inputs)
    return weight.to(wide)[:, None]
