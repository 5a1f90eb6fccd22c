"""`edge_attention` and `edge_softmax` beside formulas with a row for each edge."""

import io
import math

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from opsdispatch import Edges, edge_attention, edge_softmax, explain, use_backend

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")


def plain_softmax(scores, targets, count):
    is_own = targets == torch.arange(count, device=targets.device)[:, None]
    dense = scores.masked_fill(~is_own.view(*is_own.shape, *[1] * (scores.dim() - 1)), -math.inf)
    has_edges = is_own.any(1).view(-1, *[1] * scores.dim())
    return (dense.masked_fill(~has_edges, 0).softmax(1) * has_edges).sum(0)


def plain(query, key, value, bias, index, scale=None):
    scale = max(query.shape[2], 1) ** -0.5 if scale is None else scale
    scores = (query[index[1]] * key[index[0]]).sum(2) * scale + bias
    messages = plain_softmax(scores, index[1], len(query))[:, :, None] * value[index[0]]
    return value.new_zeros(len(query), *value.shape[1:]).index_add(0, index[1], messages)


def ours(query, key, value, bias, edges, **options):
    return edge_attention(query, key, value, edges, bias=bias, **options)


def draw(device, sources=5, targets=7, count=19, heads=2, c=3, d=4):
    shapes = (targets, heads, c), (sources, heads, c), (sources, heads, d), (count, heads)
    tensors = [torch.randn(each, device=device).double().requires_grad_() for each in shapes]
    ends = [torch.randint(max(n - 1, 1), (count,), device=device) for n in (sources, targets)]
    return tensors, torch.stack(ends)


def check(function, tensors, index, edges=None, **tolerance):
    found, expected = function(*tensors, index if edges is None else edges), plain(*tensors, index)
    assert_close(found, expected, **tolerance)
    grads = (torch.autograd.grad(out.sin().sum(), tensors) for out in (found, expected))
    assert_close(*grads, **tolerance)


@pytest.mark.parametrize(
    "sizes",
    [
        (5, 7, 19, 2, 3, 4),
        (30, 2, 400, 3, 33, 17),
        (5, 7, 0, 2, 3, 4),
        (0, 3, 0, 1, 1, 1),
        (4, 0, 0, 2, 2, 2),
        (5, 7, 19, 0, 3, 4),
        (5, 7, 19, 2, 0, 4),
        (5, 7, 19, 2, 3, 0),
    ],
)
@pytest.mark.usefixtures("poisoned_allocations")
def test_values_and_gradients(device, sizes):
    tensors, index = draw(device, *sizes)
    check(ours, tensors, index)
    check(ours, tensors, index, Edges(index, sizes[:2]))


def test_both_passes_are_one_kernel_each(device):
    tensors, index = draw(device)
    ran = explain(lambda: ours(*tensors, index).sum().backward())
    assert [each.op for each in ran] == ["typed_attention", "typed_attention_gradients"]


def test_scale_strides_and_one_tensor_for_all(device):
    (x, _, _, bias), index = draw(device, 7, 7)
    x = x.detach().mT.contiguous().mT.requires_grad_()
    found, expected = ours(x, x, x, bias, index, scale=-2), plain(x, x, x, bias, index, -2)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(out.sin().sum(), x) for out in (found, expected)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_narrower_dtypes(device, dtype):
    tensors, index = draw(device, c=16, d=16)
    narrow = [each.to(dtype) for each in tensors]
    found, expected = ours(*narrow, index), plain(*[each.double() for each in narrow], index)
    assert found.dtype == dtype
    tolerance = {"rtol": 0, "atol": 16 * torch.finfo(dtype).eps}
    assert_close(found.double(), expected, **tolerance)
    assert_close(*(torch.autograd.grad(x.sum(), tensors) for x in (found, expected)), **tolerance)


def test_follows_autocast(device):
    tensors, index = draw(device)
    with torch.autocast(device.type, torch.bfloat16):
        found = ours(*[each.float() for each in tensors], index)
    assert found.dtype == torch.bfloat16
    assert_close(found.double(), plain(*tensors, index), rtol=0, atol=0.1)


def test_a_hub_in_half_precision(device):
    value = torch.tensor([0, 6], dtype=torch.float16, device=device).repeat(35_000).view(-1, 1, 1)
    index = torch.stack([torch.arange(70_000), torch.zeros(70_000, dtype=torch.int64)])
    assert edge_attention(value[:1], value, value, index).item() == 3


