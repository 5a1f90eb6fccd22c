"""`HANConv` by pairs: its attention across edge types skips the targets that have no edge."""

from functools import partial
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.typing import Adj, EdgeType, NodeType

from opsdispatch._compat.modes import needs_operators
from opsdispatch.dispatch import layer_log
from opsdispatch.nn import fast_path
from opsdispatch.nn.fusion import reader, small, tuning
from opsdispatch.nn.fusion.attention import Tensors
from opsdispatch.nn.fusion.engine import Output, PlannedLayer
from opsdispatch.nn.fusion.term import LINEARS, Term, dtype_in_product, read_linear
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
        terms = self._read(x_dict, edge_index_dict)
        layer_log.note(self, terms if isinstance(terms, str) else "")
        if isinstance(terms, str):
            return theirs()
        layer = PlannedLayer("\n".join(["HANConv", *[f"{k}" for k in edge_index_dict]]), terms)
        messages = layer.run([Output([term], None) for term in terms])
        outs: dict[NodeType, Tensor | None] = dict.fromkeys(x_dict)
        weights: dict[NodeType, Tensor | None] = dict.fromkeys(x_dict)
        for key, x in x_dict.items():
            if places := [p for p, edge_type in enumerate(edge_index_dict) if edge_type[2] == key]:
                own = [messages[place] for place in places]
                own, weights[key] = self._weigh(own, x.shape[0], terms[0].out_dtype)
                outs[key] = layer.into_targets(places, own)
        return (outs, weights) if return_semantic_attention_weights else outs

    def _weigh(
        self, messages: list[Tensor], nodes: int, dtype: torch.dtype
    ) -> tuple[list[Tensor], Tensor | None]:
        """Each edge type's activated messages times its weight, and the weights.

        A type's score is a mean over all the nodes, of which those without a row count as zeros.
        The softmax ignores what all types share, so each row counts by how it differs from those.
        """
        counts, blank = (
            [each.shape[0] for each in messages],
            messages[0].new_zeros(1, self.out_channels),
        )
        rows = torch.cat([*messages, blank]).to(dtype).relu()
        parts = list(rows.split([*counts, 1])[:-1])
        if nodes == 0:
            return parts, None
        scores = (self.k_lin(rows).tanh() * self.q).sum(1, dtype=sum_dtype(dtype))
        totals = [each.sum() for each in (scores[:-1] - scores[-1]).split(counts)]
        weights: Tensor = (torch.stack(totals) / nodes).softmax(0).to(dtype)
        return [each * share for each, share in zip(parts, weights.unbind(), strict=True)], weights

    def _read(self, x_dict: Any, edge_index_dict: Any) -> list[Term] | str:
        """A term for each edge type, or why PyG's own code must run."""
        if not edge_index_dict:
            return "it has no edge types"
        if reason := fast_path.why_called("k_lin", self.k_lin, *LINEARS):
            return reason
        heads, width, kinds = self.heads, self.out_channels, set()
        linears: dict[NodeType, Any] = {}
        for key, x in x_dict.items():
            if key not in self.proj or not fast_path.is_matrix(x):
                return f"its x_dict[{key!r}] is not a plain matrix of floats for a known node type"
            linears[key] = found = read_linear(self.proj, key, x)
            if isinstance(found, str):
                return found.replace(f"its {key}", f"its proj[{key!r}]")
            kinds.add((dtype_in_product(x), found[0].dtype, x.device, found[0].shape[0]))
        dropout, terms = reader.dropout_of(self), []
        form = Form("additive", heads, slope=self.negative_slope, dropout=dropout)
        for edge_type, edge_index in edge_index_dict.items():
            name, (source, _, target) = "__".join(edge_type), edge_type
            if name not in self.lin_src or source not in x_dict or target not in x_dict:
                return f"it has no parameters or no features for {edge_type}"
            call = reader.Reader(
                self, pyg.HANConv, (x_dict[source], x_dict[target]), edge_index, None
            )
            (weight, bias), vectors = linears[source], (self.lin_src[name], self.lin_dst[name])
            call.require(
                len(kinds) == 1 and weight.shape[0] == width // heads * heads,
                "its projections do not match",
            )
            call.require_alike("proj", weight, weight.shape)
            for argument, each in zip(("lin_src", "lin_dst"), vectors, strict=True):
                call.require_alike(argument, each, (1, heads, width // heads))
            query_weight, query_bias = linears[target]
            tensors = Tensors(query_weight, query_bias, None, None, bias, *vectors)
            term = call.term(form, weight, tensors)
            if isinstance(term, str):
                return term
            terms.append(term._replace(out_dtype=torch.promote_types(term.dtype, weight.dtype)))
        return terms
