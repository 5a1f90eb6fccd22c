"""The suite `attention`."""

import json
from dataclasses import replace

import pytest
import torch

from opsdispatch import cli, edge_attention
from opsdispatch.bench.harness.settings import Settings
from opsdispatch.bench.peers import attention as peers
from opsdispatch.bench.suites import attention
from opsdispatch.bench.workloads.attention import GRAPHS

SETTINGS = Settings(torch.device("cpu"), budget=0.001, widths=[8], scale=0.0005)


def rows_of(name):
    (job,) = attention.jobs(replace(SETTINGS, names=[name]))
    return job().rows


@pytest.mark.parametrize("name", GRAPHS)
def test_each_graph_is_checked_timed_and_weighed(name):
    one_sum, ours, pyg, anemoi = rows_of(name)
    assert all(row.timing and row.peak_bytes for row in (one_sum, ours, pyg))
    assert [row.role for row in (one_sum, ours, pyg)] == ["baseline", "ours", "peer"]
    assert 0 < ours.error < 1e-5 and ours.kernels and not pyg.kernels
    assert anemoi.status == "skipped" and anemoi.reason.startswith("needs")


def test_each_node_of_the_mesh_has_eight_other_sources():
    nodes, edge_index = GRAPHS["mesh-attention"].make(0.0004, None)
    assert nodes == 200 and (edge_index[0] != edge_index[1]).all()
    assert edge_index.unique(dim=1)[1].bincount().tolist() == [8] * 200


def test_a_wrong_gradient_is_found(monkeypatch):
    def wrong(query, key, value, edges):
        return edge_attention(query, key + 0.01 * (key - key.detach()), value, edges)

    monkeypatch.setattr(attention, "edge_attention", wrong)
    assert [row.status for row in rows_of("mesh-attention")[1:3]] == ["wrong", "timed"]


def test_anemoi_is_loaded_by_path_and_gets_the_edges_both_ways(monkeypatch, tmp_path):
    source = tmp_path / "anemoi/models/triton/gt.py"
    source.parent.mkdir(parents=True)
    source.write_text("def graph_transformer_attention_conv(*arguments): return arguments[3:]")
    (tmp_path / "anemoi_models-1.dist-info").mkdir()
    (tmp_path / "anemoi_models-1.dist-info/METADATA").write_text("Name: anemoi-models")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(peers, "_anemoi_attention", peers._anemoi_attention.__wrapped__)
    assert peers.against_anemoi(torch.float32, torch.device("cuda")) == ""

    x = torch.ones(3, 1, 2)
    features, by_target, by_source = peers.anemoi(torch.tensor([[0, 2, 0], [2, 0, 0]]), x)(x, x, x)
    assert torch.equal(features, torch.zeros(3, 1, 2))
    assert [each.tolist() for each in by_target] == [[2, 0, 0], [0, 2, 2, 3]]
    assert [each.tolist() for each in by_source] == [[0, 2, 2, 3], [1, 2, 0], [0, 0, 2]]


def test_the_command_lists_the_graphs_and_runs_the_one_that_is_named(tmp_path, capsys):
    assert cli.main(["bench", "--list"]) == 0
    listed = capsys.readouterr().out
    assert all(name in listed for name in GRAPHS)
    path = tmp_path / "results.json"
    options = "attention models --workload mesh-attention --device cpu --scale 1e-4 --seconds 0.001"
    assert cli.main(["bench", *options.split(), "--json", str(path)]) == 0
    (record,) = json.loads(path.read_text())["comparisons"]
    assert "4 heads of 32" in record["title"] and {"baseline", "best peer"} <= set(record["ratios"])