def test_groups_are_apart(device):
    scores = [0, -math.inf, -900, -math.inf, math.log(3), 900, -900, -math.inf]
    scores = torch.tensor(scores, device=device, requires_grad=True)
    index = torch.stack([torch.arange(8), torch.arange(8) % 4]).to(device)
    expected = torch.tensor([0.25, 0, 0.5, 0, 0.75, 1, 0.5, 0], device=device)
    zeros, value = torch.zeros(8, 1, 1, device=device), torch.eye(8, device=device)[:, None]
    by_attention = edge_attention(zeros[:5], zeros, value, index, bias=scores[:, None]).sum((0, 1))
    for found in edge_softmax(scores, index, num_targets=5), by_attention:
        assert_close(found, expected)
        (grad,) = torch.autograd.grad(found[:4].sum(), scores)
        assert_close(grad, grad.new_tensor([3 / 16, 0, 0.25, 0, -3 / 16, 0, -0.25, 0]))


@pytest.mark.parametrize("shape", [(19,), (19, 3), (19, 0), (0, 2)])
def test_softmax(device, shape):
    _, index = draw(device, count=shape[0])
    scores = torch.randn(shape, device=device).double().requires_grad_()
    expected = plain_softmax(scores, index[1], 7)
    for found in (
        edge_softmax(scores, index, num_targets=7),
        edge_softmax(scores, Edges(index, (5, 7))),
    ):
        assert_close(found, expected)
        grads = (
            torch.autograd.grad(x.sin().sum(), scores, retain_graph=True) for x in (found, expected)
        )
        assert_close(*grads)


def test_dropout_follows_the_seed_and_keeps_the_mean(device):
    count, zeros = 20_000, torch.zeros(20_000, 2, 1, device=device)
    index, ones = torch.arange(count, device=device).expand(2, -1), (zeros + 1).requires_grad_()

    def run(seed=None, dropout=0.3):
        if seed is not None:
            torch.manual_seed(seed)
        return edge_attention(zeros, zeros, ones, index, dropout=dropout)

    first, second, again = run(1), run(), run(1)
    assert torch.equal(first, again) and not torch.equal(first, second)
    assert_close(first.unique(), first.new_tensor([0, 1 / 0.7]))
    is_dropped = (first == 0).squeeze(2)
    assert abs(is_dropped.float().mean() - 0.3) < 0.01
    assert abs(is_dropped.all(1).float().mean() - 0.09) < 0.01  # the heads are independent
    assert_close(torch.autograd.grad(first.sum(), ones)[0], first)
    assert not run(dropout=1).any()


@pytest.mark.parametrize("dropout", [0, 0.4])
def test_derivatives_of_every_kind(device, dropout):
    tensors, index = draw(device, 3, 3, 5, 2, 2, 1)

    def function(*tensors):
        with torch.random.fork_rng([device] * (device.type == "cuda")):
            return ours(*tensors, index, dropout=dropout)

    options = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(function, tensors, check_fwd_over_rev=True, **options)


def test_the_reference_draws_the_same_dropout():
    tensors, index = draw("cpu")
    found = []
    for backend in "cpu", "reference":
        torch.manual_seed(3)
        out = ours(*tensors, index, dropout=0.5, backend=backend)
        found.append((out, torch.autograd.grad(out.sin().sum(), tensors)))
    assert_close(*found)


def test_a_backend_without_the_kernel_gets_the_composed_form(without_attention):
    tensors, index = draw("cpu")
    with use_backend(without_attention):
        ran = explain(check, ours, tensors, index)
    assert {(each.backend, each.op) for each in ran} == {
        (without_attention, "segment_sum"),
        (without_attention, "gathered_dot"),
    }


TRANSFORMS = {
    "grad": lambda f, *args: torch.func.grad(lambda *a: f(*a).sin().sum(), (0, 1, 2, 3))(*args),
    "jacrev": lambda f, *args: torch.func.jacrev(f, (1, 3))(*args),
    "hessian": lambda f, q, *rest: torch.func.hessian(lambda q: f(q, *rest).sin().sum())(q),
    "vmap": lambda f, q, *rest: torch.vmap(lambda q: f(q, *rest))(torch.stack([q, q.cos()])),
}


def with_softmax(query, key, value, bias, index):
    """The softmax's logarithm shifts each target's scores alike."""
    return ours(
        query, key, value, edge_softmax(bias, index, num_targets=query.shape[0]).log(), index
    )


@pytest.mark.parametrize("name", TRANSFORMS)
def test_torch_func(device, name):
    tensors, index = draw(device, 3, 3, 4, 1, 2, 2)
    args = [*[each.detach() for each in tensors], index]
    assert_close(TRANSFORMS[name](with_softmax, *args), TRANSFORMS[name](plain, *args))


