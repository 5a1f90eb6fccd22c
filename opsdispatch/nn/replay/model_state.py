"""What a capture of a model depends on: its modules, their tensors, and where those lie."""

import contextlib
from collections.abc import Hashable, Iterator
from operator import attrgetter, is_
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy
from torch_geometric.nn import MessagePassing

from opsdispatch._compat import layers
from opsdispatch._compat.modes import is_plain
from opsdispatch._compat.tensors import tensor_guard
from opsdispatch.nn.replay.refusal import Refusal

_training, _requires_grad = attrgetter("training"), attrgetter("requires_grad")


def _holds_tensors(value: Any) -> bool:
    """GCN's cache is a tuple."""
    return isinstance(value[0] if type(value) is tuple and value else value, Tensor)


class ModelState:
    """A snapshot. Every call tests it, so it keeps flat lists that `map` goes through quickly."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.named = list(module.named_modules())
        self._modules = [each for _, each in self.named]
        self._convs = [each for each in self._modules if isinstance(each, MessagePassing)]
        self._tables = [table for each in self._modules for table in layers.tables_of(each)]
        entries = [(table, key) for table in self._tables for key in table]
        for own in (each.__dict__ for each in self._modules):
            self._tables.append(own)
            entries += [(own, key) for key, value in own.items() if _holds_tensors(value)]
        self._owners, self._keys = [own for own, _ in entries], [key for _, key in entries]
        self._values = list(self._current_values())
        self._all_tensors = [each for each in self._values if isinstance(each, Tensor)]
        self.tensors = list({id(x): x for x in self._all_tensors if _is_ready(x)}.values())
        """Its parameters, buffers and other tensors, each once."""
        self._form, self._layouts = self._current_form(), self._current_layouts()
        sizes, strides = ([own[kind] for own in self._layouts] for kind in range(2))
        self._guard = tensor_guard(self.tensors, sizes, strides)
        # A lazy module that has never been called keeps the hook that would set it up.
        called = [m for m in self._modules if not any(map(is_lazy, m.parameters(recurse=False)))]
        self._hooks = layers.hook_tables(called)

    def _current_values(self) -> Iterator[Any]:
        return map(dict.get, self._owners, self._keys)

    def _current_form(self) -> list[Any]:
        kinds: Any = map(type, self._modules), map(type, self._all_tensors), map(len, self._tables)
        return [*map(list, kinds), list(map(Tensor.data_ptr, self.tensors))]

    def _current_layouts(self) -> list[Any]:
        return [(list(x.shape), list(x.stride()), x.dtype) for x in self.tensors]

    def is_current(self) -> bool:
        """The guard is the quicker test, but also fails in another mode or for a frozen tensor."""
        return (
            all(map(is_, self._current_values(), self._values))
            and self._current_form() == self._form
            and (self._guard(*self.tensors) or self._current_layouts() == self._layouts)
        )

    def switches(self) -> Hashable:
        """Which modules are training, and which tensors are frozen."""
        return bytes(map(_training, self._modules)), bytes(map(_requires_grad, self.tensors))

    def require_no_hooks(self) -> None:
        if any(self._hooks):
            raise Refusal("one of its modules has a hook, or there is a global one")
        if any(conv.explain for conv in self._convs):
            raise Refusal("it has an explanation mask")

    def require_plain_tensors(self) -> None:
        for each in self._all_tensors:
            if isinstance(each, Parameter) and not (is_plain(each) or is_lazy(each)):
                raise Refusal(f"one of its parameters is a {type(each).__name__} or is not dense")

    def parameters(self) -> list[Tensor]:
        return [each for each in self.tensors if isinstance(each, Parameter)]

    def buffers(self) -> list[Tensor]:
        """The tensors that a forward pass may write to."""
        return [each for each in self.tensors if not isinstance(each, Parameter)]

    @contextlib.contextmanager
    def stand_ins(self) -> Iterator[list[Tensor]]:
        """Meanwhile the model has other tensors on the same memory, as new leaves of autograd.

        The real ones may have hooks, and DistributedDataParallel ties their gradients to a stream.
        """
        own = {id(each): _stand_in(each) for each in self.tensors}
        values = [own.get(id(each), each) for each in self._values]
        attributes = [dict(vars(each)) for each in self._modules]
        self._put(values)
        try:
            yield list(own.values())
            is_changed = not all(map(is_, self._current_values(), values))
            is_changed |= any(
                _holds_tensors(value) and not _holds_tensors(before.get(key))
                for each, before in zip(self._modules, attributes, strict=True)
                for key, value in vars(each).items()
            )
            if is_changed:
                raise Refusal("its forward pass stores a tensor in one of its modules")
        finally:
            self._put(self._values)

    def _put(self, values: list[Any]) -> None:
        for owner, key, value in zip(self._owners, self._keys, values, strict=True):
            owner[key] = value


def _is_ready(tensor: Tensor) -> bool:
    return not is_lazy(tensor) and is_plain(tensor)


def _stand_in(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Parameter):
        return Parameter(tensor.data, tensor.requires_grad)
    return tensor.data.requires_grad_(tensor.requires_grad)
