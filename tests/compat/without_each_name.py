"""Imports opsdispatch without each private name in turn, and prints what goes wrong as JSON.

Each trial is a fork of this process, which has imported only torch and PyG. A name is hidden from
opsdispatch alone, since the installed torch goes on using it.
"""

import contextlib
import importlib.util
import io
import json
import os
import pickle
import sys
import traceback
import warnings
from pathlib import Path

import jinja2
import torch
import torch_geometric.nn as pyg

GRAPH = torch.tensor([[0, 1, 2, 2, 3], [1, 1, 0, 3, 3]])
PTR, TYPES = torch.tensor([0, 1, 4]), torch.tensor([1, 0, 1, 1, 0])
METADATA = ["a"], [("a", "to", "a")]

torch.set_num_threads(1)
warnings.simplefilter("ignore")
torch.manual_seed(0)
X, W = torch.randn(4, 4), torch.randn(2, 4, 4)
RGCN, HGT = pyg.RGCNConv(4, 4, 2), pyg.HGTConv(4, 4, METADATA, heads=2)
SUMS = pyg.HeteroConv(
    {
        ("a", str(n), "a"): conv(4, 4)
        for n, conv in enumerate([pyg.GCNConv, pyg.GATConv, *[pyg.SAGEConv] * 3])
    }
)


def hide(name):
    folder = Path(importlib.util.find_spec("opsdispatch").origin).parent / "_compat"
    spec = importlib.util.spec_from_file_location("opsdispatch._compat", folder / "__init__.py")
    sys.modules[spec.name] = compat = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(compat)
    find = compat.find

    def find_but_for_one(path, *args, **options):
        return find(path, *args, **{"on": object()} if path == name else options)

    compat.find = find_but_for_one
    return compat


def with_gradient(function):
    x = X.clone().requires_grad_()
    out = function(x)
    return out.detach(), *torch.autograd.grad(out.sin().sum(), x)


def workload(od):
    def products(x):
        typed = od.typed_matmul(x, od.Segments.from_types(TYPES[:4], 2), W)
        return od.grouped_matmul([od.segment_matmul(typed, PTR, W)], [W[0]])[0]

    def edges(x):
        plan = od.Edges(GRAPH, (4, 4))
        return od.edge_sum(x, plan, od.edge_dot(x, x, GRAPH)) * od.edge_sum(x, plan, reduce="mean")

    def squares(x):
        return od.segment_matmul(x, PTR, W).square().sum()

    eager = {
        "products": products,
        "sums": lambda x: od.segment_sum(x, PTR, GRAPH[0, :4], x[0]),
        "edges": edges,
        "scans": lambda x: od.linear_scan(x.cos(), od.scan(x, PTR), PTR),
        "RGCNConv": lambda x: od.accelerate(RGCN)(x, GRAPH, TYPES),
        "HGTConv": lambda x: od.accelerate(HGT)({"a": x}, {METADATA[1][0]: GRAPH})["a"],
        "HeteroConv": lambda x: od.accelerate(SUMS)(
            {"a": x}, dict.fromkeys(SUMS.convs.keys(), GRAPH)
        )["a"],
    }
    return {name: lambda f=f: with_gradient(f) for name, f in eager.items()} | {
        "grad": lambda: torch.func.grad(squares)(X),
        "jvp": lambda: torch.func.jvp(squares, (X,), (X.cos(),)),
    }


def trial(name):
    compat = hide(name)
    import opsdispatch.nn
    from opsdispatch.cli import main

    with contextlib.redirect_stdout(info := io.StringIO()):
        main(["info"])
    results = {}
    for step, run in workload(opsdispatch).items():
        try:
            results[step] = run()
        except Exception as error:
            results[step] = f"{type(error).__name__}: {error}"
    return dict(compat.USED), info.getvalue(), results


def in_a_fork(name):
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            with open(writing, "wb") as pipe:
                pickle.dump(trial(name), pipe)
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        found = pipe.read()
    os.waitpid(child, 0)
    return pickle.loads(found) if found else None


def faults(name, loss, expected):
    if (found := in_a_fork(name)) is None:
        yield "the import or `info` failed"
        return
    _, info, results = found
    if f"lacks {name}, so {loss}" not in info:
        yield "`info` does not give the reason"
    for step, result in results.items():
        if isinstance(result, str):
            if name not in result:
                yield f"{step}: {result}"
            continue
        try:
            torch.testing.assert_close(result, expected[step], rtol=1e-4, atol=1e-4)
        except AssertionError as error:
            yield f"{step}: {error}"


if __name__ == "__main__":
    # These load torch's lazy modules once, and not in every fork.
    torch.func.jvp(torch.func.grad(lambda x: x.sum()), (X,), (X,))
    # PyG compiles its two templates again for each class, which would take a third of a trial.
    compile_template, templates = jinja2.Environment.compile, {}

    def compile_once(environment, source, *args):
        if source not in templates:
            templates[source] = compile_template(environment, source, *args)
        return templates[source]

    jinja2.Environment.compile = compile_once
    pyg.GATv2Conv(4, 4)
    used, _, expected = in_a_fork(None)
    assert not any(isinstance(each, str) for each in expected.values()), expected
    print(json.dumps({name: list(faults(name, loss, expected)) for name, loss in used.items()}))
