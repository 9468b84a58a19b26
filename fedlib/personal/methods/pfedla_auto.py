"""Our variant of pFedLA, which is not in the paper: a hypernetwork step with no rate to tune."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedlib.cohort import sgd
from fedlib.personal.federation import Federation, Round
from fedlib.personal.method import State, one_of, setting
from fedlib.personal.methods.pfedla import PFedLA


@dataclass(frozen=True, kw_only=True)
class AutoPFedLA(PFedLA):
    """pFedLA with four changes. Clients train and send exactly what they did before.

    1. The logits move by η_h u / sqrt(Σ_t |u_t|²). The size of u follows the data, the model, η
       and E, which is what makes pFedLA's own η_h fragile; here it cancels.
    2. u^l is divided by the root of the layer's size. A large layer memorises its client's data,
       which pulls its weight towards self whether or not that generalises.
    3. Only the last round's uploads and the client's own model are mixed, as others are stale.
    4. A client fine-tunes its mix before using it, as in FedAvg-FT.
    """

    label = "pFedLA-Auto (ours)"
    search = {}

    hyper_lr: float = setting(0.5)
    """The length of a client's first step, in logits."""
    finetune: float = setting(0.3)
    """The rate of fine-tuning, as a share of η."""
    mixing: str = one_of("uploads", "stored", "top-m")

    def init(self, federation: Federation) -> State:
        squares = federation.initial.new_zeros(len(federation))
        return super().init(federation) | {"squares": squares}

    def models(self, state: State, now: Round) -> Tensor:
        return now.train(super().models(state, now), sgd(self.finetune * self.lr))

    def work(self, train: float, epochs: int, batch_size: int) -> tuple[float, float]:
        return train * epochs, train * epochs

    def ascend(self, state: State, now: Round, u: Tensor) -> None:
        if now.number == 1:  # all models are still equal, so u is only rounding error
            return
        sizes = u.new_tensor([span.stop - span.start for span in now.net.layers.values()])
        u = u / sizes.sqrt()[:, None]  # change 2 above
        state["squares"][now.index] += u.square().sum((1, 2))  # Σ_t |u_t|², for change 1
        total = state["squares"][now.index, None, None].sqrt()
        super().ascend(state, now, torch.where(total > 0, u / total, 0))

    def step(self, u: Tensor, gradient: Tensor) -> Tensor:
        # A step of Jᵀu moves the logits along u by |Jᵀu|² / |u|² times u. Undo that gain.
        gain = gradient.square().sum(1) / u.square().sum((1, 2))
        return self.hyper_lr * gradient * torch.where(gain > 0, 1 / gain, 0)[:, None]
