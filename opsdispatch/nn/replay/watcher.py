"""Dispatch modes for the trial runs of a model, which see each of torch's operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opsdispatch._compat.modes import DispatchMode, is_plain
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
    """Drops nothing, and draws constants. The draws for a padded tensor would be other ones.

    It also stops what would outlast a trial: a write to one of the `kept` tensors, which go by what
    they are called, and an index out of range, which would break the CUDA context.
    """

    def __init__(self, device: torch.device, kept: dict[str, list[Tensor]]) -> None:
        super().__init__()
        self.device = device
        self._kept = {_memory(x): name for name, own in kept.items() for x in own if x.numel()}

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = _name(operator), kwargs or {}
        if name == "native_dropout_backward":
            return args[0].clone()
        for written in _written(operator, args, kwargs):
            if what := self._kept.get(_memory(written)):
                raise Refusal(f"it writes to {what}")
        for index, length in _indices(name, args):
            if index.numel() and not -length <= int(index.min()) <= int(index.max()) < length:
                raise Refusal(f"its index for {name} fits only a certain number of nodes or edges")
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
    """It also stops what a capture cannot take, before one has begun."""

    def run(self, name: str, operator: Any, args: Any, kwargs: Any) -> Any:
        tensors = [each for each in args if isinstance(each, Tensor)]
        if any(each.device == self.device for each in tensors):
            if _reads_on_host(name, operator, args, kwargs):
                raise Refusal(f"it reads a value on the host, or sizes a tensor by one ({name})")
            if any(x.dim() and x.device != self.device for x, _ in _indices(name, args)):
                raise Refusal("it copies an index from the host to the device")
        out = operator(*args, **kwargs)
        # `torch.tensor(..., device=...)` shows only its last step.
        is_sent = name == "lift_fresh" and not out.is_cpu
        if name in ("_to_copy", "copy") and out.device != tensors[-1].device:
            is_sent = not (tensors[-1].is_cpu and tensors[-1].is_pinned())
        if is_sent:
            raise Refusal("it copies a tensor between the host and the device")
        return out


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _written(operator: Any, args: Any, kwargs: Any) -> list[Tensor]:
    target = args[0] if operator.overloadpacket.__name__.endswith("_") else kwargs.get("out")
    return [x for x in (target if isinstance(target, list | tuple) else [target]) if is_plain(x)]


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
