import json

import torch

from opsdispatch import cli
from opsdispatch.bench.harness.settings import Settings
from opsdispatch.bench.suites import delta
from opsdispatch.bench.workloads.delta_inputs import Inputs, Shape
from opsdispatch.bench.workloads.ragged import FLOAT32
from opsdispatch.conformance.oracles import delta as delta_oracle

CPU = torch.device("cpu")


def test_the_right_answers_are_right():
    inputs = Inputs(Shape(3, 70, 2, 4), torch.float32, CPU)
    truths = delta_oracle.gated_delta_scan(*inputs.operands, inputs.ptr, None, 0.5)
    torch.testing.assert_close(inputs.expected, [truth.value for truth in truths])


def test_the_suite_checks_and_times_every_length_and_the_gradients(monkeypatch, tmp_path):
    monkeypatch.setattr(delta, "TOKENS", 32)
    path = tmp_path / "results.json"
    options = ["--device", "cpu", "--width", "8", "--seconds", "0.001", "--json", str(path)]
    assert cli.main(["bench", "delta", *options]) == 0
    comparisons = json.loads(path.read_text())["comparisons"]
    variants = [each["variant"] for each in comparisons]
    assert variants == ["forward"] * 6 + ["forward and backward"] * 2
    for each in comparisons:
        assert 0 < each["rows"][0]["error"] < 1e-5
        assert each["ratios"]["best kernel"] >= 1


def test_a_scan_that_ignores_the_decay_is_not_timed(monkeypatch):
    scan = delta.gated_delta_scan

    def undecayed(q, k, v, g, *rest, **options):
        return scan(q, k, v, g * 0, *rest, **options)

    monkeypatch.setattr(delta, "gated_delta_scan", undecayed)
    for backward in False, True:
        comparison = delta.measure(Shape(2, 9, 2, 8), FLOAT32, backward, Settings(CPU, 0.001))
        assert comparison.rows[0].status == "wrong"
