"""The edge functions under torch's compiler, exporter, tracer and `torch.func`."""

import io
import logging

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim
from torch.testing import assert_close

from opsdispatch import Edges, edge_dot, edge_sum

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")

kinds = pytest.mark.parametrize("kind", ["index", "given", "inside"])


class Layer(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.builds = kind == "inside"

    def forward(self, x, y, edges):
        if self.builds:
            edges = Edges(edges, (x.shape[0], y.shape[0]))
        weighted = edge_sum(x, edges, edge_dot(x, y, edges), num_targets=y.shape[0])
        return weighted * edge_sum(x, edges, reduce="mean", num_targets=y.shape[0])


def plain(x, y, index):
    def total(terms):
        return torch.zeros_like(y).index_add(0, index[1], terms)

    rows = x[index[0]]
    means = total(rows) / total(torch.ones_like(rows)).clamp(min=1)
    return total(rows * (rows * y[index[1]]).sum(-1, keepdim=True)) * means


def draw(kind, device, sources=5, targets=7, count=11):
    """The layer's arguments, and the edge index."""
    x, y = (
        torch.randn(n, 2, 3, device=device).double().requires_grad_() for n in (sources, targets)
    )
    index = torch.stack([torch.randint(n, (count,), device=device) for n in (sources, targets)])
    return (x, y, Edges(index, (sources, targets)) if kind == "given" else index), index


def check(layer, args, index):
    found, expected = layer(*args), plain(*args[:2], index)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(out.sin().sum(), args[:2]) for out in (found, expected)))


def without_gradients(args):
    return args[0].detach(), args[1].detach(), args[2]


@kinds
def test_compiles_twice_for_any_number_of_graphs(device, kind):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor" if device.type == "cuda" else "aot_eager")
    compiled = torch.compile(Layer(kind), fullgraph=True, backend=counter)
    for more in 0, 0, 1, 30, 9, 200:
        check(compiled, *draw(kind, device, 5 + more, 7 + 2 * more, 11 + 3 * more))
    assert counter.frame_count == 2


def test_plan_passes_between_eager_and_compiled_code(device):
    torch.compiler.reset()
    options = {"fullgraph": True, "backend": "aot_eager"}
    (x, y, _), index = draw("index", device)
    edges = torch.compile(lambda index: Edges(index, (5, 7)), **options)(index)
    compiled = torch.compile(Layer("given"), **options)
    for layer in Layer("given"), compiled, Layer("given"):
        check(layer, (x, y, edges), index)


@kinds
@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_is_saved_and_takes_other_graphs(device, monkeypatch, kind, strict):
    # torch warns that it unpickles the example inputs, with a bad format that pytest raises for.
    monkeypatch.setattr(logging.getLogger("torch._export.serde.serialize"), "disabled", True)
    args, _ = draw(kind, device)
    count, nodes = Dim("count"), None if kind == "given" else {0: Dim.DYNAMIC}
    shapes = nodes, nodes, [{0: count}, {0: count}] if kind == "given" else {1: count}
    example = args if strict else without_gradients(args)
    program = torch.export.export(Layer(kind), example, dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    check(loaded, *draw(kind, device, count=20))
    if kind != "given":
        check(loaded, *draw(kind, device, 9, 4, 30))


@pytest.mark.parametrize("kind", ["index", "inside"])
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning", "ignore:Converting.*Python integer")
def test_trace_takes_other_graphs(device, kind):
    traced = torch.jit.trace(Layer(kind), draw(kind, device)[0])
    torch.jit.save(traced, file := io.BytesIO())
    for layer in traced, torch.jit.load(io.BytesIO(file.getvalue())):
        check(layer, *draw(kind, device, 9, 4, 30))


def test_trace_refuses_what_no_kernel_could_read():
    (x, y, index), _ = draw("index", "cpu")
    weight = x.new_ones(11, 2)
    dot = torch.jit.trace(lambda *args: edge_dot(*args), (x, y, index))
    total = torch.jit.trace(lambda *args: edge_sum(*args), (y, index, weight))
    for call, args, message in [
        (dot, (x[:, :1], y[:, :1], index), "3 cannot be cut into 2 heads"),
        (dot, (x, y, index.double()), "must hold integers"),
        (dot, (x, y, index.T), r"must be \[2, E\]"),
        (total, (y, index, x.new_ones(11, 4)), "6 cannot be cut into 4 heads"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call(*args)


@pytest.mark.parametrize("how", ["trace", "export"])
def test_program_that_holds_a_plan_refuses_other_rows(device, how):
    (x, y, edges), index = draw("given", device)

    class Holder(torch.nn.Module):
        def forward(self, x, y):
            return edge_sum(x, edges, edge_dot(x, y, edges)) * edge_sum(x, edges, reduce="mean")

    if how == "trace":
        program = torch.jit.trace(Holder(), (x, y))
    else:
        program = torch.export.export(Holder(), (x, y)).module()
    check(program, (x, y), index)
    for rows in (x[:3], y), (x, y[:3]), (x[:1], y), (x, y[:1]):
        with pytest.raises((RuntimeError, AssertionError)):
            program(*rows)
    check(Holder(), (x, y), index)


TRANSFORMS = {
    "grad": lambda f, *args: torch.func.grad(lambda *a: f(*a).sum(), (0, 1))(*args),
    "jacrev": lambda f, *args: torch.func.jacrev(f, (0, 1))(*args),
    "jvp": lambda f, x, y, e: torch.func.jvp(lambda x, y: f(x, y, e), (x, y), (x.cos(), y.cos())),
    "hessian": lambda f, x, y, e: torch.func.hessian(lambda x: f(x, y, e).sum())(x),
    "vmap": lambda f, x, y, e: torch.vmap(f, (0, None, None))(torch.stack([x, x.cos()]), y, e),
}


@kinds
@pytest.mark.parametrize("name", TRANSFORMS)
def test_torch_func(device, kind, name):
    args, index = draw(kind, device, 3, 2, 4)
    x, y, edges = without_gradients(args)
    assert_close(TRANSFORMS[name](Layer(kind), x, y, edges), TRANSFORMS[name](plain, x, y, index))
    check(Layer(kind), args, index)  # the plan has kept nothing of the transform


def test_vmap_over_graphs(device):
    ((x, y, first), _), (_, second) = draw("index", device), draw("index", device)
    found = torch.vmap(Layer("index"), (None, None, 0))(x, y, torch.stack([first, second]))
    expected = torch.stack([plain(x, y, first), plain(x, y, second)])
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(out.sum(), (x, y)) for out in (found, expected)))
