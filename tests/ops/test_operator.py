"""Derivatives, transforms, compilers and tracers."""

import io

import pytest
import torch
from torch import func
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from opsdispatch import Segments, segment_matmul, segment_sum, typed_matmul

TYPES = [2, 0, 2, 2, 0]


@pytest.fixture
def ours(typed_product):
    return lambda x, w, b: typed_product(x, TYPES, w, b).sin()


def plain(x, w, b):
    return ((x[:, :, None] * w[TYPES]).sum(1) + b[TYPES]).sin()


@pytest.fixture
def operands(device):
    shapes = [(5, 2), (3, 2, 3), (3, 3)]
    return tuple(torch.randn(shape, dtype=torch.float64, device=device) for shape in shapes)


@pytest.mark.parametrize("wanted", [(0, 1, 2), (0,), (1,), (2,), (0, 2), (1, 2)], ids=str)
def test_first_and_second_derivatives(ours, operands, wanted):
    for position in wanted:
        operands[position].requires_grad_()
    checks = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(ours, operands, check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(ours, operands, check_fwd_over_rev=True, **checks)


ALL = (0, 1, 2)
TRANSFORMS = {
    "grad": lambda f: func.grad(lambda *args: f(*args).sum(), ALL),
    "jvp": lambda f: lambda *args: func.jvp(f, args, args),
    "jacrev": lambda f: func.jacrev(f, ALL),
    "jacfwd": lambda f: func.jacfwd(f, ALL),
    "hessian": lambda f: func.hessian(lambda *args: f(*args).sum(), ALL),
    "jacfwd_twice": lambda f: func.jacfwd(func.jacfwd(f, 0), 1),
    "jacrev_of_jacfwd": lambda f: func.jacrev(func.jacfwd(f, 0), 1),
    "vmap": lambda f: lambda x, w, b: func.vmap(f, (2, None, None))(x[..., None] * w[0, 0], w, b),
    "empty_vmap": lambda f: lambda x, w, b: func.vmap(f, (0, None, None))(x[None][:0], w, b),
    "functionalize": func.functionalize,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_torch_func(ours, operands, name):
    assert_close(ours(*operands), plain(*operands))
    assert_close(TRANSFORMS[name](ours)(*operands), TRANSFORMS[name](plain)(*operands))


def test_vmap_over_types(device, example, typed_product):
    f = example(device)
    types = torch.stack([f.types, f.types.flip(0)])
    out = func.vmap(typed_product, (None, 0, None))(f.x, types, f.w)
    assert out.tolist() == [f.out, [[300], [700], [11]]]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, example, typed_product, reentrant):
    f = example(device, requires_grad=True)
    checkpoint(typed_product, f.x, f.types, f.w, use_reentrant=reentrant).sum().backward()
    assert (f.x.grad.tolist(), f.w.grad.tolist()) == (f.dx, f.dw)


def keep(vector):
    return vector


def from_types(types):
    return Segments.from_types(types, 3)


PTRS, TYPE_VECS = ([0, 1, 1, 3], [0, 0, 3, 3]), ([0, 2, 2], [1, 1, 1])
# The function or its name in `typed_products`, what makes its plan outside and inside the program,
# and two plans.
PROGRAMS = {
    "ptr": (segment_matmul, keep, keep, PTRS),
    "host_ptr": (segment_matmul, torch.Tensor.cpu, keep, PTRS),
    "types": (typed_matmul, keep, keep, TYPE_VECS),
    "sums": ("segment_sum", keep, keep, TYPE_VECS),
    "groups": ("grouped_matmul", keep, keep, TYPE_VECS),
    "given_ptr_plan": (segment_matmul, Segments.from_ptr, keep, PTRS),
    "given_type_plan": (typed_matmul, from_types, keep, TYPE_VECS),
    "builds_size_plan": (segment_matmul, torch.diff, Segments.from_sizes, PTRS),
    "builds_type_plan": (typed_matmul, keep, from_types, TYPE_VECS),
}


class Program(torch.nn.Module):
    def __init__(self, device, function, outside, inside, plans):
        super().__init__()
        self.function, self.inside = function, inside
        self.plans = [outside(torch.tensor(plan, device=device)) for plan in plans]

    def forward(self, x, plan, w):
        return self.function(x, self.inside(plan), w)


@pytest.fixture
def program(device, typed_products, name):
    function, *rest = PROGRAMS[name]
    return Program(device, typed_products.get(function, function), *rest)


def check_both_plans(run, program, f):
    out = run(f.x, program.plans[0], f.w)
    dx, dw = torch.autograd.grad(out.sum(), (f.x, f.w))
    assert (out.tolist(), dx.tolist(), dw.tolist()) == (f.out, f.dx, f.dw)
    assert run(f.x, program.plans[1], f.w).tolist() == [[30], [70], [110]]


@pytest.mark.parametrize(
    ("name", "compiler"),
    [(name, "aot_eager") for name in PROGRAMS]
    + [(name, "inductor") for name in ("types", "sums", "groups")],
)
def test_compiles_once_for_all_segment_sizes(device, example, program, compiler):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(program, fullgraph=True, backend=counter)
    check_both_plans(compiled, program, example(device, requires_grad=True))
    assert counter.frame_count == 1


def test_compiles_once_for_all_row_counts(device):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(segment_matmul, fullgraph=True, dynamic=True, backend=counter)
    w = torch.randn(2, 4, 5, device=device)
    for rows in (7, 8, 100):
        x, ptr = torch.randn(rows, 4, device=device), torch.tensor([0, 3, rows], device=device)
        assert torch.equal(compiled(x, ptr, w), segment_matmul(x, ptr, w))
    assert counter.frame_count == 1


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_export(device, example, program, strict):
    f = example(device, requires_grad=True)
    exported = torch.export.export(program, (f.x, program.plans[0], f.w), strict=strict)
    check_both_plans(exported.module(), program, f)


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", [name for name in PROGRAMS if not name.startswith("given")])
def test_trace_survives_saving(device, example, program):
    f, file = example(device, requires_grad=True), io.BytesIO()
    torch.jit.save(torch.jit.trace(program, (f.x, program.plans[0], f.w)), file)
    check_both_plans(torch.jit.load(io.BytesIO(file.getvalue())), program, f)


def test_trace_follows_the_number_of_rows(device):
    def program(x, ptr, index, w):
        return segment_sum(segment_matmul(x, ptr, w), None, index)

    def arguments(rows, last_index):
        x = torch.randn(rows, 2, device=device, requires_grad=True)
        ptr, index = (torch.tensor(v, device=device) for v in ([0, 1, rows], [0, last_index]))
        return x, ptr, index, torch.randn(2, 2, 3, device=device)

    traced, more = torch.jit.trace(program, arguments(5, 4)), arguments(9, 8)
    results = [f(*more) for f in (traced, program)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), more[0]) for out in results))
    if device.type == "cpu":
        with pytest.raises((ValueError, RuntimeError), match=r"index\[1\] is 4"):
            traced(*arguments(3, 4))
