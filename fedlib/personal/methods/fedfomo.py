"""FedFomo (Zhang et al., 2021): each client tries peers' models and moves to those that help."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedlib.cohort import evaluate, sgd
from fedlib.personal.federation import Federation, Round
from fedlib.personal.method import FLOAT_BYTES, Method, State, Traffic, one_of, setting

_EXPLORE_DECAY = 0.05  # how much the chance of a random download falls in each round
_LEAST_DISTANCE = 1e-5  # added to each distance, so that a model equal to r divides by no zero


@dataclass(frozen=True, kw_only=True)
class FedFomo(Method):
    """Each client keeps a reference model r, from which it trains, and tries the uploads θ_j.

    It moves r += Σ c_j (θ_j - r), where c_j is in proportion to the held-out loss that θ_j saves
    per unit of distance from r. Its affinity for peer j adds those savings up over the rounds.
    """

    label = "FedFomo"
    search = {}

    M: int = setting(5, whole=True)
    """How many peers' models a client downloads."""
    held_out: float = setting(0.2, high=1)
    """The share of a client's training data on which it tries the models."""
    explore: float = setting(0.3, high=1)
    """The chance that a download is random in the first round. It falls by 0.05 a round."""
    fallback: str = one_of("trained", "reference")
    """Where a client starts if no model helps: from its trained model, as in PFLlib, or from r,
    as in the official code, which throws its last training away."""

    def init(self, federation: Federation) -> State:
        N, initial = len(federation), federation.initial
        federation.reserve(N * (N + 2 * len(initial)))
        return {
            "theta": federation.for_each_client(initial),
            "reference": federation.for_each_client(initial),
            "affinity": torch.eye(N, device=initial.device),
            "uploaded": torch.zeros(N, dtype=torch.bool, device=initial.device),
        }

    def apply(self, state: State, now: Round) -> Traffic:
        parts = [now.federation.hold_out(i, self.held_out) for i in now.clients]
        downloads = 0
        for i, (_, check), rng in zip(now.clients, parts, now.streams("peers"), strict=True):
            peers = self.peers(state, i, now.number, rng)
            self.move(state, now.federation, i, [i, *peers], check)
            downloads += len(peers)
        start = state["reference"][now.index]
        state["theta"][now.index] = now.train(start, sgd(self.lr), shards=[fit for fit, _ in parts])
        uploaders = [i for i in now.clients.tolist() if i not in now.diverged]
        state["uploaded"][uploaders] = True

        # A client uploads its model, and a score for its own model and for each download.
        model_size = int(now.federation.floats.sum())
        down = model_size * downloads
        up = model_size * len(now) + len(now) + downloads
        return Traffic(FLOAT_BYTES * down, FLOAT_BYTES * up)

    def models(self, state: State, now: Round) -> Tensor:
        return state["theta"][now.index]

    def work(self, train: float, epochs: int, batch_size: int) -> tuple[float, float]:
        tried = self.M + 2  # the peers' models, its own and r
        # Scoring a sample costs about 0.3 of training on it.
        return train * (epochs + 0.3 * self.held_out * tried), 0

    def peers(self, state: State, i: int, number: int, rng: np.random.Generator) -> list[int]:
        """The M others of highest affinity among all who have ever uploaded, some at random."""
        uploaders = np.flatnonzero(state["uploaded"].cpu().numpy())
        others = rng.permutation(np.setdiff1d(uploaders, i))  # shuffled, to break ties at random
        affinity = state["affinity"][i].cpu().numpy()
        ranked = others[np.argsort(-affinity[others], kind="stable")].tolist()
        chance_of_random = self.explore - _EXPLORE_DECAY * (number - 1)
        chosen = []
        for draw in rng.random(min(self.M, len(ranked))):
            position = rng.integers(len(ranked)) if draw < chance_of_random else 0
            chosen.append(ranked.pop(position))
        return chosen

    def move(
        self, state: State, federation: Federation, i: int, offered: list[int], check: np.ndarray
    ) -> None:
        """Score the offered models on client i's held-out data, and update its r and affinities."""
        net = federation.net
        r, theta = state["reference"][i], state["theta"][offered]
        rows = torch.cat([r[None], theta])
        loss = r.new_tensor(evaluate(net, rows, federation.pool, [check] * len(rows)).loss)
        loss_saved = loss[0] - loss[1:]
        distance = (theta - r)[:, : net.P].norm(dim=1)
        gain = loss_saved / (distance + _LEAST_DISTANCE)
        gain = gain.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)
        state["affinity"][i, offered] += gain
        if (gain > 0).any():
            # The c_j sum to one, so r + Σ c_j (θ_j - r) is the models' weighted mean.
            r.copy_(net.average(theta, gain.clamp(min=0)))
        elif self.fallback == "trained":
            r.copy_(state["theta"][i])
