"""The division of a matrix state on devices that are not at hand."""

import dataclasses

import pytest
import torch

from opsdispatch.backends.vulkan.ops import cost, delta_tiling
from opsdispatch.backends.vulkan.runtime.adapter import Adapter, MatrixShape
from opsdispatch.dispatch.sizes import sizes_of_class
from opsdispatch.plugin import Problem


def card(subgroup=32, shape=(16, 16, 16), shared=48 << 10, threads=1024):
    return Adapter(
        name="card",
        identity="",
        kind="discrete",
        lacks=(),
        subgroup_size=subgroup,
        max_threads=threads,
        max_subgroups=threads // subgroup,
        shared_bytes=shared,
        shapes=(MatrixShape("float16", *shape, 0),),
    )


PROBLEM = Problem(
    op="gated_delta_scan",
    device=torch.device("cpu"),
    dtype=torch.float16,
    k=128,
    n=128,
    heads=32,
    rows=16384,
    segments=2,
)


@pytest.mark.parametrize("k", [1, 33, 128, 256])
@pytest.mark.parametrize("subgroup", [4, 16, 32, 64, 128])
def test_teams_fit_the_least_that_a_device_may_have(subgroup, k):
    teams = delta_tiling.teams(
        dataclasses.replace(PROBLEM, k=k), card(subgroup, shared=16 << 10, threads=128)
    )
    assert teams.threads == 128 and subgroup % teams.team == 0
    assert teams.depth >= k and teams.depth % (4 * teams.team) == 0
    assert teams.stage <= teams.team and 16 % teams.stage == 0  # the smallest chunk
    assert teams.stage * (2 * 4 * teams.depth + 4 * teams.width + 8) <= 16 << 10


@pytest.mark.parametrize(
    ("adapter", "chunk"),
    [(card(), 32), (card(64, shared=32 << 10), 16), (card(16, (8, 16, 16), 64 << 10), 32)],
    ids=["NVIDIA", "AMD", "Intel Xe2"],
)
def test_the_longest_keys_fit_in_chunks(adapter, chunk):
    found = delta_tiling.chunking("coopmat", dataclasses.replace(PROBLEM, k=256), adapter)
    assert (found.chunk, found.depth, found.width) == (chunk, 256, 32)
    assert found.threads >= found.width // found.fragment_m * adapter.subgroup_size


def test_sums_must_have_the_shape_of_an_operand():
    assert delta_tiling.chunking("coopmat", PROBLEM, card(shape=(16, 8, 16))) is None


@pytest.mark.parametrize(("segments", "n", "width"), [(2, 128, 32), (32, 128, 64), (32, 32, 32)])
def test_blocks_are_narrow_while_the_states_are_few(segments, n, width):
    problem = dataclasses.replace(PROBLEM, segments=segments, n=n)
    assert delta_tiling.chunking("coopmat2", problem, card()).width == width


@pytest.mark.parametrize(
    ("sequences", "tokens", "is_short"),
    [(1, 32, True), (1, 48, False), (4, 16, True), (4, 24, False), (16, 8, True), (16, 12, False)],
)
def test_many_states_go_in_chunks_sooner(sequences, tokens, is_short):
    sizes = sizes_of_class("gated_delta_scan", sequences * tokens, sequences)
    problem = dataclasses.replace(PROBLEM, **sizes)
    assert cost.is_too_short_for_chunks(problem) == is_short
