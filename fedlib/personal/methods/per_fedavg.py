"""Per-FedAvg (Fallah et al., 2020): learn a model that one local step adapts well."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from fedlib.cohort import Update, sgd
from fedlib.personal.federation import Federation, Round
from fedlib.personal.method import Method, State, Traffic, setting


@dataclass(frozen=True, kw_only=True)
class PerFedAvg(Method):
    """The first-order form. g(w; B) is the gradient at w on batch B, and a is `lr`.

    Each update adapts w by one step on a first batch, takes the gradient q there on a second, and
    applies q to w itself: w -= b q, with q = g(w - a g(w; B1); B2).
    """

    label = "Per-FedAvg"
    search = {"meta_lr": (0.03, 0.4)}
    batches: ClassVar[int] = 2

    meta_lr: float | None = setting(None)
    """b. By default it equals a."""

    def init(self, federation: Federation) -> State:
        return {"w": federation.initial.clone()}

    def apply(self, state: State, now: Round) -> Traffic:
        trained = now.train(now.broadcast(state["w"]), self.step, batches=self.batches)
        state["w"] = now.average(trained, weighted=False)
        return Traffic.each_way(now, now.federation.floats.sum())

    def models(self, state: State, now: Round) -> Tensor:
        return now.train(now.broadcast(state["w"]), sgd(self.lr), updates=1)

    def work(self, train: float, epochs: int, batch_size: int) -> tuple[float, float]:
        gradients_per_batch = 4 / 3 if self.batches == 3 else 1  # the third batch is used twice
        return train * epochs * gradients_per_batch, min(train, batch_size)

    def step(self, u: Update) -> None:
        b = self.lr if self.meta_lr is None else self.meta_lr
        u.w.sub_(self.meta_gradient(u), alpha=b)

    def meta_gradient(self, u: Update) -> Tensor:
        adapted = u.w - self.lr * u.grad(batch=0)
        return u.grad(adapted, batch=1)


@dataclass(frozen=True, kw_only=True)
class HessianFreePerFedAvg(PerFedAvg):
    """w -= b (q - a H q). H is the Hessian, and H q a central difference on a third batch."""

    label = "Per-FedAvg (HF)"
    batches = 3

    delta: float = setting(0.001, low=1e-9)

    def meta_gradient(self, u: Update) -> Tensor:
        q = super().meta_gradient(u)
        ahead = u.grad(u.w + self.delta * q, batch=2)
        behind = u.grad(u.w - self.delta * q, batch=2)
        return q - self.lr * (ahead - behind) / (2 * self.delta)
