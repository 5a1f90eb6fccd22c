"""Wrote the files in this folder, with commit 094cec3, torch 2.10.0, PyG 2.7.0 and Python 3.10.

They stand for what users have on their disks, so they are never to be rewritten: if one no longer
loads, mend the code. A new format gets a folder of its own. This script shows what they hold.
"""

import io
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

import opsdispatch as od
from opsdispatch import cli

FOLDER = Path(sys.argv[1])
NODES = {"author": 5, "paper": 6}
EDGE_TYPES = [("author", "writes", "paper"), ("paper", "written_by", "author")]
METADATA = list(NODES), EDGE_TYPES
PTR, TYPES = [0, 2, 2, 6], [2, 0, 2, 2, 0, 1]
ANY = torch.export.Dim.DYNAMIC

Inputs = tuple[Any, ...]
expected: dict[str, Any] = {}


def graph(nodes: int = 7, edges: int = 15) -> Inputs:
    return torch.randn(nodes, 4), torch.randint(nodes, (2, edges)), torch.randint(3, (edges,))


def typed_rows(rows: int = 6) -> Inputs:
    return torch.randn(rows, 4), torch.randint(3, (rows,))


def hetero_graph() -> Inputs:
    edges = {key: torch.randint(5, (2, 9)) for key in EDGE_TYPES}
    return {key: torch.randn(count, 4) for key, count in NODES.items()}, edges


def tokens() -> Inputs:
    return *(torch.randn(3, 6, 1, 2) / 2).unbind(), -torch.rand(6, 1), torch.rand(6, 1)


def randomised(module: nn.Module) -> Any:
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.5)  # biases and priors start constant
    return module


def expect(name: str, function: Callable[..., Any], *calls: Inputs) -> None:
    """Notes each call's results, and the gradients of the sum of their sines."""
    parameters = dict(function.named_parameters()) if isinstance(function, nn.Module) else {}
    expected[name] = []
    for call in calls:
        inputs = tree_map(lambda x: x.clone().requires_grad_(x.is_floating_point()), call)
        outputs = tree_leaves(function(*inputs))
        leaves = {str(place): x for place, x in enumerate(tree_leaves(inputs)) if x.requires_grad}
        leaves.update(parameters)
        loss = sum(each.sin().sum() for each in outputs)
        gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
        noted = {
            "inputs": inputs,
            "outputs": outputs,
            "gradients": dict(zip(leaves, gradients, strict=True)),
        }
        expected[name].append(tree_map(lambda x: x.detach().clone(), noted))


def pickled(name: str, model: nn.Module, *calls: Inputs) -> None:
    expect(name, od.accelerate(randomised(model)), *calls)
    torch.save(model, FOLDER / name)


def torchscript(name: str, program: Any, original: nn.Module, *calls: Inputs) -> None:
    """Leaves out the debug records, which name the source files."""
    expect(name, original, *calls)
    torch.jit.save(program, whole := io.BytesIO())
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(FOLDER / name, "w") as target:
        for entry in source.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                target.writestr(entry, source.read(entry))


def export(name: str, module: nn.Module, inputs: Inputs, shapes: Any = None) -> None:
    """Leaves out the stack traces, which name the source files."""
    program = torch.export.export(module, inputs, dynamic_shapes=shapes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, FOLDER / name)


def exported(name: str, module: nn.Module, *calls: Inputs, shapes: Any = None) -> None:
    expect(name, randomised(module), *calls)
    export(name, module, calls[0], shapes)


class Relational(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = pyg.RGCNConv(4, 2, 3)

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor) -> Any:
        return self.conv(x, edge_index, edge_attr.view(-1)).tanh()


