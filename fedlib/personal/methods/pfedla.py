"""pFedLA (Ma et al., 2022): each client gets its own mix of everyone's layers."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot
from torch.nn.utils import parameters_to_vector

from fedlib.cohort import sgd
from fedlib.personal.federation import Federation, Round
from fedlib.personal.hypernetwork import Hypernetwork, skeleton
from fedlib.personal.method import LR_RANGE, Method, State, Traffic, one_of, setting
from fedlib.seeds import drawing_from, stream, torch_stream

_WIDTH = 100  # of a hypernetwork's hidden layers
_HEAD_SCALARS = 2**28  # the most weights in all hypernetworks' heads together: 1 GiB
_SCALARS_AT_ONCE = 2**24


@dataclass(frozen=True, kw_only=True)
class PFedLA(Method):
    """Client i's hypernetwork gives a weight α^l_j to layer l of each client j's model θ_j.

    The server sends client i the mix m^l = Σ_j α^l_j θ_j^l. The client trains it, which changes it
    by Δ = Train(m) - m. The server then moves α so that m moves in the direction of Δ.

    The state has an entry for each client in:

    - "theta": its last trained model θ_i. BatchNorm's running statistics in it are never mixed.
    - "psi": its embedding v_i, and then the parameters ψ_i of its own hypernetwork.
    - "fresh": whether it uploaded in the last round.
    """

    label = "pFedLA"

    hyper_lr: float = setting(1.0)
    """η_h. Too low is FedAvg and too high is Local: choose it on validation data."""
    embedding: int = setting(100, low=1, whole=True)
    width: int | None = setting(None, low=1, whole=True)
    """By default 100, or less if the heads of all N hypernetworks would take over 1 GiB."""
    mixing: str = one_of("stored", "top-m", "uploads")
    """Who is mixed, which the paper leaves open when only some take part: every stored model,
    each layer's M heaviest, or the last round's uploads and the client's own model."""
    M: int = setting(5, low=1, whole=True)
    """Used only by "top-m"."""

    def init(self, federation: Federation) -> State:
        with drawing_from(torch_stream(stream(federation.seed, "hypernetwork"))):
            psi = parameters_to_vector(self.hypernetwork(federation).parameters()).detach()
            v = torch.randn(len(federation), self.embedding)
        # All clients start from the same ψ, but each has its own v.
        rows = federation.for_each_client(torch.cat([v[0], psi]).to(federation.initial))
        rows[:, : self.embedding] = v
        return {
            "psi": rows,
            "theta": federation.for_each_client(federation.initial),
            "fresh": rows.new_ones(len(federation), dtype=torch.bool),
        }

    def apply(self, state: State, now: Round) -> Traffic:
        weights = self.weights(state, now)  # α
        m = mix(weights, state["theta"], now)
        trained = self.train(m, now)
        delta = trained - m
        u = logit_gradient(self.learnt(weights, now), state["theta"], delta, now)
        self.ascend(state, now, u)
        state["theta"][now.index] = trained
        state["fresh"] = trained.new_zeros(len(now.federation), dtype=torch.bool)
        state["fresh"].index_fill_(0, now.index, True)
        return self.traffic(weights, now)

    def train(self, m: Tensor, now: Round) -> Tensor:
        """The clients' local training."""
        return now.train(m, sgd(self.lr))

    def models(self, state: State, now: Round) -> Tensor:
        return mix(self.weights(state, now), state["theta"], now)

    def stored(self, state: State, now: Round) -> Tensor:
        """θ_i: the clients' models just after their last local training."""
        return state["theta"][now.index]

    def weights(self, state: State, now: Round) -> Tensor:
        """α, as [these clients, layers, all clients]."""
        parts = now.index.split(_at_once(state))
        logits = [self._skeleton(now).batched(state["psi"][clients]) for clients in parts]
        return self.normalise(torch.cat(logits), state, now)

    def normalise(self, z: Tensor, state: State, now: Round) -> Tensor:
        """Logits to weights: a softmax over the clients who are mixed."""
        if self.mixing == "uploads":
            mixed = state["fresh"] | is_own(now)
            z = z.masked_fill(~mixed, -torch.inf)
        elif self.mixing == "top-m":
            left_out = _heaviest_first(z, now)[..., self.M :]
            z = z.scatter(-1, left_out, -torch.inf)
        return z.softmax(dim=-1)

    def learnt(self, weights: Tensor, now: Round) -> Tensor:
        """The weights whose logits are trained: all of them."""
        return weights

    def ascend(self, state: State, now: Round, u: Tensor) -> None:
        """(v_i, ψ_i) += η_h Jᵀu, where Jᵀu is u backpropagated through the hypernetwork.

        The sign is plus because Δ already points downhill.
        """
        hypernetwork, size = self._skeleton(now), _at_once(state)
        for clients, own_u in zip(now.index.split(size), u.split(size), strict=True):
            psi = state["psi"][clients].requires_grad_()
            with torch.enable_grad():
                (gradient,) = torch.autograd.grad(hypernetwork.batched(psi), psi, own_u)
            moved = psi.detach() + self.step(own_u, gradient)
            # A hypernetwork that overflows would send its client NaN from then on: skip that step.
            sound = hypernetwork.batched(moved).isfinite().flatten(1).all(dim=1)
            now.diverged.update(clients[~sound].tolist())
            state["psi"][clients[sound]] = moved[sound]

    def step(self, u: Tensor, gradient: Tensor) -> Tensor:
        """The change in each client's (v_i, ψ_i), given u and the gradient Jᵀu."""
        return self.hyper_lr * gradient

    def traffic(self, weights: Tensor, now: Round) -> Traffic:
        """The bytes of a round in which these weights were used."""
        return Traffic.each_way(now, now.net.P)

    def hypernetwork(self, federation: Federation) -> Hypernetwork:
        """A new hypernetwork of the size that each client of this federation gets."""
        N, L = len(federation), len(federation.net.layers)
        return Hypernetwork(N, L, self.embedding, self._width(federation))

    def search_space(self, clients: int, rounds: int) -> dict[str, tuple[float, float]]:
        if self.search is not None:
            return super().search_space(clients, rounds)
        # The logits' gradient is proportional to α, so η_h grows with the number of clients mixed.
        scale: float = clients if self.mixing == "stored" else 10
        if rounds >= 100:  # in a long run, α has more time to collapse onto one client
            scale *= 0.2
        return {"hyper_lr": (0.03 * scale, 3.75 * scale), "lr": LR_RANGE}

    def note(self, federation: Federation) -> str | None:
        if self.width or self._width(federation) == _WIDTH:
            return None
        return (
            f"To fit {len(federation):,} hypernetworks in memory, each is "
            f"{self._width(federation)} units wide and not {_WIDTH}."
        )

    def _width(self, federation: Federation) -> int:
        if self.width:
            return self.width
        # Each of N hypernetworks has N logits for each layer, and a logit has `width` weights.
        logits = len(federation) ** 2 * len(federation.net.layers)
        return max(1, min(_WIDTH, _HEAD_SCALARS // logits))

    def _skeleton(self, now: Round) -> Hypernetwork:
        N, L = len(now.federation), len(now.net.layers)
        return skeleton(N, L, self.embedding, self._width(now.federation))


def _at_once(state: State) -> int:
    """How many clients' hypernetworks to copy at a time, since all of them can take a gigabyte."""
    return max(1, _SCALARS_AT_ONCE // state["psi"].shape[1])


def is_own(now: Round) -> Tensor:
    """A mask like α, [these clients, 1, all clients], of each client's weight on itself."""
    return one_hot(now.index, len(now.federation)).bool()[:, None]


def mix(weights: Tensor, theta: Tensor, now: Round) -> Tensor:
    """m^l = Σ_j α^l_j θ_j^l, with each client's own running statistics."""
    m = theta[now.index]
    for layer, span in enumerate(now.net.layers.values()):
        m[:, span] = weights[:, layer] @ theta[:, span]
    return m


def logit_gradient(weights: Tensor, theta: Tensor, delta: Tensor, now: Round) -> Tensor:
    """u^l_j = α^l_j <θ_j^l - m^l, Δ^l>: the gradient of <m, Δ> with respect to the logits."""
    by_layer = [delta[:, span] @ theta[:, span].T for span in now.net.layers.values()]
    theta_dot_delta = torch.stack(by_layer, dim=1)
    m_dot_delta = (weights * theta_dot_delta).sum(dim=-1, keepdim=True)
    return weights * (theta_dot_delta - m_dot_delta)


def _heaviest_first(z: Tensor, now: Round) -> Tensor:
    """The clients by logit. Ties go to self, then to a random order that no round changes."""
    orders = []
    for i in now.clients:
        shuffled = stream(now.federation.seed, "ties", i).permutation(len(now.federation))
        orders.append([i, *shuffled[shuffled != i]])
    tie_order = torch.as_tensor(np.array(orders), device=z.device)[:, None].expand_as(z)
    # A stable sort leaves equal logits in the order in which it finds them.
    ranking = z.gather(-1, tie_order).argsort(dim=-1, descending=True, stable=True)
    return tie_order.gather(-1, ranking)
