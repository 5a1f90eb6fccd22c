"""Attention at the edges of its tiles and tasks, and on any number of threads."""

from collections.abc import Sequence
from typing import Any

import pytest
import torch
from torch import Tensor

from opsdispatch.dispatch import select
from opsdispatch.plugin import sum_dtype

TASK_ENTRIES = 256  # as in kernels/attention/tasks.h
FORMS = [
    "dot bias edge",
    "dot keyless shared dropout",
    "additive bias dropout",
    "additive shared",
    "gatv2 keyless edge",
]


class Call:
    """Two types with the same `degrees`, named in reverse. Source 1 has half of the edges."""

    def __init__(
        self,
        form: str,
        degrees: Sequence[int],
        heads: int,
        width: int,
        dtype: torch.dtype = torch.float32,
        targets: int | None = None,
        sources: int = 40,
    ) -> None:
        generator = torch.Generator().manual_seed(0)
        self.flags, self.heads, self.width = tuple(form.split()), heads, width
        self.key_width = 1 if "additive" in form else width
        edges, targets = sum(degrees), targets or len(degrees) + 2
        lengths = torch.tensor(degrees).repeat(2)
        kinds = torch.arange(2).repeat_interleave(edges)
        index = torch.randint(sources - 1, (2 * edges,), generator=generator)
        index[::2] = 1
        index += sources * kinds
        order = torch.randperm(edges, generator=generator).repeat(2) + edges * kinds
        ptr = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        self.plan = ptr, index, order, len(degrees) * torch.arange(3)
        by_source, back_order = index.sort(stable=True)
        back_ptr = torch.searchsorted(by_source, torch.arange(2 * sources + 1))
        self.back = back_ptr, torch.repeat_interleave(lengths)[back_order], back_order

        def draw(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
            return torch.randn(shape, generator=generator).to(dtype)

        is_shared, key_row = "shared" in form, heads * self.key_width
        out_shape = (heads, targets, width) if is_shared else (targets, heads * width)
        self.d_outs = [draw(*out_shape) for _ in range(2)]
        self.terms: list[tuple[Any, ...]] = [
            (
                draw(*out_shape) if "dot" in form else draw(targets, key_row),
                None if "keyless" in form else draw(sources, key_row),
                draw(sources, width if is_shared else heads * width),
                draw(1, heads, width) / width**0.5 if "gatv2" in form else None,
                draw(edges, heads, dtype=sum_dtype(dtype)) if "bias" in form else None,
                draw(edges, key_row) if "edge" in form else None,
                *(kind, kind * sources, kind * edges, edges),
            )
            for kind in (1, 0)
        ]

    def run(self, request: str, in_float64: bool = False) -> list[Tensor]:
        """The outputs and all the gradients."""

        def cast(x: Any) -> Any:
            return x.double() if in_float64 and isinstance(x, Tensor) else x

        terms, d_outs = [[*map(cast, term)] for term in self.terms], [*map(cast, self.d_outs)]
        outs = [torch.full_like(each, 7) for each in d_outs]
        grads = [[x if x is None else torch.full_like(x, 7) for x in term[:6]] for term in terms]
        problem = outs[0], self.key_width, self.width, 0, 2, self.flags, self.heads
        numbers = torch.tensor([-12345]), self.width**-0.5, 0.2, 0.3 * ("dropout" in self.flags)
        select(request, "typed_attention", *problem).run(outs, terms, *self.plan, *numbers)
        backward = select(request, "typed_attention_gradients", *problem).run
        backward(grads, d_outs, terms, *self.plan, *self.back, *numbers)
        return outs + [x for own in grads for x in own if x is not None]

    def check(self, build: str) -> None:
        found = self.run(f"cpu/{build}")
        precision = torch.finfo(found[0].dtype).eps * (1 if found[0].itemsize == 2 else 200)
        for got, expected in zip(found, self.run("reference", in_float64=True), strict=True):
            tolerance = precision * max(1.0, float(expected.abs().max()))
            torch.testing.assert_close(got.double(), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("form", FORMS)
def test_every_shape_of_tile(build: str, form: str) -> None:
    for heads, width in (1, 1), (3, 5), (4, 16), (5, 48), (7, 120), (2, 240):
        Call(form, [3, 0, 1, 14], heads, width).check(build)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_rows_about_as_long_as_a_task(build: str, form: str, dtype: torch.dtype) -> None:
    degrees = [TASK_ENTRIES, TASK_ENTRIES + 1, 1, 2 * TASK_ENTRIES + 1, *[0] * 600, 2]
    Call(form, degrees, 4, 8, dtype).check(build)


@pytest.mark.parametrize("form", FORMS)
def test_segments_past_the_last_target_take_no_part(form: str) -> None:
    Call(form, [3, 5, 600, 2], 2, 8, targets=2).check("portable")


def test_a_hub_may_have_whole_parts_masked(build: str) -> None:
    call = Call("dot bias", [3 * TASK_ENTRIES] * 2, 4, 8)
    order = call.plan[2]
    for term in call.terms:
        term[4][order[: 2 * TASK_ENTRIES]] = -torch.inf
        term[4][order[3 * TASK_ENTRIES : 6 * TASK_ENTRIES], 1] = -torch.inf
    call.check(build)


@pytest.mark.parametrize("form", FORMS)
def test_the_bits_do_not_depend_on_the_threads(build: str, form: str) -> None:
    call = Call(form, [3000, *[0, 1, 9, 2] * 100, 700], 4, 16)
    alone = call.run(f"cpu/{build}")
    for threads in (2, 5):
        torch.set_num_threads(threads)
        assert all(map(torch.equal, alone, call.run(f"cpu/{build}")))
