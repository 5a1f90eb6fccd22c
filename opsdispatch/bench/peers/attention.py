"""Other people's attention over edges. Each gets its edges ready made, in the form it likes."""

import sys
from collections.abc import Callable
from functools import cache
from importlib import metadata, util
from typing import Any

import torch
from torch import Tensor
from torch_geometric.utils import scatter, softmax

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # from query, key and value

_ANEMOI = "anemoi-models"


def eager_pyg(edge_index: Tensor, like: Tensor) -> Attend:
    """The calls that `TransformerConv` makes after its projections."""
    (sources, targets), (nodes, _, width) = edge_index, like.shape

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        scores = (query.index_select(0, targets) * key.index_select(0, sources)).sum(2)
        weights = softmax(scores / width**0.5, targets, num_nodes=nodes)
        out: Tensor = scatter(
            value.index_select(0, sources) * weights[:, :, None], targets, 0, nodes
        )
        return out

    return attend


def against_anemoi(dtype: torch.dtype, device: torch.device) -> str:
    try:
        metadata.distribution(_ANEMOI)
    except metadata.PackageNotFoundError:
        return f"needs {_ANEMOI} 0.18 or later, which is not installed"
    if device.type != "cuda":
        return "needs a GPU"
    return "does not take float64" if dtype == torch.float64 else ""


@cache
def _anemoi_attention() -> Any:
    """Loaded by path, since that file needs only Triton and its package needs much more."""
    path = metadata.distribution(_ANEMOI).locate_file("anemoi/models/triton/gt.py")
    spec = util.spec_from_file_location("anemoi_triton_gt", str(path))
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = module = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.graph_transformer_attention_conv


def anemoi(edge_index: Tensor, like: Tensor) -> Attend:
    """Its kernel cannot do without features for each edge, so it gets zeros."""
    kernel, bounds = _anemoi_attention(), torch.arange(len(like) + 1, device=like.device)
    targets, order = edge_index[1].sort(stable=True)
    sources = edge_index[0][order]
    sorted_sources, places = sources.sort(stable=True)
    by_target = sources, torch.searchsorted(targets, bounds)
    by_source = torch.searchsorted(sorted_sources, bounds), places, targets
    zeros = like.new_zeros(len(sources), *like.shape[1:])
    return lambda query, key, value: kernel(query, key, value, zeros, by_target, by_source)
