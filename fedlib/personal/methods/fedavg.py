"""FedAvg (McMahan et al., 2017): one model for everyone."""

from dataclasses import dataclass

from torch import Tensor

from fedlib.cohort import sgd
from fedlib.personal.federation import Federation, Round
from fedlib.personal.method import Method, State, Traffic, setting


@dataclass(frozen=True, kw_only=True)
class FedAvg(Method):
    """w = Σ n_i Train_i(w) / Σ n_i, BatchNorm's statistics included."""

    label = "FedAvg"

    momentum: float = setting(0.0, high=1)
    """Local momentum. Its velocity starts from zero in every round."""

    def init(self, federation: Federation) -> State:
        return {"w": federation.initial.clone()}

    def apply(self, state: State, now: Round) -> Traffic:
        trained = now.train(now.broadcast(state["w"]), sgd(self.lr, self.momentum))
        state["w"] = now.average(trained)
        return Traffic.each_way(now, now.federation.floats.sum())

    def models(self, state: State, now: Round) -> Tensor:
        return now.broadcast(state["w"])
