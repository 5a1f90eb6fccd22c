import itertools
import sys
import types
from dataclasses import replace

import pytest
import torch

import opsdispatch
from opsdispatch.bench.harness import backends, rotation, timing
from opsdispatch.bench.harness.comparison import Case, Contender, compare
from opsdispatch.bench.harness.settings import Settings
from opsdispatch.bench.oracles import products as oracle
from opsdispatch.bench.peers import products as peers
from opsdispatch.bench.suites import (
    choice,
    first_step,
    forward,
    host,
    input_gradient,
    layer,
    products,
    scaling,
    weight_gradient,
)
from opsdispatch.bench.workloads import ragged as workloads
from opsdispatch.bench.workloads.ragged import BFLOAT16, FLOAT32, TF32, WORKLOADS, Workload
from opsdispatch.core import ration

CPU, GPU = torch.device("cpu"), torch.device("cuda")
SETTINGS = Settings(CPU, budget=0.001)
SMALL = Workload("small", (40, 0, 1, 23))
PRODUCTS = [forward, input_gradient, weight_gradient]


def by_name(comparison):
    return {row.name: row for row in comparison.rows}


def test_workloads_have_their_stated_sizes():
    sizes = {name: (each.rows, each.types) for name, each in WORKLOADS.items()}
    assert sizes["fb15k-237"] == (2 * 272_115, 2 * 237)
    assert sizes["mag-nodes"] == (1_939_743, 4)
    assert sizes["mini-batch"] == (5_000, 20)
    assert sizes["many-types"] == (20_000, 2_000)
    assert sizes["wide"] == (65_536, 16)
    assert "Hu et al. 2020" in WORKLOADS["biokg"].source
    assert SMALL.shuffled_types(CPU).bincount().tolist() == list(SMALL.counts)


def test_a_large_workload_loses_rows_and_no_type():
    (whole, *_), *_, (thin, *_) = replace(SETTINGS, workloads=[workloads.FB15K_237]).cases()
    assert whole == workloads.FB15K_237
    assert thin.types == whole.types and min(thin.counts) > 0
    assert thin.rows == pytest.approx(whole.rows / 4, rel=0.01)
    assert "thinned to 1/4" in str(thin)


def test_a_width_replaces_all_but_the_odd_ones():
    settings = replace(SETTINGS, widths=[8])
    assert {case[1:3] for case in settings.cases()} == {(8, 8)}
    odd = replace(settings, workloads=[workloads.ODD_WIDTHS]).cases()
    assert [case[1:3] for case in odd] == [(100, 349), (128, 1), (7, 64)]


@pytest.mark.parametrize("counts", [(0, 5000, 1, 0, 2048, 7, 0), (1,) * 50, (3,)])
def test_the_right_answers_are_right(monkeypatch, counts):
    monkeypatch.setattr(oracle, "_chunk_elements", lambda device: 100)
    kinds = Workload("any", counts).shuffled_types(CPU)
    shapes = (len(kinds), 3), (len(kinds), 2), (len(counts), 3, 2), (len(counts), 2)
    x, dy, weights, bias = (torch.randn(shape, dtype=torch.float64) for shape in shapes)
    out = torch.einsum("mk,mkn->mn", x, weights[kinds]) + bias[kinds]
    sums = torch.zeros_like(weights).index_add_(0, kinds, x[:, :, None] * dy[:, None])
    torch.testing.assert_close(oracle.product(x, kinds, weights, bias), out)
    torch.testing.assert_close(oracle.outer(x, kinds, dy, len(counts)), sums)


