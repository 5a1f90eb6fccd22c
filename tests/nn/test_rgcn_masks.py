"""An explainer's edge masks on `RGCNConv`, where PyG's own layer raises."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

from opsdispatch import explain
from opsdispatch.nn import RGCNConv


def test_each_message_is_multiplied_by_its_mask(device):
    conv = RGCNConv(1, 1, 2, root_weight=False, bias=False).to(device)
    conv.weight.data = torch.tensor([[[1.0]], [[100.0]]], device=device)
    x = torch.tensor([[1.0], [3.0], [10.0]], device=device)
    edges = torch.tensor([[0, 2, 1], [0, 0, 0]], device=device)
    types = torch.tensor([0, 1, 0], device=device)
    mask = torch.tensor([1.0, 0.5, 2.0], device=device, requires_grad=True)
    set_masks(conv, mask, edges, apply_sigmoid=False)
    out = conv(x, edges, types)[0, 0]
    assert out.item() == (1 + 2 * 3) / 2 + 0.5 * 10 * 100
    assert torch.autograd.grad(out, mask)[0].tolist() == [0.5, 1000, 1.5]
    assert conv(x, edges, types, torch.full_like(mask, 2))[0, 0] == 2 * out
    assert explain(conv, x, edges, types).layers[0].fused
    with pytest.raises(ValueError, match=r"the explainer's edge mask must be \[2\]"):
        conv(x, edges[:, :2], types[:2])
    clear_masks(conv)
    assert conv(x, edges, types)[0, 0].item() == 2 + 1000


class Model(torch.nn.Module):
    def __init__(self, conv):
        super().__init__()
        torch.manual_seed(0)
        self.convs = torch.nn.ModuleList(conv(16, 16, 4) for _ in range(2))

    def forward(self, x, edge_index, edge_type):
        for conv in self.convs:
            x = conv(x, edge_index, edge_type).tanh()
        return x


class Masked(pyg.FastRGCNConv):
    """It sends all messages at once, and so can mask them."""

    # propagate_type: (x: Tensor, edge_type: OptTensor)
    propagate = pyg.MessagePassing.propagate


def test_gnn_explainer_finds_the_masks_of_the_fast_layer(graph):
    x, edge_index, edge_type = graph()

    def explained(conv):
        config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
        algorithm, model = GNNExplainer(epochs=5), Model(conv)
        explainer = Explainer(model, algorithm, "model", config, edge_mask_type="object")
        return explainer(x.detach().float(), edge_index, edge_type=edge_type, index=1).edge_mask

    ours = explained(RGCNConv)
    assert ours.std() > 0
    assert_close(ours, explained(Masked), rtol=1e-3, atol=1e-4)
