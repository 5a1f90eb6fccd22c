"""Models that score every entity as the tail of a (head, relation) query."""

import torch
from torch import Tensor


class RelationalModel(torch.nn.Module):
    """RESCAL with a bias: each relation's own affine map carries a head towards its tails.

    `hetero_linear` is PyG's `HeteroLinear` or ours. Nothing else differs between the two.
    """

    def __init__(
        self, entities: int, relations: int, width: int, hetero_linear: type[torch.nn.Module]
    ) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(entities, width)
        torch.nn.init.normal_(self.embedding.weight, std=width**-0.5)
        self.transform = hetero_linear(width, width, num_types=relations)
        self.dropout = torch.nn.Dropout(0.2)

    def forward(self, heads: Tensor, relations: Tensor) -> Tensor:
        queries: Tensor = self.transform(self.dropout(self.embedding(heads)), relations)
        return queries @ self.embedding.weight.T