def test_compiles_twice_for_any_number_of_graphs(device):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor" if device.type == "cuda" else "aot_eager")
    compiled = torch.compile(with_softmax, fullgraph=True, backend=counter)
    for more in 0, 1, 30, 9:
        check(compiled, *draw(device, 5 + more, 7 + 2 * more, 19 + 3 * more))
    assert counter.frame_count == 2


@pytest.mark.parametrize("how", ["trace", "export"])
@pytest.mark.filterwarnings("ignore:Converting.*Python")
def test_stored_program_takes_other_graphs(device, how):
    class Layer(torch.nn.Module):
        def forward(self, query, key, value, bias, index):
            return with_softmax(query, key, value, bias, index)

    (tensors, index), file = draw(device), io.BytesIO()
    args = *[each.detach() for each in tensors], index
    if how == "trace":
        torch.jit.save(torch.jit.trace(Layer(), args), file)
        loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    else:
        shapes = [{0: torch.export.Dim.DYNAMIC}] * 4 + [{1: torch.export.Dim.DYNAMIC}]
        torch.export.save(torch.export.export(Layer(), args, dynamic_shapes=shapes), file)
        loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    check(loaded, *draw(device, 9, 4, 30))


@pytest.mark.parametrize(
    ("row", "message"), [(0, r"edge_index\[0\].* 99"), (1, r"edge_index\[1\].* 99")]
)
def test_bad_index_raises(row, message):
    tensors, index = draw("cpu")
    index[row, 3] = 99
    with pytest.raises(ValueError, match="edge_attention.*" + message):
        ours(*tensors, index)


@pytest.mark.usefixtures("poisoned_allocations")
def test_warn_mode_gives_zeros_where_an_edge_is_bad(monkeypatch):
    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", "warn")
    tensors, index = draw("cpu")
    index[:, :2] = torch.tensor([[99, 1], [2, -1]])
    is_kept = (index[1] != 2) & (index[1] >= 0)
    with pytest.warns(RuntimeWarning):
        found = ours(*tensors, index), edge_softmax(tensors[3], Edges(index, (5, 7)))
    good = tensors[3][is_kept], index[:, is_kept]
    weights = torch.zeros_like(tensors[3]).index_put(
        (is_kept,), plain_softmax(good[0], good[1][1], 7)
    )
    expected = plain(*tensors[:3], *good), weights
    assert_close(found, expected)
    assert_close(
        *(torch.autograd.grad(a.sin().sum() + b.sin().sum(), tensors) for a, b in (found, expected))
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": torch.ones(7, 6).double()}, ValueError, r"query must be \[targets, H, C\]"),
        ({"key": torch.ones(5, 2, 4).double()}, ValueError, r"key must be \[sources, 2, 3\]"),
        ({"value": torch.ones(4, 2, 4).double()}, ValueError, r"value must be \[5, 2, D\]"),
        ({"value": torch.ones(5, 2, 4)}, TypeError, "value must have the dtype of query"),
        ({"query": torch.ones(7, 2, 3).cdouble()}, TypeError, "query must be float64"),
        ({"key": None}, TypeError, "key must be a tensor"),
        ({"bias": torch.ones(19).double()}, ValueError, r"bias must be \[E, H\] = \[19, 2\]"),
        ({"bias": torch.ones(19, 2).bool()}, TypeError, "bias must have the dtype of query"),
        ({"dropout": 1.5}, ValueError, "dropout must be between 0 and 1"),
        ({"scale": torch.ones(())}, TypeError, "scale must be a number"),
        ({"edges": Edges([[0], [0]], (5, 8))}, ValueError, r"the Edges has the size \(5, 8\)"),
    ],
)
def test_bad_arguments(change, error, message):
    tensors, index = draw("cpu")
    given = dict(zip(("query", "key", "value", "bias", "edges"), (*tensors, index), strict=True))
    with pytest.raises(error, match="edge_attention: " + message):
        edge_attention(**given | change)


def test_bad_arguments_of_softmax():
    (*_, scores), index = draw("cpu")
    with pytest.raises(ValueError, match="an edge index needs num_targets"):
        edge_softmax(scores, index)
    with pytest.raises(ValueError, match=r"scores must be \[E\] or \[E, H\] for 19 edges"):
        edge_softmax(scores[1:], index, num_targets=7)
    with pytest.raises(ValueError, match="the Edges has 7 targets, but num_targets is 8"):
        edge_softmax(scores, Edges(index, (5, 7)), num_targets=8)
    with pytest.raises(TypeError, match="scores must be float64"):
        edge_softmax(scores.long(), index, num_targets=7)


def test_meta_tensors_give_shapes():
    tensors, index = draw("cpu")
    *tensors, index = [each.to("meta") for each in (*tensors, index)]
    assert with_softmax(*tensors, index).shape == (7, 2, 4)
