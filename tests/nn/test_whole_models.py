"""Random stacks of the five layers, trained side by side with PyG's."""

import copy
import itertools
import random
from functools import partial

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close

from opsdispatch import accelerate, explain

WIDTH, STEPS = 8, 3
KINDS = ["HeteroLinear", "HeteroDictLinear", "RGCNConv", "FastRGCNConv", "HGTConv"]


class Schema:
    def __init__(self, draw):
        self.node_types = list("abcd")[: draw.randint(2, 4)]
        possible = list(itertools.product(self.node_types, ["to", "by"], self.node_types))
        self.edge_types = draw.sample(possible, draw.randint(2, 5))
        self.relations = draw.randint(2, 4)

    def batch(self, draw, device, least=0):
        """Features, edges, relations and row types. Below `least` = 2, any may be empty."""

        def integers(bound, count):
            return torch.randint(max(bound, 1), (count,)).to(device)

        sizes = {key: draw.choice([least, 3, 6, 9, 14]) for key in self.node_types}
        sizes[self.edge_types[0][0]] += 2  # PyG's HGTConv needs a source
        x = {key: torch.randn(n, WIDTH, dtype=torch.float64).to(device) for key, n in sizes.items()}
        edges, relations = {}, {}
        for key in self.edge_types:
            ends = sizes[key[0]], sizes[key[2]]
            count = draw.choice([least, 4, 15, 40]) if all(ends) else 0
            edges[key] = torch.stack([integers(n, count) for n in ends])
            relations[key] = integers(draw.randint(1, self.relations), count)
        return x, edges, relations, {key: integers(3, n) for key, n in sizes.items()}


class Stage(torch.nn.Module):
    """One layer, whose results replace the features of some node types."""

    def __init__(self, draw, schema, kind):
        super().__init__()
        self.kind, self.edge_type = kind, draw.choice(schema.edge_types)
        bias = draw.random() < 0.7
        if kind == "HeteroLinear":
            self.layer = pyg.HeteroLinear(WIDTH, WIDTH, 3, bias=bias)
        elif kind == "HeteroDictLinear":
            self.layer = pyg.HeteroDictLinear(WIDTH, WIDTH, schema.node_types, bias=bias)
        elif kind == "HGTConv":
            metadata = schema.node_types, schema.edge_types
            self.layer = pyg.HGTConv(WIDTH, WIDTH, metadata, draw.choice([1, 2]))
        else:
            options = draw.choice([{}, {"num_bases": 2}, {"num_blocks": 2}])
            options |= {"aggr": draw.choice(["mean", "sum"]), "root_weight": draw.random() < 0.6}
            self.layer = getattr(pyg, kind)(WIDTH, WIDTH, schema.relations, bias=bias, **options)

    def forward(self, x, edges, relations, types):
        source, _, target = self.edge_type
        if self.kind == "HeteroLinear":
            out = {target: self.layer(x[target], types[target])}
        elif self.kind == "HeteroDictLinear":
            out = self.layer(x)
        elif self.kind == "HGTConv":
            out = self.layer(x, edges)
        else:
            own = x[source] if source == target else (x[source], x[target])
            out = {target: self.layer(own, edges[self.edge_type], relations[self.edge_type])}
        return {key: out[key].tanh() if key in out else x[key] for key in x}


class Stack(torch.nn.Module):
    def __init__(self, draw, schema, kinds):
        super().__init__()
        stages = [Stage(draw, schema, kind) for kind in kinds]
        if draw.random() < 0.3:
            stages.append(draw.choice(stages))  # shared weights
        self.stages, self.result = torch.nn.ModuleList(stages), stages[-1].edge_type[2]
        for parameter in self.parameters():
            torch.nn.init.normal_(parameter, std=0.4)

    def forward(self, x, *graph):
        for stage in self.stages:
            x = stage(x, *graph)
        return x[self.result]


