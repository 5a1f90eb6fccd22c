import importlib.util
import math
import re
import sys

import link_prediction
import pytest
import torch
from training import filtered_mrr, true_tails


@pytest.fixture
def demo(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["link_prediction.py", *map(str, arguments)])
        link_prediction.main()
        return capsys.readouterr().out

    return run


@pytest.mark.skipif(not importlib.util.find_spec("pykeen"), reason="UMLS comes with pykeen")
def test_learns_umls_with_the_losses_of_stock_pyg(demo):
    out = demo("--steps", 40, "--batch-size", 512, "--width", 32)
    ours, stock = (
        float(re.search(rf"^{name} +\S+ +\S+ +(\S+)", out, re.MULTILINE)[1])
        for name in ("opsdispatch", "stock PyG")
    )
    assert ours > 0.3  # chance is about 0.05
    assert ours == pytest.approx(stock, abs=0.01)
    assert float(re.search(r"losses in 40 steps: (\S+)", out)[1]) < 1e-4
    assert re.search(r"segment_matmul on \w+/\w+.*segment_outer on \w+/\w+", out)


def test_says_how_to_get_the_default_graph(demo, monkeypatch):
    monkeypatch.setitem(sys.modules, "pykeen", None)
    with pytest.raises(SystemExit, match="pip install --no-deps pykeen"):
        demo()


def test_a_bad_file_ends_in_a_message(demo, tmp_path):
    for split in ("train", "valid", "test"):
        (tmp_path / f"{split}.csv").write_text("a,b,c\na,b\n")
    with pytest.raises(SystemExit, match=r"train\.csv:2: expected 3 fields"):
        demo(tmp_path)


class FixedScores(torch.nn.Module):
    def __init__(self, scores):
        super().__init__()
        self.scores = torch.tensor(scores)

    def forward(self, heads, relations):
        return self.scores.repeat(len(heads), 1)


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([9.0, 8.0, 7.0, 6.0], 1 / 2),
        ([1.0] * 4, 1 / 2),
        ([0.0, 9.0, 1.0, 0.0], 1.0),
        ([0.0, 0.0, math.nan, 0.0], math.nan),
    ],
)
def test_mrr_leaves_out_other_true_tails_and_halves_ties(scores, expected):
    known = true_tails(torch.tensor([[0, 0, 1], [0, 0, 2], [3, 0, 0]]))
    mrr = filtered_mrr(FixedScores(scores), torch.tensor([[0, 0, 2]]), known)
    assert mrr == pytest.approx(expected, nan_ok=True)
