"""FedRep (Collins et al., 2021): a shared body under each client's own head."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedlib.cohort import sgd
from fedlib.errors import InputError
from fedlib.personal.federation import Federation, Round
from fedlib.personal.method import Method, State, Traffic, setting


@dataclass(frozen=True, kw_only=True)
class FedRep(Method):
    """Fit the head with the body frozen, then the body with the head frozen; average bodies."""

    label = "FedRep"

    head_epochs: int | None = setting(None, whole=True)
    """E_h. By default, the federation's epochs."""
    body_epochs: int | None = setting(None, whole=True)
    """E_b. By default, the federation's epochs."""
    momentum: float = setting(0.5, high=1)

    def init(self, federation: Federation) -> State:
        w = federation.initial.clone()
        return {"w": w, "head": federation.for_each_client(w[_head(federation)])}

    def apply(self, state: State, now: Round) -> Traffic:
        head = _head(now.federation)
        fit_head = sgd(self.lr, self.momentum, only=head[: now.net.P])
        fit_body = sgd(self.lr, self.momentum, only=~head[: now.net.P])
        models = now.train(self.models(state, now), fit_head, epochs=self.head_epochs, phase="head")
        models = now.train(models, fit_body, epochs=self.body_epochs)
        state["head"][now.index] = models[:, head]
        state["w"] = torch.where(head, state["w"], now.average(models))
        return Traffic.each_way(now, (now.federation.floats & ~head).sum())

    def models(self, state: State, now: Round) -> Tensor:
        models = now.broadcast(state["w"])
        models[:, _head(now.federation)] = state["head"][now.index]
        return models


def _head(federation: Federation) -> Tensor:
    net = federation.net
    if net.head not in net.layers:
        raise InputError(
            "FedRep's head is the last nn.Linear, and this model has none that can be trained. "
            "End the model with one, or choose another method."
        )
    mask = torch.zeros_like(net.norm)
    mask[net.layers[net.head]] = True
    return mask
