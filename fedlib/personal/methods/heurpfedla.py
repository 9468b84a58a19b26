"""HeurpFedLA (Ma et al., 2022): layers that are mostly a client's own are not sent to it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedlib.errors import InputError
from fedlib.personal.federation import Federation, Round
from fedlib.personal.method import FLOAT_BYTES, State, Traffic, setting
from fedlib.personal.methods.pfedla import PFedLA, is_own


@dataclass(frozen=True, kw_only=True)
class HeurpFedLA(PFedLA):
    """The k layers of highest self-weight stay on the client: there m^l = θ_i^l and u^l = 0."""

    label = "HeurpFedLA"

    k: int = setting(1, whole=True)
    """How many layers each client keeps."""

    def init(self, federation: Federation) -> State:
        layers = len(federation.net.layers)
        if self.k > layers:
            raise InputError(
                f"{self.label}'s k is {self.k}, but the model has {layers} layers. "
                f"Give a k from 0 to {layers}."
            )
        return super().init(federation)

    def normalise(self, z: Tensor, state: State, now: Round) -> Tensor:
        weights = super().normalise(z, state, now)
        kept = self.kept(weights, now)[..., None]
        all_on_itself = is_own(now).to(weights)
        return torch.where(kept, all_on_itself, weights)

    def kept(self, weights: Tensor, now: Round) -> Tensor:
        """Which layers each client keeps, as a [G, L] mask. Ties go to later layers."""
        self_weight = weights.take_along_dim(now.index[:, None, None], dim=2)[..., 0]
        rank = self_weight.argsort(dim=1, stable=True).argsort(dim=1)  # 0 for the lowest
        layers = weights.shape[1]
        return rank >= layers - self.k

    def traffic(self, weights: Tensor, now: Round) -> Traffic:
        sizes = torch.tensor([span.stop - span.start for span in now.net.layers.values()])
        saved = FLOAT_BYTES * int((self.kept(weights, now).cpu() * sizes).sum())
        # Each client is told which layers it keeps, with one bit for each layer.
        masks = len(now) * math.ceil(len(sizes) / 8) if self.k else 0
        down, up = super().traffic(weights, now)
        return Traffic(down - saved + masks, up)
