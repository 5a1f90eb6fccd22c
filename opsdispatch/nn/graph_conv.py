"""`GraphConv` on the fused sums."""

from typing import Any

import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.typing import Adj, OptTensor, Size

from opsdispatch._compat.modes import is_scripting
from opsdispatch.nn import fast_path
from opsdispatch.nn.fusion.layer import run_conv
from opsdispatch.nn.fusion.term import ADAPTERS, Adapter, Features, Term, read_call


class GraphConv(pyg.GraphConv):
    """PyG's `GraphConv`: `lin_rel(aggregate(edge_weight * x[0])) + lin_root(x[1])`."""

    # propagate_type: (x: OptPairTensor, edge_weight: OptTensor)
    # See `RGCNConv` for why both of these are here.
    propagate = pyg.MessagePassing.propagate
    _pyg_forward = fast_path.as_pyg_forward(pyg.GraphConv.forward)

    def forward(
        self, x: Features, edge_index: Adj, edge_weight: OptTensor = None, size: Size = None
    ) -> Tensor:
        """Returns `[targets, out_channels]`.

        Args:
            x: `[nodes, in_channels]`, or a pair for the sources and the targets (or None).
            edge_index: `[2, E]`.
            edge_weight: `[E]`, a factor for each edge's message.
            size: the numbers of sources and of targets.
        """
        if is_scripting():
            out: Tensor = self._pyg_forward(x, edge_index, edge_weight, size)
            return out
        return run_conv(self, _ADAPTER, x, edge_index, edge_weight, size)


def _read(
    conv: Any, x: Any, edge_index: Any, edge_weight: Any = None, size: Any = None
) -> Term | str:
    return read_call(conv, pyg.GraphConv, x, edge_index, edge_weight, size, "lin_rel", "lin_root")


ADAPTERS[GraphConv] = _ADAPTER = Adapter(pyg.GraphConv, _read)