@pytest.mark.parametrize("suite", [*PRODUCTS, layer, host])
@pytest.mark.parametrize(("k", "n", "precision"), [(12, 20, FLOAT32), (128, 1, BFLOAT16)])
def test_a_suite_checks_and_times_us_and_the_peers(suite, k, n, precision):
    dense, *rows = suite.measure(SMALL, k, n, precision, SETTINGS).rows
    assert dense.timing and dense.role == "baseline" and not dense.kernels
    assert all(row.timing and row.kernels and row.plan for row in rows if row.role == "ours")
    if precision is FLOAT32:
        assert all(row.timing and row.error < 1e-5 for row in rows if row.name != "pyg-lib")


def test_the_first_step_runs_with_an_empty_and_a_full_cache():
    settings = replace(SETTINGS, without=["stock"], backend="reference")
    rows = first_step.measure(SMALL, 12, 20, BFLOAT16, settings).rows
    assert [row.name for row in rows if row.timing] == ["empty cache", "full cache"]
    assert all(row.kernels == ["reference/torch"] for row in rows)


def test_the_first_step_of_a_whole_model_is_checked():
    settings = replace(SETTINGS, scale=0.01, workloads=())
    assert [job.args[0] for job in first_step.jobs(settings)][-2:] == ["mag-sage", "mag-gat"]
    stock = first_step._of_model("mag-gat", (8, 8), FLOAT32, settings, "stock PyG")
    assert (stock.role, stock.status, stock.kernels) == ("peer", "timed", [])
    row = first_step._of_model("mag-gat", (8, 8), FLOAT32, settings, "empty cache")
    assert row.timing and row.kernels and 0 < row.error < 1e-5


@pytest.mark.parametrize("suite", PRODUCTS)
def test_installed_peers_and_other_backends_get_rows(monkeypatch, suite):
    stand_in = types.SimpleNamespace(segment_matmul=opsdispatch.segment_matmul)
    monkeypatch.setitem(sys.modules, "pyg_lib.ops", stand_in)
    monkeypatch.setattr(peers, "find_spec", lambda name: name)
    monkeypatch.setattr(backends, "plugins", lambda device: ["reference"])
    rows = by_name(suite.measure(SMALL, 12, 20, FLOAT32, replace(SETTINGS, other_backends=["cpu"])))
    assert all(row.timing and row.peak_bytes for row in rows.values())
    assert rows["pyg-lib"].role == rows["reference plugin"].role == "peer"
    assert rows["reference plugin"].kernels == ["reference/torch"]
    assert rows["on cpu"].role == "ours" and rows["on cpu"].kernels[0].startswith("cpu/")


@pytest.mark.parametrize(
    ("counts", "k", "n", "reason"),
    [
        ((5, 3), 64, 8, ""),
        ((5, 3), 100, 64, "16 bytes"),
        ((5, 3), 128, 1, "16 bytes"),
        ((1,) * 1024, 64, 64, "1,024 groups"),
        ((5, 0), 64, 64, "empty group"),
        ((2**25,), 64, 8, "2**31"),
    ],
)
def test_grouped_mm_is_kept_from_what_it_cannot_take(counts, k, n, reason):
    found = peers.against_grouped_mm(Workload("any", counts), k, n, torch.bfloat16, GPU)
    assert reason in found and bool(found) == bool(reason)


@pytest.mark.parametrize("variant", choice.VARIANTS)
def test_choice_times_each_kernel_under_its_own_name(variant):
    comparison = choice.measure(variant, SMALL, 12, 20, FLOAT32, SETTINGS)
    chosen, *named = [row for row in comparison.rows if row.status != "skipped"]
    assert all(row.timing and row.kernels == [row.name] for row in named)
    assert {chosen.kernels[0], "reference/torch", "cpu/portable"} <= {row.name for row in named}
    best = min(row.seconds for row in (chosen, *named) if row.name != chosen.kernels[0])
    assert comparison.ratios == {"best kernel": chosen.seconds / best}


@pytest.mark.parametrize("variant", scaling.VARIANTS)
def test_scaling_weighs_ten_times_the_rows_and_the_segments(variant):
    comparison = scaling.measure(variant, workloads.zipf("any", 400, 4), 8, FLOAT32, SETTINGS)
    assert all(row.timing for row in comparison.rows)
    grown = "segments" if variant == "weight gradient" else "rows"
    assert comparison.ratios[f"10x {grown} memory"] > 3


