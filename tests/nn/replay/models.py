"""Small models, batches of changing sizes, and the comparison of a step with the eager one."""

import copy
import warnings

import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

from opsdispatch import accelerate, graphed
from opsdispatch.nn.replay.capacity import LEARNING_BATCHES

WIDTH = 16
NODES = {"paper": 90, "author": 60, "venue": 10}
EDGES = {
    ("author", "writes", "paper"): 200,
    ("paper", "cites", "paper"): 150,
    ("paper", "written_by", "author"): 200,
    ("paper", "appears_in", "venue"): 40,
}
METADATA = list(NODES), list(EDGES)


def _about(count, scale):
    return int(count * scale) + int(torch.randint(count // 10 + 1, ()))


def _edges(count, sources, targets, device):
    count = count if sources and targets else 0
    return torch.stack([torch.randint(max(n, 1), (count,)) for n in (sources, targets)]).to(device)


def rows(count, device, dtype=torch.float64, width=WIDTH):
    return torch.randn(count, width, dtype=dtype).to(device)


def typed_batch(device, scale=1, dtype=torch.float64, **counts):
    counts = {name: _about(count, scale) for name, count in NODES.items()} | counts
    x = {name: rows(count, device, dtype) for name, count in counts.items()}
    edges = {
        key: _edges(_about(count, scale), counts[key[0]], counts[key[2]], device)
        for key, count in EDGES.items()
    }
    return x, edges


def plain_batch(device):
    count = _about(90, 1)
    return rows(count, device), _edges(_about(300, 1), count, count, device)


class Typed(nn.Module):
    """Two layers, with `between(model, x)` for each type's rows after the first."""

    def __init__(self, conv=pyg.SAGEConv, between=None, **parts):
        super().__init__()
        self.layers = nn.ModuleList(
            pyg.HeteroConv({key: conv(WIDTH, WIDTH) for key in EDGES}) for _ in range(2)
        )
        self.norms = nn.ModuleDict({name: nn.LayerNorm(WIDTH) for name in NODES})
        self.between = between
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x_dict, edge_index_dict, **more):
        x = self.layers[0](x_dict, edge_index_dict, **more)
        x = {name: self.norms[name](each).tanh() for name, each in x.items()}
        if self.between:
            x = {name: self.between(self, each) for name, each in x.items()}
        return self.layers[1](x, edge_index_dict, **more)


class Stack(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.first, self.second = make(), make()

    def forward(self, x, edge_index, *more):
        x = tree_map_only(torch.Tensor, torch.tanh, self.first(x, edge_index, *more))
        return self.second(x, edge_index, *more)


def loss_of(out, used=("paper",)):
    outs = [out[name] for name in used] if isinstance(out, dict) else [out]
    return sum(each.sin().sum() for each in outs)


def step(model, batch, used=("paper",), **more):
    """The outputs, and the gradients of the inputs and the parameters."""
    model.zero_grad()
    inputs = [each for each in tree_leaves([batch, more]) if each.requires_grad]
    out = model(*batch, **more)
    loss_of(out, used).backward()
    grads = [each.grad for each in [*inputs, *model.parameters()]]
    for each in inputs:
        each.grad = None
    return {"out": out, "grads": grads}


class Pair:
    """A model behind `graphed`, and a copy in stock PyG that runs eagerly."""

    def __init__(self, model, device, accelerated=True, dtype=torch.float64):
        self.device, self.eager = device, model.to(device, dtype)
        self.model = copy.deepcopy(self.eager)
        self.graphed = graphed(accelerate(self.model) if accelerated else self.model)
        self.stats = self.graphed.stats

    def both(self):
        return self.model, self.eager

    def check(self, batch=None, *, replays, tolerance=1e-9, **options):
        batch, before = batch or typed_batch(self.device), self.stats.replayed
        found, expected = (step(each, batch, **options) for each in (self.graphed, self.eager))
        assert_close(found, expected, rtol=tolerance, atol=tolerance)
        if isinstance(found["out"], dict):
            assert list(found["out"]) == list(expected["out"])
        assert self.stats.replayed - before == replays
        return found

    def learn(self, make=typed_batch, **options):
        """Ends with the forward and the backward pass both captured."""
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "graphed")
            for place in range(LEARNING_BATCHES + 3):
                self.check(make(self.device), replays=place >= LEARNING_BATCHES, **options)
        return self
