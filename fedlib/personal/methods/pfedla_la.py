"""Our second variant of pFedLA, which is not in the paper: learnt weights beside class priors."""

from dataclasses import dataclass

from torch import Tensor

from fedlib.cohort import sgd
from fedlib.personal.federation import Round
from fedlib.personal.method import State, setting
from fedlib.personal.methods.fedavg_la import priors
from fedlib.personal.methods.pfedla import PFedLA
from fedlib.personal.methods.pfedla_auto import AutoPFedLA


@dataclass(frozen=True, kw_only=True)
class LogitAdjustedPFedLA(AutoPFedLA):
    """pFedLA-Auto, with FedAvg-LA's priors.

    The priors deal with label skew, which leaves the weights to find clients whose images or
    labels mean the same.
    """

    label = "pFedLA-LA (ours)"

    finetune: float = setting(0.1)

    def train(self, m: Tensor, now: Round) -> Tensor:
        prior = priors(now)
        return super().train(m + prior, now) - prior

    def models(self, state: State, now: Round) -> Tensor:
        mixed = PFedLA.models(self, state, now)
        return now.train(mixed + priors(now), sgd(self.finetune * self.lr))
