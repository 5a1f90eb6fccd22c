import gzip
import json

import pytest
import torch
import torch_geometric.nn

from opsdispatch import cli
from opsdispatch.bench.harness.memory import peak_bytes
from opsdispatch.bench.harness.settings import Settings
from opsdispatch.bench.suites import gather, hgt, rgcn
from opsdispatch.bench.workloads import graphs
from opsdispatch.bench.workloads import ragged as workloads
from opsdispatch.bench.workloads.ragged import FLOAT32
from opsdispatch.nn import HGTConv, RGCNConv

CPU = torch.device("cpu")
SETTINGS = Settings(CPU, budget=0.001)
# The first relation fills more than one padded block, and the second is empty.
SMALL = graphs.synthetic("small", 400, (700, 0, 1, 40, 90))
TRIPLES = b"ann\tlikes\tbo\r\n\nbo\tknows\tcy\n"


def triples_of(graph):
    return sorted(zip(*graph.edge_index.tolist(), graph.edge_type.tolist(), strict=True))


@pytest.mark.parametrize("content", [TRIPLES, gzip.compress(TRIPLES, mtime=0)], ids=["txt", "gz"])
def test_a_file_is_read_with_inverse_edges(tmp_path, content):
    (tmp_path / "train").write_bytes(content)
    graph = graphs.read(tmp_path / "train")
    assert (graph.nodes, graph.types) == (3, 4)
    assert triples_of(graph) == [(0, 1, 0), (1, 0, 2), (1, 2, 1), (2, 1, 3)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TRIPLES + b"a,b,c\n", ":4: expected 3 names"),
        (b"\n", "holds no triples"),
        (gzip.compress(TRIPLES, mtime=0)[:-5], "cannot read"),
        (None, "cannot read"),
    ],
)
def test_the_command_says_what_is_wrong_with_a_graph(tmp_path, capsys, content, message):
    if content is not None:
        (tmp_path / "train").write_bytes(content)
    with pytest.raises(SystemExit):
        cli.main(["bench", "rgcn", "--graph", str(tmp_path / "train")])
    assert message in capsys.readouterr().err


def test_the_synthetic_graph_is_like_codex_m_and_always_the_same():
    graph = graphs.like_codex_m()
    targets = graph.edge_index[1]
    assert "synthetic" in str(graph)
    assert (graph.nodes, graph.types, len(targets)) == (17_050, 102, 2 * 185_584)
    pairs = (graph.edge_type * graph.nodes + targets).unique()
    assert len(pairs) / len(targets) == pytest.approx(0.27, abs=0.03)
    assert targets.bincount().max() > 100 * targets.bincount().median()
    assert torch.equal(graph.edge_index, graphs.like_codex_m().edge_index)


def test_variants_of_a_graph():
    assert SMALL.merged(3).edge_type.bincount().tolist() == [740, 90, 1] * 2
    assert SMALL.commonest(3).edge_type.bincount().tolist() == [700, 90, 40] * 2
    assert gather.with_hub(SMALL).edge_index[1].bincount().max() > 0.8 * len(SMALL.edge_type)


@pytest.mark.parametrize("measure", [rgcn.measure, rgcn.measure_new_graphs, hgt.measure])
def test_a_model_suite_checks_times_and_weighs_each_row(measure):
    ours, *others = rows = measure(SMALL, 16, FLOAT32, SETTINGS).rows
    assert all(row.timing and row.peak_bytes for row in rows)
    assert [row.name for row in rows if row.error is None] in ([], ["untyped SAGEConv"])
    assert ours.kernels
    assert not any(row.kernels for row in others)


@pytest.mark.parametrize(
    ("measure", "layer", "parameter"),
    [
        (rgcn.measure_new_graphs, RGCNConv, "weight"),
        (hgt.measure, HGTConv, "k_rel.weight"),
        (hgt.measure, HGTConv, "p_rel.node__r0__node"),
    ],
)
def test_a_wrong_gradient_is_found(monkeypatch, measure, layer, parameter):
    forward = layer.forward

    def faulty(self, *arguments):
        self.get_parameter(parameter).register_hook(lambda grad: grad * 1.05)
        return forward(self, *arguments)

    monkeypatch.setattr(layer, "forward", faulty)
    assert [row.timing is None for row in measure(SMALL, 16, FLOAT32, SETTINGS).rows] == [
        True,
        False,
    ]


def test_stock_hgt_is_run_with_many_types_only_if_asked(monkeypatch):
    monkeypatch.setattr(hgt, "STOCK_CPU_LIMIT", 10)
    for slow_peers, status in (False, "skipped"), (True, "timed"):
        settings = Settings(CPU, budget=0.001, slow_peers=slow_peers)
        assert hgt.measure(SMALL.merged(1), 4, FLOAT32, settings).rows[1].status == status


def test_each_step_gets_a_new_graph(monkeypatch):
    seen, forward = [], torch_geometric.nn.RGCNConv.forward

    def watched(self, x, edge_index, edge_type):
        seen.append(edge_index)
        return forward(self, x, edge_index, edge_type)

    monkeypatch.setattr(RGCNConv, "forward", watched)
    rgcn.measure_new_graphs(SMALL, 4, FLOAT32, SETTINGS)
    assert len({each.data_ptr() for each in seen}) == len(seen) > 3
    assert not any(map(torch.equal, seen, seen[1:]))


def test_the_gather_suite_checks_us_and_the_peers():
    groups = workloads.zipf("groups", rows=60, types=5)
    for comparison in (
        gather.measure_sum(gather.with_hub(SMALL), 12, FLOAT32, SETTINGS),
        gather.measure_groups(groups, FLOAT32, SETTINGS),
    ):
        assert all(row.timing and row.error < 1e-5 for row in comparison.rows)
        assert comparison.rows[0].kernels


def test_peak_memory_counts_what_is_held_at_once():
    kept = [torch.empty(1 << 20, dtype=torch.uint8)]

    def call():
        kept.append(torch.empty(1000, dtype=torch.uint8))
        for _ in range(3):
            torch.empty(5000, dtype=torch.uint8)

    assert peak_bytes(call, CPU) == 6000


def test_the_command_names_the_best_peer(tmp_path, capsys):
    (tmp_path / "train").write_bytes(TRIPLES)
    options = ["rgcn", "--graph", tmp_path / "train", "--json", tmp_path / "out", "--device", "cpu"]
    assert cli.main(["bench", *map(str, options), "--seconds", "0.001"]) == 0
    fixed, _ = json.loads((tmp_path / "out").read_text())["comparisons"]
    best = min((row for row in fixed["rows"] if row["role"] == "peer"), key=lambda r: r["seconds"])
    assert fixed["best_peer"] == best["name"]
    assert "3 nodes, 4 edges, 4 types" in capsys.readouterr().out
