"""Rewrites the graph of a `to_hetero` model, so that each layer's edge types are one call."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.nn import Module
from torch_geometric.nn import MessagePassing

from opsdispatch._compat.layers import CAN_INSPECT, child_of
from opsdispatch.nn.fusion.layer import Call, Group, run_layer
from opsdispatch.nn.fusion.linears import run_linears
from opsdispatch.nn.fusion.term import ADAPTERS, LINEARS


class FusedGraphModule(GraphModule):
    """Its `graph` and `code` stay PyG's, for TorchScript, pickles and `restore`.

    Only `forward` differs: outside TorchScript it runs a rewritten copy of the graph.
    """

    def recompile(self) -> Any:
        inputs = ", ".join(str(n.target) for n in self.graph.nodes if n.op == "placeholder")
        detour = f"if not torch.jit.is_scripting():\n    return self.fused_forward({inputs})\n"
        with self.graph.on_generate_code(
            lambda earlier: lambda body: [detour, *(earlier(body) if earlier else body)]
        ):
            super().recompile()
        own: Any = type(self)  # each instance has a class of its own
        forward, code = own.forward, super().recompile()
        fused = _rewritten(self).python_code("self")
        names = dict(fused.globals)
        exec(fused.src, names)
        own.forward, own.fused_forward = forward, names["forward"]
        return code

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, super().__reduce__()

    def __copy__(self) -> GraphModule:
        return _with_class(super().__copy__(), FusedGraphModule)


def _load(make: Callable[..., GraphModule], args: tuple[Any, ...]) -> GraphModule:
    return _with_class(make(*args), FusedGraphModule)


def _with_class(model: GraphModule, base: type[GraphModule]) -> GraphModule:
    name, model.__class__ = type(model).__name__, type(base.__new__(base))
    type(model).__name__ = name
    model.recompile()
    return model


def fuse_graph(model: Module) -> None:
    """Does nothing unless it is a plain `GraphModule` with several edge types to fuse."""
    if not isinstance(model, GraphModule) or type(model).__bases__ != (GraphModule,):
        return
    if any(_is_conv_layer(model, run) for run in _copies(model.graph)):
        _with_class(model, FusedGraphModule)


def restore_graph(model: Module) -> None:
    if isinstance(model, FusedGraphModule):
        _with_class(model, GraphModule)


def _copies(graph: Graph) -> Iterator[list[Node]]:
    """Each run of consecutive calls of sibling modules, none of which needs another's result."""
    run: dict[str, Node] = {}
    parent = ""
    for node in list(graph.nodes):  # the last is the output, which ends any run
        own, _, key = str(node.target).rpartition(".") if node.op == "call_module" else ("",) * 3
        if own != parent or key in run or any(x in run.values() for x in node.all_input_nodes):
            if len(run) > 1:
                yield list(run.values())
            run = {}
        if parent := own:
            run[key] = node


def _modules(model: Module, run: list[Node]) -> list[Module]:
    return [model.get_submodule(str(node.target)) for node in run]


def _is_conv_layer(model: Module, run: list[Node]) -> bool:
    convs = _modules(model, run)
    are_convs = all(isinstance(conv, MessagePassing) for conv in convs)
    return are_convs and any(type(conv) in ADAPTERS for conv in convs)


def _is_linear_layer(model: Module, run: list[Node]) -> bool:
    are_linear = all(type(each) in LINEARS for each in _modules(model, run))
    return are_linear and all(len(node.args) == 1 and not node.kwargs for node in run)


def _rewritten(model: GraphModule) -> Graph:
    graph = Graph()
    output = next(node for node in model.graph.nodes if node.op == "output")
    graph.output(graph.graph_copy(model.graph, {}), output.type)
    for run in list(_copies(graph)):
        path = str(run[0].target).rpartition(".")[0]
        keys = tuple(str(node.target).rpartition(".")[2] for node in run)
        if _is_conv_layer(model, run):
            groups, steps = _sums_over_types(run)
            calls = [(node.args, dict(node.kwargs)) for node in run]
            args = keys, path, calls, tuple(groups.values())
            _replace(graph, [*run, *steps], list(groups), path, _convs, args)
        elif _is_linear_layer(model, run):
            _replace(graph, run, run, path, _linears, (keys, [node.args[0] for node in run]))
    return graph


def _sums_over_types(run: list[Node]) -> tuple[dict[Node, Group], list[Node]]:
    """The results of the layer, each with the calls that it adds up, and the nodes that do so.

    Those follow the calls at once, and each is the only user of its operands. A residual or any
    other sum of the user's has an operand from elsewhere.
    """
    groups: dict[Node, Group] = {node: ((place,), False) for place, node in enumerate(run)}
    steps: list[Node] = []

    def is_open(value: Any) -> bool:
        is_result = isinstance(value, Node) and value in groups
        return is_result and len(value.users) == 1 and not groups[value][1]

    node = run[-1].next
    while node.op == "call_function" and len(node.args) == 2 and not node.kwargs:
        first: Any
        second: Any
        first, second = node.args
        if not is_open(first):
            break
        if node.target is torch.add and is_open(second) and first is not second:
            groups[node] = tuple(sorted([*groups.pop(first)[0], *groups.pop(second)[0]])), False
        elif (
            node.target is torch.div and type(second) is int and 1 < second == len(groups[first][0])
        ):
            groups[node] = groups.pop(first)[0], True
        else:
            break
        steps.append(node)
        node = node.next
    return groups, steps


def _replace(
    graph: Graph, old: list[Node], results: list[Node], path: str, function: Any, args: Any
) -> None:
    with graph.inserting_before(old[0]):
        call = graph.call_function(function, (graph.create_node("get_attr", path), *args))
        for place, result in enumerate(results):
            result.replace_all_uses_with(graph.call_function(operator.getitem, (call, place)))
    for node in reversed(old):
        graph.erase_node(node)


def _convs(
    parent: Module, keys: Sequence[str], path: str, arguments: Any, groups: Sequence[Group]
) -> list[Any]:
    child = child_of if CAN_INSPECT else getattr
    pairs = zip(keys, arguments, strict=True)
    calls = [Call(key, child(parent, key), args, kwargs) for key, (args, kwargs) in pairs]
    return run_layer(path, calls, groups, _combine)


def _combine(parts: list[Tensor], is_mean: bool) -> Tensor:
    total = functools.reduce(torch.add, parts)
    return torch.div(total, len(parts)) if is_mean else total


def _linears(parent: Module, keys: Sequence[str], xs: Sequence[Any]) -> list[Tensor]:
    return run_linears([getattr(parent, key) for key in keys], xs)