def test_calls_take_turns_among_copies_that_outgrow_the_cache(monkeypatch):
    monkeypatch.setattr(rotation, "cache_bytes", lambda device: 20_000)
    product = products.InputGradient(SMALL, 12, 20, FLOAT32, CPU)
    drawn = [product.draw() for _ in range(30)]
    held = {each.data_ptr(): each.nbytes for operands in drawn for each in operands[:2]}
    assert 40_000 <= sum(held.values()) < 50_000
    assert all(torch.equal(weights, product.right) for _, weights, _ in drawn)
    assert all(weights.mT.is_contiguous() for _, weights, _ in drawn)


@pytest.mark.parametrize("error", [oracle.worst_error, oracle.worst_product_error])
@pytest.mark.parametrize("fault", [1.01, torch.nan])
def test_one_wrong_row_is_found_and_not_timed(fault, error):
    right = torch.randn(300_000, 4, dtype=torch.float64)
    wrong = right.clone()
    wrong[-7] *= fault
    contenders = [
        Contender("right", right.float, lambda: right, error),
        Contender("wrong", wrong.float, lambda: right, error),
    ]
    rows = compare(Case("rows", FLOAT32, 4, 4), contenders, SETTINGS).rows
    assert [row.timing is not None for row in rows] == [True, False]


def test_a_long_segment_does_not_hide_a_wrong_short_one():
    right = torch.randn(2, 8, 8, dtype=torch.float64) * torch.tensor([1e6, 1])[:, None, None]
    wrong = right * torch.tensor([1, 1.1])[:, None, None]
    assert oracle.worst_product_error([wrong], [right]) == pytest.approx(0.1)


def test_contenders_take_turns_and_a_hopeless_one_drops_out(monkeypatch):
    log, costs = [], {"a": 1e-4, "b": 2e-4, "hopeless": 0.009}
    clock = types.SimpleNamespace(perf_counter=lambda: sum(map(costs.get, log)))
    monkeypatch.setattr(timing, "time", clock)
    calls = {name: lambda name=name: log.append(name) for name in costs}
    timings = timing.interleave(calls, CPU, budget=0.02, rivals=["b", "hopeless"])
    assert {name: each.median for name, each in timings.items()} == pytest.approx(costs)
    assert list(itertools.pairwise(log)).count(("a", "b")) >= 5
    assert log.count("hopeless") == 2


def test_tf32_is_allowed_by_both_of_torchs_settings_and_taken_back():
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    with TF32.applied():
        assert matmul.allow_tf32 and matmul.fp32_precision == "tf32"
    assert not matmul.allow_tf32 and matmul.fp32_precision == before


def test_a_turn_that_settles_does_not_time_the_change_of_contender(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, last=None, perf_counter=lambda: clock.now)

    def call(name):
        clock.now += 1 if clock.last == name else 5
        clock.last = name

    monkeypatch.setattr(timing, "time", clock)
    calls = {name: lambda name=name: call(name) for name in "ab"}
    for settles, seconds in (False, 5), (True, 1):
        timings = timing.interleave(calls, CPU, budget=20, settles=settles)
        assert {each.median for each in timings.values()} == {seconds}


def test_a_contender_is_recorded_at_once_whatever_ran_before_it(monkeypatch):
    monkeypatch.setattr(ration, "CALLS_FOR_A_RECORDING", 64)
    own, allowed = ration.Ration(1), {}

    def contender(name):
        return Contender(name, lambda: torch.tensor(allowed.setdefault(name, own.spend())), None)

    compare(Case("rows", FLOAT32), [contender("first"), contender("second")], SETTINGS)
    assert allowed == {"first": True, "second": True}
