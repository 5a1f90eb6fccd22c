"""The values and gradients of `grouped_matmul`."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

from opsdispatch import explain, grouped_matmul
from opsdispatch.conformance.harness.judge import require_close
from opsdispatch.conformance.oracles import products as oracle
from opsdispatch.plugin import FLOAT_DTYPES

widths = st.sampled_from([0, 1, 8, 64]) | st.integers(0, 64)
row_counts = st.sampled_from([0, 1, 127, 128, 129]) | st.integers(0, 40)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@settings(max_examples=30)
@given(
    groups=st.lists(st.tuples(row_counts, widths, widths, st.booleans()), max_size=5),
    data=st.data(),
)
def test_values_and_gradients_match_float64(
    device, poisoned_allocations, draw_leaf, dtype, groups, data
):
    torch.manual_seed(sum(map(sum, groups)))
    operands = []
    for rows, k, n, biased in [*groups, (3, 64, 64, False)]:
        shapes = [(rows, k), (k, n), (n,), (rows, n)]
        x, w, b, grad = (draw_leaf(data, shape, dtype, device) for shape in shapes)
        operands.append((x, w, b if biased else None, grad))
    inputs, others, biases, grads = zip(*operands, strict=True)
    outs = grouped_matmul(inputs, others, biases)
    torch.autograd.backward(outs, grads)
    with torch.no_grad():
        for out, (x, w, b, grad) in zip(outs, operands, strict=True):
            assert (out.dtype, out.device) == (dtype, device)
            require_close("out", out, oracle.matmul(x, w, b))
            require_close("dx", x.grad, oracle.matmul(grad, w.T))
            require_close("dw", w.grad, oracle.matmul(x.T, grad))
            if b is not None:
                require_close("db", b.grad, oracle.column_sums(grad))


def make(device, shapes=((4, 3, 2), (2, 1, 5), (3, 5, 3)), dtype=torch.float32):
    """Inputs, others and biases, with small integers so that every result is exact."""

    def leaf(*shape):
        return torch.randint(1, 4, shape, device=device).to(dtype).requires_grad_()

    groups = [(leaf(rows, k), leaf(k, n), leaf(n)) for rows, k, n in shapes]
    return tuple(map(list, zip(*groups, strict=True)))


def plain(inputs, others, biases):
    return [x @ w + b for x, w, b in zip(inputs, others, biases, strict=True)]


def gradients(outs, operands):
    leaves = [leaf for kind in operands for leaf in kind]
    return torch.autograd.grad(sum(out.square().sum() for out in outs), leaves, allow_unused=True)


def test_no_groups():
    assert grouped_matmul([], []) == grouped_matmul((), (), ()) == []


def test_takes_a_parameter_list(device):
    inputs, others, biases = make(device)
    outs = grouped_matmul(inputs, torch.nn.ParameterList(others), torch.nn.ParameterList(biases))
    assert type(outs) is list
    assert_close(outs, plain(inputs, others, biases))


def test_temporaries_live_until_they_are_read(device):
    outs = grouped_matmul(
        [torch.ones(2, 3, device=device) for _ in range(64)],
        [torch.full((4, 3), float(i), device=device).t() for i in range(64)],
    )
    assert [out.tolist() for out in outs] == [[[3 * i] * 4] * 2 for i in range(64)]


def test_contiguous_copies_live_until_they_are_read(device):
    inputs = [torch.full((2, 6), float(i), device=device)[:, ::2] for i in range(64)]
    others = [torch.full((), float(i), device=device).expand(3, 4) for i in range(64)]
    outs = grouped_matmul(inputs, others)
    assert [out.tolist() for out in outs] == [[[3 * i * i] * 4] * 2 for i in range(64)]


def transposed(matrix):
    return matrix.T.contiguous().T


def strided(matrix):
    return torch.stack([matrix, matrix], -1)[..., 0]


@pytest.mark.parametrize(
    "layouts",
    [
        (torch.clone, torch.clone, torch.clone),
        (transposed, transposed, transposed),
        (torch.clone, torch.clone, strided),
        (transposed, torch.clone, strided),  # the second has one row, so it is either
    ],
    ids=["upright", "transposed", "upright_and_strided", "transposed_and_strided"],
)
def test_one_launch_forwards(device, layouts):
    inputs, others, biases = operands = make(device)
    others = [layout(other) for layout, other in zip(layouts, others, strict=True)]
    results = []

    def step():
        results.extend(gradients(grouped_matmul(inputs, others, biases), operands))

    ops = sorted(entry.op for entry in explain(step))
    # One launch forwards, and two for each output that the loss reaches.
    assert ops == ["grouped_matmul"] * (1 + len(inputs)) + ["grouped_outer"] * len(inputs)
    assert_close(results, gradients(plain(*operands), operands))


@pytest.mark.parametrize("first", [torch.clone, transposed], ids=["mixed", "transposed"])
def test_weights_are_not_copied(device, first):
    inputs, others, _ = make(device, [(2, 256, 256)] * 2)
    others = [first(others[0].detach()), transposed(others[1].detach())]
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        outs = grouped_matmul(inputs, others)
        gradients(outs, [inputs])
    users = {event.name for event in profiler.events() if [256, 256] in event.input_shapes}
    assert users
    assert "aten::copy_" not in users
    assert_close(outs, [x @ w for x, w in zip(inputs, others, strict=True)])


def test_unused_outputs_leave_their_operands_without_gradients(device):
    operands = make(device)
    ours, theirs = (gradients(f(*operands)[1:2], operands) for f in (grouped_matmul, plain))
    assert [grad is None for grad in ours] == [True, False, True] * 3
    assert_close(ours, theirs)


@pytest.mark.parametrize("wanted", [(0, 4, 8), (2, 3), (6,), (1, 7)], ids=str)
def test_derivatives_of_some_operands(device, wanted):
    flat = [each for kind in make(device, dtype=torch.float64) for each in kind]
    flat = [each.detach().requires_grad_(place in wanted) for place, each in enumerate(flat)]

    def call(*flat):
        outs = grouped_matmul(flat[:3], flat[3:6], flat[6:])
        return torch.cat([out.flatten() for out in outs]).sin()

    checks = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(call, flat, check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(call, flat, check_fwd_over_rev=True, **checks)


def test_each_output_may_be_changed_in_place(device):
    operands = make(device)
    ours, theirs = ([out.mul_(2) for out in f(*operands)] for f in (grouped_matmul, plain))
    assert_close(gradients(ours, operands), gradients(theirs, operands))


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("kind", [0, 1], ids=["inputs", "others"])
def test_operands_are_kept_only_for_the_gradients_of_their_partners(device, kind, biased):
    leaves = make(device)
    results = []
    for function in (grouped_matmul, plain):
        operands = [[leaf.detach() for leaf in each] for each in leaves]
        operands[kind] = [leaf.clone() for leaf in leaves[kind]]
        if not biased:
            operands[2] = None if function is grouped_matmul else [0, 0, 0]
        outs = function(*operands)
        for operand in operands[kind]:
            operand.zero_()
        results.append(gradients(outs, [leaves[kind]]))
    assert_close(*results)


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_vectorized_hessian(device, strategy):
    flat = tuple(each for kind in make(device, dtype=torch.float64) for each in kind)

    def hessian(function):
        def loss(*flat):
            return sum(out.square().sum() for out in function(flat[:3], flat[3:6], flat[6:]))

        return torch.autograd.functional.hessian(
            loss, flat, vectorize=True, outer_jacobian_strategy=strategy
        )

    assert_close(hessian(grouped_matmul), hessian(plain))


def test_non_finite_values_stay_in_their_group(device):
    inputs, others, _ = operands = make(device)
    inputs[0].data[1, 0], others[2].data[0, 1] = math.inf, math.nan
    ours, theirs = grouped_matmul(*operands), plain(*operands)
    assert_close(ours, theirs, equal_nan=True)
    assert_close(gradients(ours, operands), gradients(theirs, operands), equal_nan=True)


def test_autocast_is_followed_as_by_mm(device):
    (inputs, others, biases), wide = make(device), make(device, dtype=torch.float64)
    with torch.autocast(device.type, torch.bfloat16):
        outs = grouped_matmul([inputs[0].bfloat16(), *inputs[1:]], others, [None, *biases[1:]])
        assert {out.dtype for out in grouped_matmul(*wide)} == {torch.float64}
    assert_close(outs, [out.bfloat16() for out in plain(inputs, others, [0, *biases[1:]])])
    assert {grad.dtype for grad in gradients(outs, [others])} == {torch.float32}


def test_same_bits_on_every_run(device):
    inputs = [torch.randn(rows, 64, device=device, requires_grad=True) for rows in (20_000, 3)]
    others = [torch.randn(64, 64, device=device, requires_grad=True) for _ in inputs]
    runs = [gradients(grouped_matmul(inputs, others), (inputs, others)) for _ in range(3)]
    assert_close(runs[1:], runs[:-1], rtol=0, atol=0)


def test_compiles_once_for_all_row_counts(device):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(grouped_matmul, fullgraph=True, dynamic=True, backend=counter)
    for first, second in ((7, 8), (9, 30), (100, 6)):
        operands = make(device, [(first, 3, 2), (second, 4, 5)])
        ours, theirs = compiled(*operands), plain(*operands)
        assert_close(ours, theirs)
        assert_close(gradients(ours, operands), gradients(theirs, operands))
    assert counter.frame_count == 1


def test_frozen_group_stays_out_of_the_graph(device):
    x, w = torch.ones(2, 3, device=device), torch.ones(3, 4, device=device)
    bias = torch.zeros(4, device=device, requires_grad=True)
    frozen, trained = grouped_matmul([x, x], [w, w], [None, bias])
    assert not frozen.requires_grad
    x.zero_()  # a bias's gradient does not need it
    assert torch.autograd.grad(trained.sum(), bias)[0].tolist() == [2] * 4


@pytest.mark.parametrize("mode", ["plain", "autocast", "forward mode", "watched"])
def test_nothing_runs_upstream_of_an_unused_output(device, mode):
    leaves, fired = make(device), []
    operands = [[2 * leaf for leaf in kind] for kind in leaves]
    for kind in *leaves, *operands:
        for group, tensor in enumerate(kind):
            tensor.register_hook(lambda grad, group=group: fired.append(group))
    with {
        "plain": torch.enable_grad,
        "autocast": lambda: torch.autocast(device.type, torch.bfloat16),
        "forward mode": torch.autograd.forward_ad.dual_level,
        "watched": lambda: torch.device("cpu"),
    }[mode]():
        outs = grouped_matmul(*operands)
    outs[1].sum().backward()
    assert fired == [1] * 6
    outs[2].sum().backward()  # the first pass has freed nothing of this one
    assert fired == [1] * 6 + [2] * 6
