"""pFedMe (Dinh et al., 2020): personal models tied to a global one by a proximal term."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedlib.cohort import Update
from fedlib.personal.federation import Federation, Round
from fedlib.personal.method import Method, State, Traffic, setting


@dataclass(frozen=True, kw_only=True)
class PFedMe(Method):
    """On each batch, θ_i nears argmin f(θ) + λ/2 |θ - w_i|², and then w_i moves towards θ_i."""

    label = "pFedMe"
    search = {"personal_lr": (0.01, 0.08)}

    personal_lr: float = setting(0.01)
    """η_p, the rate of the steps on θ_i."""
    lam: float = setting(15.0)
    """λ, how strongly θ_i is tied to w_i."""
    beta: float = setting(1.0)
    """β: how far the server moves w towards the clients' mean. At 1 it takes that mean."""
    inner_steps: int = setting(5, low=1, whole=True)
    """K, the steps on θ_i for each batch."""

    def init(self, federation: Federation) -> State:
        w = federation.initial.clone()
        seen = torch.zeros(len(federation), dtype=torch.bool, device=w.device)
        return {"w": w, "theta": federation.for_each_client(w), "seen": seen}

    def apply(self, state: State, now: Round) -> Traffic:
        P, sent = now.net.P, now.broadcast(state["w"])
        theta = sent[:, :P].clone()
        trained = now.train(sent, self.step, state={"theta": theta})
        state["theta"][now.index] = torch.cat([theta, trained[:, P:]], dim=1)
        state["seen"][now.index] = True
        mean = now.average(trained)
        # Only the parameters move by β: above 1, it could take a BatchNorm variance below zero.
        state["w"] = torch.cat([state["w"][:P].lerp(mean[:P], self.beta), mean[P:]])
        return Traffic.each_way(now, now.federation.floats.sum())

    def models(self, state: State, now: Round) -> Tensor:
        # A client that has not yet taken part uses the global model.
        return torch.where(state["seen"][now.index, None], state["theta"][now.index], state["w"])

    def work(self, train: float, epochs: int, batch_size: int) -> tuple[float, float]:
        return train * epochs * self.inner_steps, 0

    def step(self, u: Update) -> None:
        theta = u.state["theta"]
        for _ in range(self.inner_steps):
            gradient = u.grad(theta).add_(theta - u.w, alpha=self.lam)  # ∇f(θ) + λ (θ - w_i)
            theta.sub_(gradient, alpha=self.personal_lr)
        u.w.lerp_(theta, self.lr * self.lam)  # w_i -= η λ (w_i - θ)
