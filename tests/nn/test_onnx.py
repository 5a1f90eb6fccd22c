"""What PyG can export to ONNX, an accelerated model can."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close

from opsdispatch import accelerate, explain

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

pytestmark = pytest.mark.filterwarnings("ignore")  # both exporters warn about PyG's code


class Model(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, edge_index, edge_type):
        if isinstance(self.layer, pyg.HeteroDictLinear):
            return torch.cat(list(self.layer({"a": x, "b": x[:3].cos()}).values()))
        return self.layer(x, edge_index, edge_type)


def inputs():
    return {
        "x": torch.randn(9, 8),
        "edge_index": torch.randint(9, (2, 30)),
        "edge_type": torch.randint(3, (30,)),
    }


# PyG cannot export HeteroLinear or HGTConv, nor RGCNConv without blocks through torch.export.
CASES = [
    ("HeteroDictLinear", {}, [False, True]),
    ("FastRGCNConv", {}, [False, True]),
    ("FastRGCNConv", {"num_bases": 2, "aggr": "sum"}, [False]),
    ("RGCNConv", {}, [False]),
    ("RGCNConv", {"num_blocks": 2}, [False, True]),
]


@pytest.mark.parametrize(
    ("name", "options", "dynamo"),
    [(name, options, dynamo) for name, options, exporters in CASES for dynamo in exporters],
    ids=str,
)
def test_the_exported_model_runs_on_another_graph(tmp_path, name, options, dynamo):
    model = Model(getattr(pyg, name)(8, 8, ["a", "b"] if "Dict" in name else 3, **options)).eval()
    example, other, path = inputs(), inputs(), str(tmp_path / "model.onnx")
    expected = model(**other)
    assert explain(accelerate(model), **example)
    torch.onnx.export(model, (*example.values(),), path, input_names=list(example), dynamo=dynamo)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (out,) = session.run(None, {x.name: other[x.name].numpy() for x in session.get_inputs()})
    assert_close(torch.from_numpy(out), expected)
    assert explain(model, **example), "the export left the layer on PyG's code"
