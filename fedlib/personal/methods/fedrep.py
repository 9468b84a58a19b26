"""FedRep (Collins et al., 2021): a shared body under each client's own head."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedlib.cohort import sgd
from fedlib.personal.federation import Federation, Round
from fedlib.personal.method import Method, State, Traffic, setting


@dataclass(frozen=True, kw_only=True)
class FedRep(Method):
    """Fit the head with the body frozen, then the body with the head frozen; average bodies."""

    label = "FedRep"
    search = {}

    head_epochs: int | None = setting(None, whole=True)
    """E_h. By default, the federation's epochs."""
    body_epochs: int | None = setting(None, whole=True)
    """E_b. By default, the federation's epochs."""
    momentum: float = setting(0.5, high=1)

    def init(self, federation: Federation) -> State:
        w = federation.initial.clone()
        return {"w": w, "head": federation.for_each_client(w[federation.head(self.label)])}

    def apply(self, state: State, now: Round) -> Traffic:
        head = now.federation.head(self.label)
        fit_head = sgd(self.lr, self.momentum, only=head[: now.net.P])
        fit_body = sgd(self.lr, self.momentum, only=~head[: now.net.P])
        models = now.train(self.models(state, now), fit_head, epochs=self.head_epochs, phase="head")
        models = now.train(models, fit_body, epochs=self.body_epochs)
        state["head"][now.index] = models[:, head]
        state["w"] = torch.where(head, state["w"], now.average(models))
        return Traffic.each_way(now, (now.federation.floats & ~head).sum())

    def models(self, state: State, now: Round) -> Tensor:
        models = now.broadcast(state["w"])
        models[:, now.federation.head(self.label)] = state["head"][now.index]
        return models

    def search_space(self, clients: int, rounds: int) -> dict[str, tuple[float, float]]:
        # A body with a schedule of its own, such as the official one epoch, may learn too slowly.
        schedule = {"body_epochs": (1.0, 10.0)} if self.body_epochs else {}
        return schedule | super().search_space(clients, rounds)

    def work(self, train: float, epochs: int, batch_size: int) -> tuple[float, float]:
        head_epochs = epochs if self.head_epochs is None else self.head_epochs
        body_epochs = epochs if self.body_epochs is None else self.body_epochs
        return train * (head_epochs + body_epochs), 0
