"""FedBN (Li et al., 2021): FedAvg, except that BatchNorm stays with each client."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedlib.cohort import sgd
from fedlib.personal.federation import Federation, Round
from fedlib.personal.method import Method, State, Traffic


@dataclass(frozen=True, kw_only=True)
class FedBN(Method):
    """Scales, shifts and statistics are private. BatchNorm is found by type, not by name."""

    label = "FedBN"

    def init(self, federation: Federation) -> State:
        w = federation.initial.clone()
        return {"w": w, "norm": federation.for_each_client(w[federation.net.norm])}

    def apply(self, state: State, now: Round) -> Traffic:
        private = now.net.norm
        trained = now.train(self.models(state, now), sgd(self.lr))
        state["norm"][now.index] = trained[:, private]
        state["w"] = torch.where(private, state["w"], now.average(trained))
        return Traffic.each_way(now, (now.federation.floats & ~private).sum())

    def models(self, state: State, now: Round) -> Tensor:
        models = now.broadcast(state["w"])
        models[:, now.net.norm] = state["norm"][now.index]
        return models

    def note(self, federation: Federation) -> str | None:
        if federation.net.norm.any():
            return None
        return "The model has no BatchNorm to train, so FedBN is FedAvg."
