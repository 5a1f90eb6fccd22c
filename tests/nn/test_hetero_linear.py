import copy
import pickle

import pytest
import torch
import torch_geometric
import torch_geometric.nn as pyg
from torch.testing import assert_close

from opsdispatch import Segments, explain
from opsdispatch.nn import HeteroLinear


def twins(device, *args, **kwargs):
    for kind in (HeteroLinear, pyg.HeteroLinear):
        torch.manual_seed(1)
        yield kind(*args, **kwargs).to(device)


@pytest.fixture
def batch(device):
    """Of five types, the last has no rows."""
    return torch.randn(24, 8, device=device), torch.randint(4, (24,), device=device)


@pytest.mark.parametrize("in_channels", [8, -1])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bias": False},
        {"weight_initializer": "glorot"},
        {"weight_initializer": "uniform", "bias_initializer": "zeros"},
        {"weight_initializer": "kaiming_uniform", "bias_initializer": None},
    ],
)
def test_matches_pyg_from_the_same_seed(device, batch, in_channels, options):
    x, types = batch
    results, texts = [], []
    for layer in twins(device, in_channels, 16, 5, **options):
        out = layer(x.requires_grad_(), types)
        grads = torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])
        results.append((out, grads, layer.state_dict()))
        texts.append(repr(layer))
    assert_close(*results, rtol=1e-4, atol=1e-4)
    assert texts[0] == texts[1]


@pytest.mark.parametrize("option", ["weight_initializer", "bias_initializer"])
def test_unknown_initializer_raises(option):
    with pytest.raises(RuntimeError, match="initializer 'nope' not supported"):
        HeteroLinear(8, 16, 5, **{option: "nope"})


@pytest.mark.parametrize("flag", [None, False, True])
def test_use_segment_matmul_changes_nothing(device, batch, monkeypatch, flag):
    ours, theirs = twins(device, 8, 16, 5)
    expected = theirs(*batch)
    monkeypatch.setattr(torch_geometric.backend, "use_segment_matmul", flag)
    assert [entry.op for entry in explain(ours, *batch)] == ["segment_matmul"]
    assert_close(ours(*batch), expected)
    assert torch_geometric.backend.use_segment_matmul is flag


def test_repr_of_a_lazy_layer_gains_its_width(device, batch):
    for layer in twins(device, -1, 16, 5, bias=False):
        assert repr(layer) == "HeteroLinear(-1, 16, num_types=5, bias=False)"
        layer(*batch)
        assert repr(layer) == "HeteroLinear(8, 16, num_types=5, bias=False)"


def test_state_dict_loads_both_ways(device, batch):
    ours, theirs = twins(device, 8, 16, 5)
    for source, destination in ((ours, theirs), (theirs, ours)):
        source.reset_parameters()
        destination.load_state_dict(source.state_dict())
        assert_close(ours(*batch), theirs(*batch))


def test_lazy_layer_keeps_what_was_loaded(device, example):
    f, layer = example(device), HeteroLinear(-1, 1, 3, bias=False).to(device)
    layer.load_state_dict(layer.state_dict())
    layer.load_state_dict({"weight": f.w})
    assert (layer(f.x, f.types).tolist(), layer.in_channels) == (f.out, 2)


@pytest.mark.parametrize("in_channels", [8, -1])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_copies_work(device, batch, in_channels, duplicate):
    layer = HeteroLinear(in_channels, 16, 5)
    outs = []
    for each in (duplicate(layer), layer):
        torch.manual_seed(1)
        outs.append(each.to(device)(*batch))
    assert_close(*outs)


@pytest.mark.parametrize(
    "convert",
    [
        lambda layer: layer,
        torch.jit.script,
        lambda layer: torch.compile(layer, fullgraph=True, backend="aot_eager"),
    ],
    ids=["eager", "script", "compile"],
)
def test_any_leading_shape(device, batch, convert):
    torch.compiler.reset()
    (x, types), (ours, theirs) = batch, twins(device, 8, 16, 5)
    run, expected = convert(ours), theirs(x, types)
    assert_close(run(x, types), expected)
    assert_close(run(x.view(2, 3, 4, 8), types.view(2, 3, 4)), expected.view(2, 3, 4, 16))
    assert_close(run(x[0], types[0]), expected[0])
    assert run(x[:0], types[:0]).shape == (0, 16)


def test_takes_a_plan_and_does_not_trust_is_sorted(device, batch):
    (x, types), (ours, theirs) = batch, twins(device, 8, 16, 5)
    ours.is_sorted = True
    assert_close(ours(x, types), theirs(x, types))
    assert_close(ours(x, Segments.from_types(types, 5)), theirs(x, types))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_gives_pygs_dtype(device, batch, dtype):
    (x, types), layers = batch, twins(device, 8, 16, 5)
    with torch.autocast(device.type, torch.bfloat16):
        outs = [layer(x.to(dtype), types) for layer in layers]
    assert_close(*outs, rtol=0.02, atol=0.02)


def test_bad_types_raise():
    layer = HeteroLinear(2, 1, 3)
    with pytest.raises(ValueError, match=r"type_vec\[1\] is 3"):
        layer(torch.ones(2, 2), torch.tensor([0, 3]))
    with pytest.raises(ValueError, match=r"type_vec must have the shape \[2, 3\]"):
        layer(torch.ones(2, 3, 2), torch.zeros(3, 2, dtype=torch.int64))
