"""Dispatch modes for the trial runs of a model, which see each of torch's operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opsdispatch._compat.modes import DispatchMode
from opsdispatch.nn.replay.refusal import Refusal

_ALONG_A_DIMENSION = {
    *("gather", "scatter", "scatter_add", "scatter_reduce"),
    *("index_select", "index_add", "index_copy", "index_fill", "index_reduce"),
}
_FROM_A_TABLE = {"embedding", "_embedding_bag", "_embedding_bag_forward_only"}
_BY_INDICES = {"index", "index_put", "_index_put_impl"}
_NOISE = {"normal", "uniform", "exponential", "rand", "rand_like", "randn", "randn_like"}
_MASKS = torch.bool, torch.uint8


def _name(operator: Any) -> str:
    return str(operator.overloadpacket.__name__).removesuffix("_")


class WithoutChance(DispatchMode):
    """Drops nothing, and draws constants. The draws for a padded tensor would be other ones."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = _name(operator), kwargs or {}
        if name == "native_dropout_backward":
            return args[0].clone()
        out = self.run(name, operator, args, kwargs)
        if torch.Tag.nondeterministic_seeded not in operator.tags:
            return out
        if name == "native_dropout":
            return out[0].copy_(args[0]), out[1].fill_(True)
        if isinstance(out, Tensor) and out.device != self.device:
            raise Refusal("it draws random numbers on the host")
        if name == "bernoulli":  # the chance itself, which dropout then divides by
            chance = kwargs.get("p", args[1] if len(args) > 1 else 0.5)
            return out.copy_(chance) if isinstance(chance, Tensor) else out.fill_(chance)
        return out.fill_(0.25) if name in _NOISE else out

    def run(self, name: str, operator: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return operator(*args, **kwargs)


class Guarded(WithoutChance):
    """It also stops what a capture cannot take, before that could break the CUDA context."""

    def run(self, name: str, operator: Any, args: Any, kwargs: Any) -> Any:
        tensors = [each for each in args if isinstance(each, Tensor)]
        if any(each.device == self.device for each in tensors):
            if _reads_on_host(name, operator, args, kwargs):
                raise Refusal(f"it reads a value on the host, or sizes a tensor by one ({name})")
            for index, length in _indices(name, args):
                self._require_within(name, index, length)
        out = operator(*args, **kwargs)
        # `torch.tensor(..., device=...)` shows only its last step.
        is_sent = name == "lift_fresh" and not out.is_cpu
        if name in ("_to_copy", "copy") and out.device != tensors[-1].device:
            is_sent = not (tensors[-1].is_cpu and tensors[-1].is_pinned())
        if is_sent:
            raise Refusal("it copies a tensor between the host and the device")
        return out

    def _require_within(self, name: str, index: Tensor, length: int) -> None:
        if index.device != self.device and index.dim():
            raise Refusal("it copies an index from the host to the device")
        if index.numel() and int(index.max()) >= length:
            raise Refusal(f"it indexes a tensor that has no rows for spare nodes ({name})")


def _reads_on_host(name: str, operator: Any, args: Any, kwargs: Any) -> bool:
    if name in _BY_INDICES:
        is_fill = name != "index" and args[2].dim() == 0 and args[2].is_cpu and len(args[1]) == 1
        return not is_fill and any(each is not None and each.dtype in _MASKS for each in args[1])
    if kwargs.get("output_size") is not None:
        return False
    tags = operator.tags
    return torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags


def _indices(name: str, args: Any) -> list[tuple[Tensor, int]]:
    """Each index that the operator takes, with the length that it indexes."""
    if name in _ALONG_A_DIMENSION and args[0].dim():
        return [(args[2], args[0].shape[args[1]])]
    if name in _FROM_A_TABLE:
        return [(args[1], args[0].shape[0])]
    pairs = zip(args[1], args[0].shape, strict=False) if name in _BY_INDICES else ()
    return [(index, n) for index, n in pairs if index is not None and index.dtype not in _MASKS]
