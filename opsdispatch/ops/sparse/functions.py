"""`segment_sum`."""

from torch import Tensor

from opsdispatch._compat.modes import is_tracing
from opsdispatch.core import arguments
from opsdispatch.core.arguments import Integers
from opsdispatch.core.prepared import Prepared
from opsdispatch.core.settings import bounds_mode
from opsdispatch.dispatch import requested_backend
from opsdispatch.ops.sparse.products import weighted_sum
from opsdispatch.plans.bounds import begin_call
from opsdispatch.plans.checks import check_index, on_device, one_segment
from opsdispatch.plans.pattern import CsrPattern
from opsdispatch.plans.segments import Segments, safe_ptr, unpack_ptr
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
    begin_call()
    arguments.require_tensor("segment_sum", "inputs", inputs)
    arguments.require_values("segment_sum", "inputs", inputs)
    if inputs.dim() == 0:
        raise ValueError("segment_sum: inputs must be [rows, *], got a scalar")
    rows = None if index is None else arguments.integer_vector("segment_sum", "index", index)
    if rows is not None:
        arguments.require_reachable("segment_sum", "index", rows, inputs.device)
    positions = (inputs if rows is None else rows).shape[0]
    if weight is not None:
        arguments.require_tensor("segment_sum", "weight", weight)
        if not is_tracing() and weight.shape != (positions,):
            raise ValueError(
                f"segment_sum: weight must be [{positions}], one for each term, "
                f"got {list(weight.shape)}"
            )
        weight = widened_weight("segment_sum", weight, inputs, "inputs")[:, None]
    matrix = inputs if inputs.dim() == 2 else inputs.unsqueeze(-1).flatten(1)
    out: Tensor = _sum((request,), [matrix, weight, rows, *unpack_ptr("segment_sum", ptr)])
    return out if inputs.dim() == 2 else out.view(out.shape[0], *inputs.shape[1:])


def _checked_sum(
    backend: str,
    inputs: Tensor,
    weight: Tensor | None,
    index: Tensor | None,
    ptr: Tensor | None,
    end: int | None,
) -> Tensor:
    rows = inputs.shape[0]
    if index is None:
        ptr = safe_ptr("segment_sum", ptr, end, inputs, rows)
        spoiled = (ptr[-1] != rows).expand(ptr.shape[0] - 1).contiguous()
        return weighted_sum(inputs, weight, CsrPattern(ptr, None), backend, spoiled)
    positions = index.shape[0]
    if ptr is not None:
        arguments.require_reachable("segment_sum", "ptr", ptr, inputs.device)
    if index.is_cpu and not (inputs if ptr is None else ptr).is_cpu:
        if bounds_mode() != "warn":  # on the host, bad input raises at once
            check_index(index, one_segment(positions, index), rows, _INDEX)
        index = on_device(index, inputs.device)
    ptr = safe_ptr("segment_sum", ptr, end, index, positions)
    checked = ptr, *check_index(index, ptr, rows, _INDEX)
    ptr, index, spoiled = (on_device(each, inputs.device) for each in checked)
    return weighted_sum(inputs, weight, CsrPattern(ptr, index), backend, spoiled)


_sum = Prepared("weighted_sum", _checked_sum)


def widened_weight(
    function: str, weight: Tensor, inputs: Tensor, name: str, own_name: str = "weight"
) -> Tensor:
    """The weights in the dtype that the sums are carried in."""
    wide = sum_dtype(inputs.dtype)
    from_autocast = weight.dtype == arguments.autocast_dtype(inputs)
    if weight.dtype != wide and not from_autocast:
        arguments.require_like(function, own_name, weight, inputs, name)
    arguments.require_beside(function, own_name, weight, inputs, name)
    return weight.to(wide)
