"""`HANConv` by pairs: its attention across edge types skips the targets that have no edge."""

from functools import partial
from operator import index
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.typing import Adj, EdgeType, NodeType

from opsdispatch._compat.modes import needs_operators
from opsdispatch.dispatch import layer_log
from opsdispatch.nn import fast_path
from opsdispatch.nn.fusion import attending, small, tuning
from opsdispatch.nn.fusion.attention import Tensors
from opsdispatch.nn.fusion.engine import Output, PlannedLayer
from opsdispatch.nn.fusion.term import LINEARS, Attends, Term, dtype_in_product, read_graph
from opsdispatch.plugin import sum_dtype
from opsdispatch.reference.attention import Form


class HANConv(pyg.HANConv):
    """PyG's `HANConv`: GAT's attention within each edge type, and then attention across them."""

    # propagate_type: (x: PairTensor, alpha: PairTensor)
    # See `RGCNConv` for why both of these are here.
    propagate = pyg.MessagePassing.propagate

    def forward(
        self,
        x_dict: dict[NodeType, Tensor],
        edge_index_dict: dict[EdgeType, Adj],
        return_semantic_attention_weights: bool = False,
    ) -> Any:
        """Returns `[nodes, out_channels]` for each node type, or None if no edge type ends there.

        Args:
            x_dict: `[nodes, in_channels]` for each node type.
            edge_index_dict: `[2, E]` for each edge type.
            return_semantic_attention_weights: also returns each node type's weights for its edge
                types.
        """
        given = x_dict, edge_index_dict, return_semantic_attention_weights
        theirs = partial(pyg.HANConv.forward, self, *given)
        if len(edge_index_dict) < tuning.HAN_TYPES and x_dict and not needs_operators():
            xs, most = list(x_dict.values()), tuning.HAN_ATTENDED
            most = most / (self.out_channels + tuning.SOFTMAX_WIDTH) - sum(map(len, xs))
            if out := small.try_pygs_code(self, xs[0], edge_index_dict.values(), most, theirs):
                return out
        reason = self._why_unfused(x_dict, edge_index_dict)
        layer_log.note(self, reason)
        if reason:
            return theirs()
        values = {key: self.proj[key](x) for key, x in x_dict.items()}
        terms = self._terms(values, edge_index_dict)
        layer = PlannedLayer("\n".join(["HANConv", *[f"{k}" for k in edge_index_dict]]), terms)
        messages = layer.run([Output([term], None) for term in terms])
        outs: dict[NodeType, Tensor | None] = dict.fromkeys(x_dict)
        weights: dict[NodeType, Tensor | None] = dict.fromkeys(x_dict)
        for key, x in x_dict.items():
            if places := [p for p, edge_type in enumerate(edge_index_dict) if edge_type[2] == key]:
                own = [terms[place].finished(messages[place]).relu() for place in places]
                if x.shape[0] > 0:
                    weights[key] = shares = self._semantic_weights(own, x.shape[0])
                    own = [each * share for each, share in zip(own, shares.unbind(), strict=True)]
                outs[key] = layer.into_targets(places, own)
        return (outs, weights) if return_semantic_attention_weights else outs

    def _form(self) -> Form:
        dropout = attending.dropout_of(self)
        return Form("additive", self.heads, slope=self.negative_slope, dropout=dropout)

    def _terms(self, values: dict[NodeType, Tensor], edge_index_dict: Any) -> list[Term]:
        terms, form = [], self._form()
        diagonal = torch.eye(self.heads, dtype=torch.bool, device=self.q.device)[:, :, None]
        for edge_type, edge_index in edge_index_dict.items():
            source, target = values[edge_type[0]], values[edge_type[2]]
            vectors = self.lin_src["__".join(edge_type)], self.lin_dst["__".join(edge_type)]
            keys, queries = ((each * diagonal).flatten(1) for each in vectors)
            graph = source, target, target.shape[0], fast_path.unwrapped(edge_index), None, False
            dtypes = source.dtype, torch.promote_types(source.dtype, keys.dtype)
            attention = Attends(form, Tensors(query_weight=queries, key_weight=keys), None)
            terms.append(Term(*graph, None, None, None, *dtypes, attention=attention))
        return terms

    def _semantic_weights(self, messages: list[Tensor], nodes: int) -> Tensor:
        """The mean is over all the nodes. Those without a row all score as a row of zeros does."""
        rows = torch.cat([*messages, messages[0].new_zeros(1, self.out_channels)])
        hidden, counts = self.k_lin(rows).tanh(), [each.shape[0] for each in messages]
        *parts, blank = hidden.split([*counts, 1])
        wide = sum_dtype(hidden.dtype)
        totals = [
            part.sum(0, dtype=wide) + (nodes - count) * blank[0].to(wide)
            for part, count in zip(parts, counts, strict=True)
        ]
        scores = (torch.stack(totals) * self.q).sum(1) / nodes
        weights: Tensor = scores.softmax(0).to(rows.dtype)
        return weights

    def _why_unfused(self, x_dict: Any, edge_index_dict: Any) -> str:
        """PyG has its own results or errors for all that is refused here."""
        if not edge_index_dict:
            return "it has no edge types"
        if reason := fast_path.why_called("k_lin", self.k_lin, *LINEARS):
            return reason
        first = next(iter(x_dict.values()), None)
        for key, x in x_dict.items():
            if key not in self.proj or not fast_path.is_matrix(x):
                return f"its x_dict[{key!r}] is not a plain matrix of floats for a known node type"
            if type(self.proj[key]) not in LINEARS:
                return f"its proj[{key!r}] is a {type(self.proj[key]).__name__}"
            if (dtype_in_product(x), x.device) != (dtype_in_product(first), first.device):  # type: ignore[arg-type,union-attr]
                return "its node types differ in dtype or device"
        for edge_type, edge_index in edge_index_dict.items():
            if "__".join(edge_type) not in self.lin_src or not all(
                k in x_dict for k in edge_type[::2]
            ):
                return f"it has no parameters or no features for {edge_type}"
            x = x_dict[edge_type[0]], x_dict[edge_type[2]]
            graph = read_graph(self, pyg.HANConv, x, edge_index, None, node_dims=(0,))
            if isinstance(graph, str):
                return graph
        assert first is not None
        width = index(self.out_channels)
        if width % self.heads:
            return "its heads do not divide its out_channels"
        return attending.why_refused(
            self._form(), first.device, dtype_in_product(first), width, width
        )
