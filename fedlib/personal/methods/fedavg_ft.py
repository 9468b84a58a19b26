"""FedAvg with local fine-tuning: a strong baseline that pFedLA's supplement leaves out."""

from dataclasses import dataclass

from fedlib.cohort import sgd
from torch import Tensor

from fedlib.personal.federation import Round
from fedlib.personal.method import State
from fedlib.personal.methods.fedavg import FedAvg


@dataclass(frozen=True, kw_only=True)
class FineTunedFedAvg(FedAvg):
    """Train as FedAvg does. Client i uses Train_i(w)."""

    label = "FedAvg-FT"

    def models(self, state: State, now: Round) -> Tensor:
        return now.train(now.broadcast(state["w"]), sgd(self.lr, self.momentum))