class TwoGraphs(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = od.nn.RGCNConv(4, 4, 3, num_bases=2)
        self.second = od.nn.FastRGCNConv(4, 2, 3, aggr="sum")

    def forward(self, x: Tensor, one: Inputs, other: Inputs) -> Any:
        return self.second(self.first(self.first(x, *one).tanh(), *other), *one)


class Attention(nn.Module):
    """Takes the edges as a list, since an exported program's file cannot hold tuples as keys."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = od.nn.HGTConv(4, 4, METADATA, 2)

    def forward(self, x_dict: dict[str, Tensor], edges: list[Tensor]) -> Any:
        return self.conv(x_dict, dict(zip(EDGE_TYPES, edges, strict=True)))


class Planned(nn.Module):
    def forward(self, x: Tensor, w: Tensor, by_ptr: od.Segments, by_type: od.Segments) -> Any:
        return od.segment_matmul(x, by_ptr, w), od.typed_matmul(x, by_type, w)


class Functions(nn.Module):
    def forward(
        self, x: Tensor, w: Tensor, ptr: Tensor, types: Tensor, index: Tensor, *rest: Tensor
    ) -> Any:
        return (
            od.segment_matmul(x, ptr, w, w[:, 0]),
            od.typed_matmul(x, types, w),
            od.segment_sum(x, ptr, index, x[:, 0]),
            od.scan(x, ptr),
            od.scan(x, ptr, op="logsumexp", reverse=True),
            od.linear_scan(x.sigmoid(), x, ptr),
            *od.grouped_matmul([x, x[:2]], [w[0], w[1]]),
            *od.grouped_matmul([x], [w[2]], [w[2, 0]]),
            *od.gated_delta_scan(*rest, ptr),
        )


def functions_call(ptr: list[int]) -> Inputs:
    plan = torch.tensor(ptr), torch.randint(3, (6,)), torch.randint(6, (6,))
    return torch.randn(6, 4), torch.randn(3, 4, 2), *plan, *tokens()


def write_pickles() -> None:
    pickled("HeteroLinear.pickle.pt", pyg.HeteroLinear(4, 2, 3), typed_rows())
    pickled(
        "HeteroDictLinear.pickle.pt", pyg.HeteroDictLinear(4, 2, list(NODES)), hetero_graph()[:1]
    )
    pickled("RGCNConv.pickle.pt", pyg.RGCNConv(4, 2, 3), graph())
    pickled("FastRGCNConv.pickle.pt", pyg.FastRGCNConv(4, 2, 3, num_blocks=2), graph())
    pickled("HGTConv.pickle.pt", pyg.HGTConv(4, 4, METADATA, 2), hetero_graph())
    types = {key: torch.randint(3, (9, 1)) for key in EDGE_TYPES}
    pickled("to_hetero.pickle.pt", pyg.to_hetero(Relational(), METADATA), (*hetero_graph(), types))

    layer = randomised(od.nn.HGTConv(4, 4, METADATA, 2))
    expect("HGTConv.state_dict.pt", layer, hetero_graph())
    torch.save(layer.state_dict(), FOLDER / "HGTConv.state_dict.pt")


def write_holder() -> None:
    holder = nn.Module()
    holder.by_ptr, holder.by_type = od.Segments.from_ptr(PTR), od.Segments.from_types(TYPES, 3)
    x, w = torch.randn(6, 4), torch.randn(3, 4, 2)
    calls = {
        "segment_matmul": (x, torch.tensor(PTR), w),
        "typed_matmul": (x, torch.tensor(TYPES), w),
        "grouped_matmul": ([x, x[:2]], [w[0], w[1]]),
        "segment_sum": (x, torch.tensor(PTR)),
        "scan": (x, torch.tensor(PTR)),
        "linear_scan": (x.sigmoid(), x, torch.tensor(PTR)),
        "gated_delta_scan": (*tokens(), torch.tensor(PTR)),
    }
    for name, call in calls.items():
        setattr(holder, name, getattr(od, name))
        expect(name, getattr(od, name), call)
    torch.save(holder, FOLDER / "holder.pickle.pt")

    plans = holder.by_ptr, holder.by_type
    expect("Segments", lambda x, w: Planned()(x, w, *plans), (x, w))
    others = od.Segments.from_sizes([1, 4, 1]), od.Segments.from_types([0, 1, 1, 0, 2, 0], 3)
    export("Segments.pt2", Planned(), (x, w, *others))


def write_torchscript() -> None:
    """No `RGCNConv`: torch saves a scripted one, PyG's or ours, but cannot load it again."""
    layer = randomised(od.nn.HeteroLinear(4, 2, 3))
    torchscript("HeteroLinear.script.pt", torch.jit.script(layer), layer, typed_rows())
    calls = functions_call(PTR), functions_call([0, 1, 5, 6])
    torchscript("functions.trace.pt", torch.jit.trace(Functions(), calls[0]), Functions(), *calls)


def write_exports() -> None:
    shapes = {0: ANY}, {1: ANY}, {0: ANY}
    exported("RGCNConv.pt2", od.nn.RGCNConv(4, 2, 3), graph(), graph(9, 22), shapes=shapes)
    calls = [(graph()[0], graph()[1:], graph(edges=11)[1:]) for _ in range(2)]
    exported("two_graphs.pt2", TwoGraphs(), *calls)
    exported("HeteroLinear.pt2", od.nn.HeteroLinear(4, 2, 3), typed_rows(), typed_rows())
    exported("functions.pt2", Functions(), functions_call(PTR), functions_call([0, 1, 5, 6]))
    graphs = hetero_graph(), hetero_graph()
    exported("HGTConv.pt2", Attention(), *((x, list(edges.values())) for x, edges in graphs))


if __name__ == "__main__":
    torch.manual_seed(0)
    write_pickles()
    write_holder()
    write_torchscript()
    write_exports()
    torch.save(expected, FOLDER / "expected.pt")
    options = "bench forward --workload mini-batch --width 8 --device cpu --seconds 0.001 --json"
    cli.main([*options.split(), str(FOLDER / "bench.json")])
