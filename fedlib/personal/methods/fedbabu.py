"""FedBABU (Oh, Kim and Yun, 2022): train the body under a head that stays as it began."""

from dataclasses import dataclass

import torch

from fedlib.cohort import sgd
from fedlib.personal.federation import Round
from fedlib.personal.method import State, Traffic
from fedlib.personal.methods.fedavg_ft import FineTunedFedAvg


@dataclass(frozen=True, kw_only=True)
class FedBABU(FineTunedFedAvg):
    """Only the body is trained and averaged. A client fine-tunes the whole model before use."""

    label = "FedBABU"

    def apply(self, state: State, now: Round) -> Traffic:
        head = now.federation.head(self.label)
        step = sgd(self.lr, self.momentum, only=~head[: now.net.P])
        trained = now.train(now.broadcast(state["w"]), step)
        state["w"] = torch.where(head, state["w"], now.average(trained))
        return Traffic.each_way(now, (now.federation.floats & ~head).sum())
