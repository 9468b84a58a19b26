"""pFedLA's hypernetwork, and running many clients' copies of it at once."""

from functools import cache

import torch
from torch import Tensor, nn


class Hypernetwork(nn.Module):
    """Maps one client's embedding to a logit for every layer and every client.

    The heads start at zero, so the first mix is uniform.
    """

    def __init__(self, clients: int, layers: int, embedding: int = 100, width: int = 100) -> None:
        super().__init__()
        self.embedding = embedding
        self.trunk = nn.Sequential(
            nn.Linear(embedding, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
        )
        self.heads = nn.ModuleList(nn.Linear(width, clients) for _ in range(layers))
        for parameter in self.heads.parameters():
            nn.init.zeros_(parameter)

    def forward(self, v: Tensor) -> Tensor:
        """[..., embedding] to [..., layers, clients]."""
        features = self.trunk(v)
        return torch.stack([head(features) for head in self.heads], dim=-2)

    def batched(self, rows: Tensor) -> Tensor:
        """The logits [G, layers, clients] of G clients' own copies of this network.

        Each of the G rows holds a client's embedding v, and then its copy's parameters, flattened.
        """
        shapes = {name: parameter.shape for name, parameter in self.named_parameters()}
        sizes = [shape.numel() for shape in shapes.values()]
        v, *pieces = rows.split([self.embedding, *sizes], dim=1)
        parameters = {}
        for (name, shape), piece in zip(shapes.items(), pieces, strict=True):
            parameters[name] = piece.unflatten(1, shape)

        def one_copy(own_parameters: dict[str, Tensor], own_v: Tensor) -> Tensor:
            return torch.func.functional_call(self, own_parameters, own_v)

        return torch.vmap(one_copy)(parameters, v)


@cache
def skeleton(clients: int, layers: int, embedding: int, width: int) -> Hypernetwork:
    """A hypernetwork with no weights of its own, for `batched`."""
    with torch.device("meta"):
        return Hypernetwork(clients, layers, embedding, width)
