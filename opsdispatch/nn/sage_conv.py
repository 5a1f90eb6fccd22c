"""`SAGEConv` on the fused sums."""

from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.typing import Adj, Size

from opsdispatch._compat.modes import is_scripting
from opsdispatch.nn import fast_path
from opsdispatch.nn.fusion.layer import run_conv
from opsdispatch.nn.fusion.term import ADAPTERS, LINEARS, Adapter, Features, Term, read_call


class SAGEConv(pyg.SAGEConv):
    """PyG's `SAGEConv`: `lin_l(aggregate(x[0])) + lin_r(x[1])`, fused for the sum and the mean."""

    # propagate_type: (x: OptPairTensor)
    # See `RGCNConv` for why both of these are here.
    propagate = pyg.MessagePassing.propagate
    _pyg_forward = fast_path.as_pyg_forward(pyg.SAGEConv.forward)

    def forward(self, x: Features, edge_index: Adj, size: Size = None) -> Tensor:
        """Returns `[targets, out_channels]`.

        Args:
            x: `[nodes, in_channels]`, or a pair for the sources and the targets (or None).
            edge_index: `[2, E]`.
            size: the numbers of sources and of targets.
        """
        if is_scripting():
            out: Tensor = self._pyg_forward(x, edge_index, size)
            return out
        return run_conv(self, _ADAPTER, x, edge_index, size)


def _read(conv: Any, x: Any, edge_index: Any, size: Any = None) -> Term | str:
    root_lin = "lin_r" if conv.root_weight else None
    term = read_call(conv, pyg.SAGEConv, x, edge_index, None, size, "lin_l", root_lin)
    if isinstance(term, str):
        return term
    if conv.project and hasattr(conv, "lin"):
        if reason := fast_path.why_called("lin", conv.lin, *LINEARS):
            return reason
        term = term._replace(source=conv.lin(term.source).relu())
    return term._replace(finish=_normalize) if conv.normalize else term


def _normalize(out: Tensor) -> Tensor:
    return torch.nn.functional.normalize(out, p=2.0, dim=-1)


ADAPTERS[SAGEConv] = _ADAPTER = Adapter(pyg.SAGEConv, _read)
