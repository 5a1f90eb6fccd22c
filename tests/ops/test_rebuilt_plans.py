"""A plan whose leaves a pytree map has changed is checked before any kernel indexes with it."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from opsdispatch import Edges, Segments, edge_dot, edge_sum, scan, segment_matmul, typed_matmul

ROWS = 200
FUNCTIONS = {
    "offsets": lambda x, plan, w: segment_matmul(x, plan, w) + scan(x, plan),
    "types": lambda x, plan, w: typed_matmul(x, plan, w),
    "edges": lambda x, plan, w: edge_sum(x, plan, edge_dot(x, x, plan)),
}

# Each is applied to the plan's last leaf. A permuted list of targets is a graph like any other.
CHANGES = {
    "offsets": {
        "cut": lambda ptr: ptr[:-1],
        "permuted": lambda ptr: ptr.flip(0),
        "duplicated": lambda ptr: torch.cat([ptr, ptr]),
        "shifted": lambda ptr: ptr + 10**6,
        "widened": lambda ptr: ptr[:, None].repeat(1, 50),
    },
    "types": {
        "cut": lambda order: order[:104],
        "duplicated": lambda order: torch.cat([order[:100], order[:100]]),
        "shifted": lambda order: order + 1,
        "widened": lambda order: order[:, None].repeat(1, 50),
    },
    "edges": {
        "cut": lambda targets: targets[:104],
        "duplicated": lambda targets: torch.cat([targets, targets]),
        "shifted": lambda targets: targets + 10**6,
        "widened": lambda targets: targets[:, None].repeat(1, 50),
    },
}

kinds = pytest.mark.parametrize("kind", FUNCTIONS)
ways = pytest.mark.parametrize("way", ["eager", "compiled", "exported"])


@pytest.fixture
def case(device, monkeypatch, kind):
    monkeypatch.setenv("OPSDISPATCH_BOUNDS_CHECK", "strict")
    x, w = torch.randn(ROWS, 3, device=device), torch.randn(4, 3, 3, device=device)
    numbers = torch.randint(ROWS, (2, ROWS), device=device)
    build = {
        "offsets": lambda: Segments.from_ptr(numbers.new_tensor([0, 20, 20, 90, ROWS])),
        "types": lambda: Segments.from_types(numbers[0] % 4, 4),
        "edges": lambda: Edges(numbers, (ROWS, ROWS)),
    }[kind]
    return SimpleNamespace(x=x, w=w, build=build, out=FUNCTIONS[kind](x, build(), w))


class Call(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def forward(self, x, plan, w):
        return FUNCTIONS[self.kind](x, plan, w)


def prepare(way, kind, case):
    """The function of a plan, which has run on a good one."""
    function = FUNCTIONS[kind]
    if way == "compiled":
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    elif way == "exported":
        function = torch.export.export(Call(kind), (case.x, case.build(), case.w)).module()
    assert_close(function(case.x, case.build(), case.w), case.out)
    return lambda plan: function(case.x, plan, case.w)


def with_last_leaf(change, plan):
    (*others, last), structure = tree_flatten(plan)
    return tree_unflatten([*others, change(last)], structure)


@kinds
@ways
def test_changed_leaves_are_refused(case, kind, way):
    call = prepare(way, kind, case)
    for change in CHANGES[kind].values():
        plan = with_last_leaf(change, case.build())
        errors = (ValueError,)
        if way != "eager" and tree_leaves(plan)[-1].shape != tree_leaves(case.build())[-1].shape:
            errors += RuntimeError, AssertionError  # torch reports a wrong shape in its own way
        for _ in range(2):
            with pytest.raises(errors):
                call(plan)
    for change in (lambda leaf: leaf + 1), *[lambda leaf: leaf.flip(0)] * (kind != "edges"):
        with pytest.raises(ValueError, match=r"ptr\[0\] is|edge_index.* is 200"):
            call(tree_map(change, case.build()))
    assert_close(call(tree_map(torch.clone, case.build())), case.out)


@kinds
@ways
def test_leaves_that_are_written_to_are_checked_again(case, kind, way):
    call = prepare(way, kind, case)
    for plan in case.build(), tree_map(torch.clone, case.build()):
        leaf = tree_leaves(plan)[-1]
        assert_close(call(plan), case.out)
        leaf.add_(10**6)
        for _ in range(2):
            with pytest.raises(ValueError, match=r"is 100\d{4}"):
                call(plan)
        leaf.sub_(10**6)
        assert_close(call(plan), case.out)


@kinds
def test_write_that_torch_does_not_count_reaches_no_kernel(case, kind):
    plan = case.build()
    for leaf in tree_leaves(plan):
        leaf.data.fill_(10**9)
    assert_close(FUNCTIONS[kind](case.x, plan, case.w), case.out)


@kinds
def test_writes_do_not_reach_the_plan_that_was_copied(case, kind):
    plan = case.build()
    tree_map(lambda leaf: leaf.fill_(10**9), copy.copy(plan))
    assert_close(FUNCTIONS[kind](case.x, plan, case.w), case.out)


@kinds
def test_leaves_written_to_within_compiled_code(case, kind):
    def call(plan):
        tree_map(lambda leaf: leaf.add_(10**6), plan)
        return FUNCTIONS[kind](case.x, plan, case.w)

    torch.compiler.reset()
    with pytest.raises(ValueError, match=r"is 100\d{4}"):
        torch.compile(call, fullgraph=True, backend="aot_eager")(case.build())


@pytest.mark.parametrize("kind", ["types"])
@pytest.mark.parametrize("rows", [100, 104])
@ways
def test_rows_and_plan_cut_together(case, kind, way, rows):
    function = typed_matmul
    if way == "compiled":
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    elif way == "exported":
        count, example = Dim("rows"), (case.x, case.build(), case.w)
        shapes = {0: count}, [None, {0: count}], None
        function = torch.export.export(Call(kind), example, dynamic_shapes=shapes).module()
    x, plan = tree_map(lambda leaf: leaf[:rows].clone(), (case.x, case.build()))
    with pytest.raises(ValueError, match=rf"typed_matmul: ptr must end at .* {rows}"):
        function(x, plan, case.w)


def test_leaves_need_not_be_tensors():
    for plan in Segments.from_types([1, 0, 1], 2), Edges([[0, 1, 1], [1, 0, 0]], (2, 2)):
        assert tree_leaves(copy.deepcopy(tree_map(len, plan))) == [3, 3]
