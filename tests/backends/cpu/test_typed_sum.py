"""The sums over all edge types at the edges of their vectors and tasks, and `grouped_add`."""

import numpy as np
import pytest
import torch
from torch import Tensor

from opsdispatch.backends.cpu.runtime import loader
from opsdispatch.conformance import Status, run_case, targets
from opsdispatch.conformance.primitives.typed_sum import Output, TypedSumCase
from opsdispatch.dispatch import select
from opsdispatch.plugin import FLOAT_DTYPES


def assert_passes(build: str, dtype: torch.dtype, case: TypedSumCase) -> None:
    (target,) = (
        t for t in targets("cpu", "typed_sum") if (t.kernel.name, t.dtype) == (build, dtype)
    )
    result = run_case(target, case)
    assert result.status is Status.PASSED, str(result)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_every_number_of_vectors_in_place(build: str, dtype: torch.dtype) -> None:
    widths = [*range(1, 18), *range(23, 210, 8), 64, 96, 97, 192, 193, 1057]
    outputs = [Output(4, width, [(1, 0, 70, 2), (0, 0, 1, 1)]) for width in widths]
    assert_passes(build, dtype, TypedSumCase("widths", outputs, addends=["in_place"]))


def test_rows_about_as_long_as_a_task(build: str) -> None:
    torch.set_num_threads(3)
    lengths = [each for length in (255, 256, 257, 512, 513) for each in (length, 0, 1)]
    outputs = [Output(15, 512, [lengths]), Output(15, 512, [lengths, [1] * 15, lengths[::-1]])]
    assert_passes(build, torch.float32, TypedSumCase("lengths", outputs * 3))


def test_outputs_that_bypass_the_cache(build: str) -> None:
    outputs = [Output(11_000, width, [[4200, *[1, 0, 0] * 3000]]) for width in (208, 19, 176)]
    case = TypedSumCase("large", outputs, ["to_pairs"], addends=["none", "separate"])
    assert_passes(build, torch.float32, case)


def summed_in_place(build: str, out: Tensor, lengths: Tensor) -> Tensor:
    """Adds a term for each row of `lengths`, which has one length for each row of `out`."""
    (types, rows), width = lengths.shape, out.shape[1]
    generator = torch.Generator().manual_seed(0)
    ptr = torch.cat([lengths.new_zeros(1), lengths.flatten().cumsum(0)])
    index = torch.randint(50, (int(ptr[-1]),), generator=generator)
    index += 50 * torch.repeat_interleave(lengths.sum(1))
    inputs = torch.randn(types, 50, width, generator=generator)
    terms = [(inputs[kind], None, kind, kind * rows, len(index)) for kind in range(types)]
    run = select(f"cpu/{build}", "typed_sum", out, width, width, 0, types, ()).run
    run([out], [out.detach()], [terms], ptr, index, 50 * torch.arange(types + 1))
    return out


def test_rows_without_entries_are_not_touched(build: str) -> None:
    # A sum starts from +0, so it would lose this sign.
    out = summed_in_place(
        build, torch.full((4, 20), -0.0), torch.tensor([[0, 1, 0, 0], [0, 0, 0, 2]])
    )
    assert out[::2].signbit().all()
    assert out[1::2].all()


def test_the_bits_do_not_depend_on_the_threads(build: str) -> None:
    lengths = torch.arange(3 * 4000).view(3, 4000) ** 2 % 5
    lengths[:, 7], lengths[1, -1] = 9000, 30_000
    alone = summed_in_place(build, torch.ones(4000, 132), lengths)
    for threads in (2, 3, 7):
        torch.set_num_threads(threads)
        assert torch.equal(alone, summed_in_place(build, torch.ones(4000, 132), lengths))


def test_casts_of_float64_go_to_the_reference() -> None:
    chosen = [
        select("auto", "grouped_add", torch.empty(0), 0, 0, 0, 3, (flag,)).backend
        for flag in ("from_float16", "from_float64")
    ]
    assert chosen == ["cpu", "reference"]


def test_arguments_may_be_tensors_tables_and_numpy_integers() -> None:
    out, fault = torch.full((3,), 7), torch.zeros(5, dtype=torch.int64)
    loader.extension().check_ptr(1, out, [None, (True, [np.int64(5)])], 3, 5, fault, 1)
    assert out.tolist() == [0, 1, 5]
    with pytest.raises(TypeError, match="str"):
        loader.extension().check_ptr(1, out, [0, ["1"], 5], 3, 5, fault, 1)
