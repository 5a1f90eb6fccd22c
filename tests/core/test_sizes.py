"""Whatever code does with `Size`s, its program gives what the code gives for plain integers."""

import operator

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from opsdispatch.core.sizes import NotRecordable, Size

BINARY = {
    **{
        name: getattr(operator, name)
        for name in ["add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge"]
    },
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b != 0 else 0,
    "min": min,
    "max": max,
    "and": lambda a, b: a and b,
    "same tuple": lambda a, b: (a, 1) == (b, 1),
}
UNARY = {
    "neg": operator.neg,
    "not": operator.not_,
    "int": int,
    "bit_length": lambda a: a.bit_length(),
    "shifts": lambda a: (a << 3) + (a >> 1),
    "square": lambda a: a**2,
    "lookup": lambda a: {0: 5, 2: 7}.get(a, 9),
    "equals a float": lambda a: a == 2.0,
    "below a float": lambda a: 1.5 > a,  # noqa: SIM300
}

expressions = st.recursive(
    st.sampled_from(["x", "y", "rows"]) | st.integers(-2, 4),
    lambda inner: (
        st.tuples(st.sampled_from(list(BINARY)), inner, inner)
        | st.tuples(st.sampled_from(list(UNARY)), inner)
    ),
    max_leaves=8,
)
calls = st.lists(
    st.tuples(st.integers(-5, 9), st.integers(-5, 9), st.integers(0, 4)), min_size=8, max_size=12
)


def evaluate(expression, values):
    if not isinstance(expression, tuple):
        return values.get(expression, expression)
    name, *terms = expression
    return (BINARY | UNARY)[name](*(evaluate(term, values) for term in terms))


@settings(max_examples=300)
@given(expression=expressions, calls=calls)
@example(expression=("bit_length", "x"), calls=[(-1, 0, 0), (-5, 0, 0), (2, 0, 0)])
@example(expression=("equals a float", "x"), calls=[(1, 0, 0), (2, 0, 0)])
def test_program_agrees_with_plain_integers(observe, expression, calls):
    def function(tensor, x, y):
        return evaluate(expression, {"x": x, "y": y, "rows": tensor.shape[0]})

    program = observe(function)
    for x, y, rows in calls:
        operands = torch.empty(rows, 0), x, y
        assert program(*operands) == function(*operands)


def test_arithmetic_needs_no_guard_and_a_branch_needs_one(observe, recordings):
    program = observe(lambda x: x * (x > 1) + 2 if x < 100 else -x)
    assert [program(x) for x in (0, 1, 5, 99)] == [2, 2, 7, 101]
    assert len(recordings) == 1
    assert [program(x) for x in (100, 7, 500)] == [-100, 9, -500]
    assert len(recordings) == 2


@pytest.mark.parametrize(
    "use", [lambda x: x[0] != 3, lambda x: x == 3, lambda x: x > 3, lambda x: x[0, 0] if x else -x]
)
def test_a_tensors_values_are_never_guessed(observe, use):
    program = observe(use)
    for value in 3, 0, 4:
        x = torch.full((1, 1), value)
        assert torch.equal(program(x), use(x))


def test_number_that_is_known_only_at_run_time_cannot_be_branched_on():
    with pytest.raises(NotRecordable):
        bool(Size(0, "n1", [], is_late=True) + 1 > 0)
