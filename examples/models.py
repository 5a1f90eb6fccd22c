"""Models that score every entity as the tail of a (head, relation) query.

They are written with stock PyG and know nothing of opsdispatch.
"""

import torch
from torch import Tensor
from torch_geometric.nn import HeteroLinear, RGCNConv, SAGEConv, to_hetero

ENTITY = "entity"  # the only node type


class LinkPredictor(torch.nn.Module):
    """Has two steps, so that an evaluation can encode the entities once for all its queries."""

    def encode(self) -> Tensor:
        """A vector for each entity."""
        raise NotImplementedError

    def score(self, entities: Tensor, heads: Tensor, relations: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, heads: Tensor, relations: Tensor) -> Tensor:
        return self.score(self.encode(), heads, relations)


class Rescal(LinkPredictor):
    """RESCAL with a bias: each relation's own affine map carries a head towards its tails."""

    def __init__(self, entities: int, relations: int, width: int) -> None:
        super().__init__()
        self.embedding = torch.nn.Parameter(torch.randn(entities, width) * width**-0.5)
        self.transform = HeteroLinear(width, width, num_types=relations)
        self.dropout = torch.nn.Dropout(0.2)

    def encode(self) -> Tensor:
        return self.embedding

    def score(self, entities: Tensor, heads: Tensor, relations: Tensor) -> Tensor:
        queries: Tensor = self.transform(self.dropout(entities.index_select(0, heads)), relations)
        return queries @ entities.T


class DistMult(LinkPredictor):
    """A decoder for any encoder: each relation scales each dimension of the head."""

    diagonals: Tensor
    dropout: torch.nn.Dropout

    def score(self, entities: Tensor, heads: Tensor, relations: Tensor) -> Tensor:
        sources: Tensor = self.dropout(entities.index_select(0, heads))
        return (sources * self.diagonals.index_select(0, relations)) @ entities.T


class Rgcn(DistMult):
    """Two R-GCN layers over the training graph, then DistMult (Schlichtkrull et al. 2018)."""

    edge_index: Tensor
    edge_type: Tensor

    def __init__(self, entities: int, relations: int, width: int, triples: Tensor) -> None:
        super().__init__()
        heads, kinds, tails = triples.unbind(1)
        self.register_buffer("edge_index", torch.stack([heads, tails]), persistent=False)
        self.register_buffer("edge_type", kinds.contiguous(), persistent=False)
        self.embedding = torch.nn.Parameter(torch.randn(entities, width))
        self.convs = torch.nn.ModuleList(RGCNConv(width, width, relations) for _ in range(2))
        self.diagonals = torch.nn.Parameter(torch.randn(relations, width) * width**-0.5)
        self.dropout = torch.nn.Dropout(0.2)

    def encode(self) -> Tensor:
        x: Tensor = self.embedding
        for conv in self.convs:
            messages = conv(x, self.edge_index, self.edge_type)
            # The layer sums over relations, so its scale grows with their number.
            x = x + torch.nn.functional.gelu(torch.layer_norm(messages, x.shape[1:]))
        return x


class UntypedSage(torch.nn.Module):
    """Two GraphSAGE layers (Hamilton et al. 2017), written for a graph without types."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.convs = torch.nn.ModuleList(SAGEConv(width, width) for _ in range(2))

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for conv in self.convs:
            x = x + torch.nn.functional.gelu(torch.layer_norm(conv(x, edge_index), [self.width]))
        return x


class HeteroSage(DistMult):
    """`to_hetero` gives each relation its own copy of each GraphSAGE layer, and sums over them."""

    def __init__(self, entities: int, relations: int, width: int, triples: Tensor) -> None:
        super().__init__()
        heads, kinds, tails = triples.unbind(1)
        self.edge_types = [(ENTITY, f"r{kind}", ENTITY) for kind in range(relations)]
        for kind, (_, name, _) in enumerate(self.edge_types):
            edge_index = torch.stack([heads[kinds == kind], tails[kinds == kind]])
            self.register_buffer(name, edge_index, persistent=False)
        self.embedding = torch.nn.Parameter(torch.randn(entities, width))
        self.encoder = to_hetero(UntypedSage(width), ([ENTITY], self.edge_types))
        self.diagonals = torch.nn.Parameter(torch.randn(relations, width) * width**-0.5)
        self.dropout = torch.nn.Dropout(0.2)

    def encode(self) -> Tensor:
        edges = {edge_type: self.get_buffer(edge_type[1]) for edge_type in self.edge_types}
        x: Tensor = self.encoder({ENTITY: self.embedding}, edges)[ENTITY]
        return x