def train(model, batches, wrap=lambda model: model):
    """All that each step lets a user see."""
    model, history, fired = copy.deepcopy(model), [], []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)
    parameters, run = dict(model.named_parameters()), wrap(model)

    def watch(name, tensor):
        tensor.register_hook(lambda grad: fired.append((name, grad is None)))

    for name, parameter in parameters.items():
        watch(name, parameter)
    for features, *graph in batches:
        x = {key: each.clone().requires_grad_() for key, each in features.items()}
        for key, each in x.items():
            watch(key, each)
        optimizer.zero_grad()
        out = run(x, *graph)
        out.sin().sum().backward()
        grads = {name: copy.deepcopy(each.grad) for name, each in (parameters | x).items()}
        optimizer.step()
        after = copy.deepcopy(model.state_dict())
        history.append(({"out": out.detach(), "grads": grads, "after": after}, sorted(fired)))
        fired.clear()
    return history


def draw_case(seed, device, kinds=None, least=0):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    schema = Schema(draw)
    kinds = kinds or draw.choices(KINDS, k=draw.randint(2, 5))
    model = Stack(draw, schema, kinds).double().to(device)
    return model, [schema.batch(draw, device, least) for _ in range(STEPS)]


def assert_fused(model, batch):
    """Each stage, run by itself, must use the kernel that only its fused path has."""
    for stage in model.stages:
        wanted = "segment_sum" if "Conv" in stage.kind else "_matmul"
        assert any(wanted in entry.op for entry in explain(stage, *batch)), stage


def assert_same_history(ours, theirs):
    for (values, fired), (expected, expected_fired) in zip(ours, theirs, strict=True):
        assert_close(values, expected, rtol=1e-8, atol=1e-8)
        assert fired == expected_fired


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.usefixtures("poisoned_allocations")
def test_eager(device, seed):
    model, batches = draw_case(seed, device)
    assert_same_history(train(model, batches, accelerate), train(model, batches))
    assert_fused(accelerate(model), batches[0])


def compiled(model, **options):
    torch.compiler.reset()
    return torch.compile(model, **{"backend": "aot_eager", **options})


def compiled_ours(model, **options):
    run = compiled(accelerate(model), fullgraph=True, **options)

    def checked(*inputs):
        outs = []
        assert explain(lambda: outs.append(run(*inputs))), "PyG's own code ran"
        return outs[0]

    return checked


@pytest.mark.parametrize("seed", [2, 7])
def test_compiled_as_pygs_where_that_is_one_graph(device, seed):
    kinds = ["FastRGCNConv", "HeteroDictLinear", "FastRGCNConv", "HeteroDictLinear"]
    model, batches = draw_case(seed, device, kinds, least=2)
    expected = train(model, batches, partial(compiled, fullgraph=True, dynamic=True))
    assert any(grad is None for grad in expected[0][0]["grads"].values())
    assert_same_history(train(model, batches, partial(compiled_ours, dynamic=True)), expected)


def test_compiled_as_pygs_eager_code_where_that_breaks_the_graph(device):
    """At a graph break, torch turns a gradient of None into zeros. One graph has no such place."""
    kinds = ["RGCNConv", "HGTConv", "HeteroDictLinear", "HeteroLinear"]
    model, batches = draw_case(1, device, kinds, least=2)
    ours = train(model, batches, partial(compiled_ours, dynamic=True))
    # torch calls the hook of every input of a compiled graph, with None if nothing reaches it.
    reached = [(values, [each for each in fired if not each[1]]) for values, fired in ours]
    assert any(grad is None for grad in ours[0][0]["grads"].values())
    assert_same_history(reached, train(model, batches))

    ((expected, _),) = train(model, batches[:1], compiled)
    assert_close(ours[0][0]["out"], expected["out"])
    for name, grad in expected["grads"].items():
        if (own := ours[0][0]["grads"][name]) is None:
            assert grad is None or not grad.any()
        else:
            assert_close(own, grad)
