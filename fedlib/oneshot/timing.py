"""When selecting a team pays for itself (the paper's A.6)."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fedlib.oneshot.voting import lazy_vote, vote


@dataclass(frozen=True)
class Timing:
    """The paper's model of time, in seconds."""

    m: int
    K: int
    t_select: float  # to run DeDES
    t_all: float  # to take every model
    c: float  # for one model to predict one sample

    def dedes(self, samples: float) -> float:
        """Seconds to select K models and have them predict this many samples."""
        return self.t_select + samples * self.K * self.c

    def everyone(self, samples: float) -> float:
        """Seconds for all m models to predict them."""
        return self.t_all + samples * self.m * self.c

    def saving(self, samples: float) -> float:
        """The fraction of that time which DeDES saves. It tends to 1 - K/m."""
        return 1 - self.dedes(samples) / self.everyone(samples)

    @property
    def break_even(self) -> float:
        """DeDES is faster beyond this many samples."""
        if self.m == self.K:
            return math.inf
        return (self.t_select - self.t_all) / ((self.m - self.K) * self.c)


def seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """The median time of some work, after one untimed run to load libraries and warm caches."""
    work()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@torch.no_grad()
def classify(model: nn.Module, x: Tensor, batch_size: int = 256) -> np.ndarray:
    """A model's predicted classes. Fetching them waits for the device, so this can be timed."""
    return torch.cat([model(batch).argmax(dim=1) for batch in x.split(batch_size)]).cpu().numpy()


def run_team(members: Sequence[nn.Module], weights: np.ndarray, x: Tensor) -> np.ndarray:
    """The vote, running every member on every image."""
    return vote(np.stack([classify(member, x) for member in members]), weights)


def run_team_lazily(
    members: Sequence[nn.Module], weights: np.ndarray, x: Tensor, classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """The same vote, running members only on undecided images; and how many each image needed."""

    def ask(member: int, rows: np.ndarray) -> np.ndarray:
        return classify(members[member], x[torch.as_tensor(rows, device=x.device)])

    return lazy_vote(ask, weights, len(x), classes)
