"""The layers under torch's compiler, tracers and autograd tools."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

from opsdispatch import explain

convs = pytest.mark.parametrize("name", ["RGCNConv", "HGTConv"])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("name", "options", "kind", "backend"),
    [
        ("RGCNConv", {}, "features", "inductor"),
        ("RGCNConv", {"num_blocks": 2, "decomposed_layers": 2}, "weighted", "aot_eager"),
        ("FastRGCNConv", {"num_bases": 2}, "featureless", "aot_eager"),
        pytest.param("RGCNConv", {"num_blocks": 2}, "weighted", "inductor", marks=pytest.mark.gpu),
        pytest.param(
            "RGCNConv", {"num_bases": 2}, "featureless", "inductor", marks=pytest.mark.gpu
        ),
    ],
    ids=["inductor", "weighted blocks", "featureless bases", "inductor blocks", "inductor bases"],
)
def test_compile(device, twins, graph, features, outcome, name, options, kind, backend):
    layer = twins(name, 16, 16, 4, device=device, **options)[0]
    compiled = torch.compile(layer, fullgraph=True, backend=backend)

    def check(edges):
        x, *rest = graph(device, edges)
        rest += [features(edges, device=device)] * (kind == "weighted")
        inputs = None if kind == "featureless" else x, *rest
        expected = outcome(layer, *inputs)
        for _ in range(2):  # the program must not have overwritten the plan that was kept
            assert_close(outcome(compiled, *inputs), expected)
        assert explain(compiled, *inputs), "PyG's own forward ran"

    check(60)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(60)
    if kind == "weighted":
        check(35)
        with torch.compiler.set_stance("fail_on_recompile"):
            check(90)


@pytest.mark.parametrize("name", ["RGCNConv", "HGTConv", "HeteroDictLinear"])
def test_one_graph_even_without_fullgraph(case, outcome, name):
    c, counter = case(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(c.ours, backend=counter)
    assert_close(outcome(compiled, *c.inputs), outcome(c.theirs, *c.inputs))
    assert counter.frame_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["HeteroDictLinear", "FastRGCNConv", "HGTConv"])
def test_inductors_gpu_code_equals_stock(cuda, case, outcome, name):
    c = case(cuda)
    assert_close(outcome(torch.compile(c.ours), *c.inputs), outcome(c.theirs, *c.inputs))


@pytest.mark.parametrize("name", ["RGCNConv"])
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_layer_takes_other_graphs(device, case, graph, name, strict):
    c, nodes, edges = case(device), torch.export.Dim.DYNAMIC, torch.export.Dim.DYNAMIC
    shapes = {0: nodes}, {1: edges}, {0: edges}
    program = torch.export.export(c.ours, c.inputs, dynamic_shapes=shapes, strict=strict).module()
    for inputs in c.inputs, graph(device, 35, 20, 20):
        assert_close(program(*inputs), c.theirs(*inputs))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", ["RGCNConv", "FastRGCNConv"])
def test_a_traced_layer_takes_other_graphs(case, graph, name):
    c, other = case(), graph("cpu", 35, 20, 20)
    traced = torch.jit.trace(c.ours, c.inputs)
    assert_close(traced(*other), c.theirs(*other))
    assert "opsdispatch::" not in str(traced.inlined_graph)


@pytest.mark.parametrize("name", ["RGCNConv", "HGTConv", "HeteroDictLinear"])
def test_torch_func(device, case, name):
    c = case(device)
    x, *edges = c.inputs
    x, batch = tree_map(torch.detach, x), tree_map(lambda it: torch.stack([it, -it]).detach(), x)
    results = []
    for layer in c.ours, c.theirs:
        parameters = {key: each.detach() for key, each in layer.named_parameters()}

        def loss(parameters, x, layer=layer):
            out = torch.func.functional_call(layer, parameters, (x, *edges))
            return sum(each.sin().sum() for each in tree_leaves(out))

        grad = torch.func.grad(loss)
        each_sample = torch.func.vmap(grad, (None, 0))(parameters, batch)
        results.append((each_sample, torch.func.jvp(grad, (parameters, x), (parameters, x))))
    assert_close(*results)


@convs
def test_second_derivatives(device, case, assert_same, name):
    def slope(layer, x, *edges):
        loss = sum(each.sin().sum() for each in tree_leaves(layer(x, *edges)))
        return torch.autograd.grad(loss, tree_leaves(x), create_graph=True)

    c = case(device)
    assert_same(c.ours, c.theirs, *c.inputs, call=slope, tolerance=1e-7)


@convs
def test_checkpointing(device, case, assert_same, name):
    def call(layer, *inputs):
        return checkpoint(layer, *inputs, use_reentrant=False)

    c = case(device)
    assert_same(c.ours, c.theirs, *c.inputs, call=call)


@convs
@pytest.mark.parametrize("inference_edges", [False, True])
def test_training_after_inference_mode(device, case, outcome, name, inference_edges):
    c = case(device)
    x, *edges = c.inputs
    with torch.inference_mode():
        edges = tree_map(torch.clone, edges) if inference_edges else edges
        assert_close(c.ours(x, *edges), c.theirs(*c.inputs))
    assert_close(outcome(c.ours, x, *edges), outcome(c.theirs, *c.inputs))


@convs
def test_the_default_device_does_not_matter(device, case, name):
    c = case(device)
    with torch.device("meta"):
        out = c.ours(*c.inputs)
    assert_close(out, c.theirs(*c.inputs))
