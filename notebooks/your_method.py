"""Notebook 16's method, selector and network. Copy this file, and make them your own."""

from dataclasses import dataclass

import numpy as np
from torch import nn

from fedlib.cohort import sgd
from fedlib.personal import Method, Traffic


@dataclass(frozen=True, kw_only=True)
class Blend(Method):
    """Each client starts a round a share `pull` of the way from its own model to the average."""

    label = "Blend"
    search = {"pull": (0.03, 0.8)}  # where tuning looks first

    pull: float = 0.3

    def init(self, federation):
        # "w" is the average, and "own" has a row for each client's model.
        return {"w": federation.initial, "own": federation.for_each_client(federation.initial)}

    def apply(self, state, now):
        # `now` is this round, and `now.index` lists the clients that take part in it.
        trained = now.train(self.models(state, now), sgd(self.lr))
        state["own"][now.index] = trained
        state["w"] = now.average(trained)
        return Traffic.each_way(now, now.net.P)  # a model's P parameters go down, and up

    def models(self, state, now):
        return state["own"][now.index].lerp(state["w"], min(self.pull, 1))


def farthest(market, K, rng):
    """Start from the largest client, and keep adding the last layer farthest from the team's."""
    layers, team = np.stack(market.vectors()), [market.sizes.argmax()]
    while len(team) < K:
        distances = np.linalg.norm(layers[:, None] - layers[team], axis=2).min(axis=1)
        team.append(distances.argmax())
    return team


def GroupNet(shape, classes):
    """Two convolutions with GroupNorm, which keeps no statistics of a client's data."""
    channels, height, width = shape
    return nn.Sequential(
        *(nn.Conv2d(channels, 8, 4, stride=2, padding=1), nn.GroupNorm(2, 8), nn.ReLU()),
        *(nn.Conv2d(8, 16, 4, stride=2, padding=1), nn.GroupNorm(4, 16), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(16 * (height // 4) * (width // 4), classes)),
    )
