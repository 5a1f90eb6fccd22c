"""What it takes to give an operator an autograd kernel, and to register types with the compiler."""

from collections.abc import Callable
from typing import Any

import torch

from opsdispatch._compat import MISSING, find, refusal, require

_IN_OPERATORS = "to differentiate compiled, exported or transformed calls"
_NO_FUNC = "torch.func refuses the functions"

below_autograd = require("torch._C:_AutoDispatchBelowAutograd", _IN_OPERATORS)
is_forward_grad_enabled = require("torch._C:_is_fwd_grad_enabled", _IN_OPERATORS)
set_forward_grad_enabled = require("torch.autograd.forward_ad:_set_fwd_grad_enabled", _IN_OPERATORS)
unpack_dual = require("torch:_unpack_dual", "to nest torch.func's forward mode")
allow_single_level_functions = require(
    "torch._functorch.utils:enable_single_level_autograd_function", "to run under torch.func"
)

_SINGLE_LEVEL = "torch.autograd.function:_SingleLevelFunction"
_Base: Any = find(_SINGLE_LEVEL, _NO_FUNC, torch.autograd.Function)
if _SINGLE_LEVEL in MISSING:
    allow_single_level_functions = refusal(_SINGLE_LEVEL, "to run under torch.func")
_key = find(
    "torch.autograd:Function._compiled_autograd_key", "compiled autograd refuses eager calls"
)


class Function(_Base):
    """A `torch.autograd.Function` without the host time of its `apply` in Python."""

    if _key is not None:
        _compiled_autograd_key = staticmethod(_key)


_allocate_size = find(
    "torch._library.fake_impl:allocate_size",
    "without fullgraph, a compiled convolution breaks the graph",
)


def new_dynamic_size() -> Any:
    """For an operator's fake kernel: a size that depends on the data and never leaves a layer.

    The public function breaks the graph unless `fullgraph` is set, lest code branch on the size.
    """
    context = torch.library.get_ctx()
    sizes = getattr(context, "_shape_env", None)
    return _allocate_size(sizes) if sizes and _allocate_size else context.new_dynamic_size()


_NO_PYTREES = "plans are not pytrees, so torch.export refuses them as inputs"
_register_node = find("torch.utils._pytree:register_pytree_node", _NO_PYTREES)
_attribute_key = find("torch.utils._pytree:GetAttrKey", _NO_PYTREES)


def register_pytree(
    kind: type,
    names: tuple[str, ...],
    flatten: Callable[[Any], tuple[list[Any], Any]],
    unflatten: Callable[[Any, Any], Any],
) -> None:
    """`names` are the attributes that hold the leaves."""

    def flatten_with_keys(value: Any) -> tuple[list[Any], Any]:
        leaves, context = flatten(value)
        return list(zip(map(_attribute_key, names), leaves, strict=False)), context

    if _register_node and _attribute_key:
        _register_node(
            kind,
            flatten,
            unflatten,
            serialized_type_name=f"opsdispatch.{kind.__name__}",
            flatten_with_keys_fn=flatten_with_keys,
        )
