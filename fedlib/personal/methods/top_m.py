"""pFedLA with partial aggregation: each layer is mixed from only its M heaviest clients."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedlib.personal.federation import Federation, Round
from fedlib.personal.method import State, setting
from fedlib.personal.methods.pfedla import PFedLA
from fedlib.seeds import stream


@dataclass(frozen=True, kw_only=True)
class TopM(PFedLA):
    """α is the softmax of the M largest logits. With M clients or fewer this is pFedLA."""

    label = "pFedLA (top-M)"

    M: int = setting(5, low=1, whole=True)

    def normalise(self, z: Tensor, state: State, now: Round) -> Tensor:
        orders = np.stack([_tie_order(now.federation, i) for i in now.clients])
        order = torch.as_tensor(orders, device=z.device)[:, None].expand_as(z)
        ranking = z.gather(-1, order).argsort(dim=-1, descending=True, stable=True)
        return z.scatter(-1, order.gather(-1, ranking[..., self.M :]), -torch.inf).softmax(dim=-1)


def _tie_order(federation: Federation, i: int) -> np.ndarray:
    """Client i itself, then the others in a random order that is the same in every round."""
    order = stream(federation.seed, "ties", i).permutation(len(federation))
    return np.concatenate([[i], order[order != i]])
