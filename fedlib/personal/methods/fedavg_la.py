"""FedAvg with logit adjustment (Menon et al., 2021), as FedLC and FedRoD use it in federations."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fedlib.cohort import sgd
from fedlib.errors import InputError
from fedlib.personal.federation import Round
from fedlib.personal.method import State, Traffic
from fedlib.personal.methods.fedavg import FedAvg

_UNSEEN_COUNT = 0.1  # added to every class's count, so that a class with none has a logarithm


@dataclass(frozen=True, kw_only=True)
class LogitAdjustedFedAvg(FedAvg):
    """Each client trains and predicts with its own class prior added to the last layer's bias.

    It takes the prior out again before uploading, so w learns as if the classes were balanced.
    """

    label = "FedAvg-LA"

    def apply(self, state: State, now: Round) -> Traffic:
        trained = now.train(self.models(state, now), sgd(self.lr, self.momentum))
        state["w"] = now.average(trained - priors(now))
        return Traffic.each_way(now, now.federation.floats.sum())

    def models(self, state: State, now: Round) -> Tensor:
        return state["w"] + priors(now)


def priors(now: Round) -> Tensor:
    """What to add to each client's model to give it the client's class prior.

    A row is zero except in the last layer's bias. There, a class with n_c training samples has
    log(n_c + 0.1), less the mean of that over the classes.
    """
    net, federation = now.net, now.federation
    bias = net.slices.get(f"{net.head}.bias" if net.head else "bias")
    if bias is None or bias.stop - bias.start != net.classes:
        raise InputError(
            "Logit adjustment needs a last layer with a trainable bias for each class. End the "
            "model with an nn.Linear that has one, or choose another method."
        )
    labels = (federation.pool.y[federation.splits[i].train] for i in now.clients)
    counts = torch.stack([F.one_hot(y, net.classes).sum(0) for y in labels])
    logs = (counts.to(net.dtype) + _UNSEEN_COUNT).log()
    rows = logs.new_zeros(len(now), net.size)
    rows[:, bias] = logs - logs.mean(1, keepdim=True)
    return rows
