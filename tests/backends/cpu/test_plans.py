"""The native plan builders against the reference."""

import pytest
import torch

from opsdispatch.backends.cpu.ops import graphs, plans
from opsdispatch.conformance import Status, cases, run_case, targets
from opsdispatch.reference import plans as reference


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("bad", [(), (-1, 2**62, -(2**63))])
@pytest.mark.parametrize(
    ("rows", "count"),
    [
        (0, 0),
        (0, 4),
        (5, 0),
        (9, 1),
        (100_003, 474),
        (1000, 2_000_000),
        (0, 70_000),
        (100_003, 2**16),
        (100_003, 2**16 + 1),
        (100_003, 2**17),
    ],
)
def test_group_by_key(rows: int, count: int, bad: tuple[int, ...], threads: int) -> None:
    torch.set_num_threads(threads)
    generator = torch.Generator().manual_seed(0)
    keys = torch.randint(max(count, 1), (rows,), generator=generator)
    if rows and bad:
        keys[torch.randperm(rows, generator=generator)[:4]] = torch.tensor([*bad, count])
    results = []
    for module in (plans, reference):
        ptr, order = torch.full((count + 1,), -7), torch.full((rows,), -7)
        fault = torch.zeros(5, dtype=torch.int64)
        module.group_by_key(ptr, order, keys, fault, 3)
        results.append((ptr, order, fault))
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("earlier_fault", [0, 9])
@pytest.mark.parametrize("rows", [-1, 0, 5])
@pytest.mark.parametrize(
    "entries", [[0], [2], [0, 0, 2, 5], [1, 0, 5], [0, 4, 3, 2, 5], [0, 6, 5], [0, -1], [0, 2, 6]]
)
def test_check_ptr(entries: list[int], rows: int, earlier_fault: int) -> None:
    results = []
    for module in (plans, reference):
        out, fault = torch.full((len(entries),), -7), torch.full((5,), earlier_fault)
        module.check_ptr(out, torch.tensor(entries), rows, fault, 3)
        results.append((out.tolist(), fault.tolist()))
    assert results[0] == results[1]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("covered", [False, True])
@pytest.mark.parametrize("bad", [None, -1, 50, 2**63 - 1, -(2**63)])
def test_check_index_across_parts(bad: int | None, covered: bool, threads: int) -> None:
    torch.set_num_threads(threads)
    index = torch.arange(200_000) % 50
    ptr = torch.tensor([0, 0, 9, 2**15, 2**15, 100_000, 200_000]) * covered
    if bad is not None:
        index[[2**15, -1]] = bad
    results = []
    for module in (plans, reference):
        out, spoiled = torch.full_like(index, -7), torch.full((6,), covered)
        fault = torch.zeros(5, dtype=torch.int64)
        module.check_index(out, spoiled, index, ptr, 50, fault, 3)
        results.append((out, spoiled, fault))
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("op", ["check_edges", "coo_to_csr", "group_pairs"])
def test_graph_kernels_on_three_threads(op: str) -> None:
    """A sort has one part for each thread, and the conformance run has however many there are."""
    torch.set_num_threads(3)
    names = "size-32769", "size-262145", "lists-whole_tiles", "compare-lists-whole_tiles"
    chosen = [case for case in cases(op) if case.name in names or case.name.startswith("hub")]
    results = [run_case(target, case) for target in targets("cpu", op) for case in chosen]
    assert {result.status for result in results} == {Status.PASSED}, list(map(str, results))


def keys_in_blocks(generator: torch.Generator, lengths: list[int]) -> torch.Tensor:
    """Blocks whose ranges rise, and meet or overlap a little. Some are sorted, or almost."""

    def draw(*choices: int) -> int:
        return choices[torch.randint(len(choices), (), generator=generator)]

    blocks, least = [], 0
    for length in lengths:
        spread = draw(1, 3, 200, 5000, 70_000)
        keys = least + torch.randint(spread, (length,), generator=generator)
        blocks.append(keys.sort().values.roll(draw(0, 0, 1, -1, 512)) if draw(0, 1) else keys)
        least = max(0, int(keys.max()) + draw(-1, 0, 0, 1, 9))
    return torch.cat(blocks)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", graphs.DTYPES, ids=str)
@pytest.mark.parametrize(
    "lengths",
    [[1, 2, 40] * 20, [511, 1, 512, 513, 1024, 1023, 3000] * 2, [512] * 9, [700, 140_000, 20_000]],
    ids=["within_chunks", "across_chunks", "whole_chunks", "shared_by_threads"],
)
def test_keys_that_come_in_runs(lengths: list[int], dtype: torch.dtype, threads: int) -> None:
    torch.set_num_threads(threads)
    for seed in range(12):
        rows = keys_in_blocks(torch.Generator().manual_seed(seed), lengths).to(dtype)
        counts = rows.bincount()
        ptr, order, owner = torch.full((len(counts) + 1,), -7), -1 - rows, -1 - rows
        graphs.coo_to_csr(ptr, order, owner, None, None, None, rows, None, None, None)
        expected = rows.sort(stable=True)
        assert torch.equal(order.long(), expected.indices)
        assert torch.equal(owner, expected.values)
        assert torch.equal(ptr, torch.cat([counts.new_zeros(1), counts.cumsum(0)]))
