"""Local: every client trains alone."""

from dataclasses import dataclass

from torch import Tensor

from fedlib.cohort import sgd
from fedlib.personal.federation import Federation, Round
from fedlib.personal.method import Method, State, Traffic


@dataclass(frozen=True, kw_only=True)
class Local(Method):
    """θ_i = Train(θ_i). Nothing is sent."""

    label = "Local"

    def init(self, federation: Federation) -> State:
        return {"theta": federation.for_each_client(federation.initial)}

    def apply(self, state: State, now: Round) -> Traffic:
        state["theta"][now.index] = now.train(self.models(state, now), sgd(self.lr))
        return Traffic(0, 0)

    def models(self, state: State, now: Round) -> Tensor:
        return state["theta"][now.index]
