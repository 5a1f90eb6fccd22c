import json

import pytest
import torch

from opsdispatch import cli
from opsdispatch.bench.harness.settings import Settings
from opsdispatch.bench.peers import scans as scan_peers
from opsdispatch.bench.peers.scans import Peer
from opsdispatch.bench.suites import scan
from opsdispatch.bench.workloads.ragged import Workload
from opsdispatch.bench.workloads.scan_inputs import Inputs, Shape, skewed
from opsdispatch.conformance.oracles import scans as scan_oracle

CPU = torch.device("cpu")
SETTINGS = Settings(CPU, budget=0.001)
SEGMENTS = Workload("small", (0, 400, 0, 1, 23, 0))


def test_every_input_is_at_least_64_mb():
    shapes = list(scan.shapes(SETTINGS))
    assert len(shapes) == 10
    assert all(4 * each.batches * each.length * each.width >= 2**26 for each in shapes)
    assert all(each.segments.rows == each.length for each in shapes[4:])


@pytest.mark.parametrize("op", ["sum", "linear_scan"])
@pytest.mark.parametrize("segments", [None, SEGMENTS], ids=["whole", "cut"])
def test_the_right_answers_are_right(op, segments):
    inputs = Inputs(Shape(op, 2, SEGMENTS.rows, 3, segments), CPU)
    truth = scan_oracle.linear_scan(inputs.a, inputs.b, inputs.ptr, None, reverse=False)
    torch.testing.assert_close(inputs.expected, truth.value, rtol=1e-12, atol=0)


def test_the_suite_checks_and_times_every_row(monkeypatch, tmp_path):
    small = [Shape(each.op, each.batches, 50, min(each.width, 4)) for each in scan.DENSE]
    monkeypatch.setattr(scan, "DENSE", small)
    monkeypatch.setattr(scan, "SKEWED_ELEMENTS", 10_000)
    monkeypatch.setattr(scan, "ACCURACY_ELEMENTS", 10_000)
    path = tmp_path / "results.json"
    assert (
        cli.main(["bench", "scan", "--device", "cpu", "--seconds", "0.001", "--json", str(path)])
        == 0
    )
    comparisons = json.loads(path.read_text())["comparisons"]
    assert len(comparisons) == 12
    assert all(each["rows"][1]["kernels"] for each in comparisons)
    assert all(0 < row["error"] < 1e-6 for row in comparisons[-1]["rows"])


def test_a_broken_peer_is_named_and_a_wrong_one_is_not_timed(monkeypatch):
    def crashes():
        raise RuntimeError("out of registers\nand a long listing")

    peers = [
        Peer("missing", lambda inputs: scan_peers._function("no_such_package", "scan")),
        Peer("crashing", lambda inputs: crashes),
        Peer("uncut", lambda inputs: lambda: inputs.b.cumsum(1)),
        Peer("slow", lambda inputs: crashes, is_slow=True),
    ]
    monkeypatch.setattr(scan_peers, "installable", lambda inputs: peers)
    *_, missing, crashing, uncut, slow = scan.measure(skewed("sum", 3000, 3), SETTINGS).rows
    assert missing.reason.startswith("ModuleNotFoundError")
    assert crashing.reason.startswith("RuntimeError: out of registers")
    assert [row.status for row in (crashing, uncut, slow)] == ["failed", "wrong", "skipped"]
    assert all(row.role == "peer" and not row.timing for row in (missing, crashing, uncut, slow))
