"""The one round loop, and scoring."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fedlib.cohort import Outputs, Scores, evaluate
from fedlib.errors import InputError
from fedlib.personal.federation import Federation, Round
from fedlib.personal.method import Method, State

_SCALARS_AT_ONCE = 2**26


@dataclass(frozen=True, eq=False)
class Progress:
    """A run after some rounds: all that is needed to score it, or to carry on exactly."""

    round: int
    state: State
    down: int = 0
    """Bytes sent to clients so far."""
    up: int = 0
    diverged: tuple[tuple[int, int], ...] = ()
    """(round, client) for each local training that blew up and was left out."""


def run_rounds(
    method: Method, federation: Federation, rounds: int, start: Progress | None = None
) -> Iterator[Progress]:
    """Yield the progress after each round, up to round `rounds`, from scratch or from `start`.

    The next round changes the yielded state in place, so clone what you keep.
    """
    if rounds < 1:
        raise InputError(f"rounds is {rounds}. Give at least 1.")
    progress = start or Progress(0, method.init(federation))
    for number in range(progress.round + 1, rounds + 1):
        now = Round(federation, number, federation.sample(number))
        down, up = method.apply(progress.state, now)
        diverged = progress.diverged + tuple((number, client) for client in sorted(now.diverged))
        progress = Progress(
            number, progress.state, progress.down + down, progress.up + up, diverged
        )
        yield progress


def client_models(
    method: Method, federation: Federation, progress: Progress
) -> Iterator[tuple[Round, Tensor]]:
    """Every client's model as it is evaluated, some clients at a time so as to bound memory."""
    for now in _everyone(federation, progress):
        yield now, method.models(progress.state, now)


def score(
    method: Method,
    federation: Federation,
    progress: Progress,
    part: Literal["train", "val", "test"] = "test",
    models: Callable[[State, Round], Tensor] | None = None,
) -> Scores:
    """Score each client's model on its own data. `models` stands in for `method.models`."""
    models = models or method.models
    scores = []
    for now in _everyone(federation, progress):
        rows = models(progress.state, now)
        shards = [getattr(federation.splits[i], part) for i in now.clients]

        def answer(positions: Tensor, outputs: Outputs, clients: Tensor = now.index) -> Tensor:
            return method.predict(progress.state, clients[positions], outputs)

        scores.append(evaluate(federation.net, rows, federation.pool, shards, answer))
        if now.diverged:
            warnings.warn(
                f"{method.label}, round {now.number}: clients {sorted(now.diverged)} diverged "
                "while adapting, and were scored on the model that they received. Lower the rate.",
                stacklevel=2,
            )
    return Scores(
        correct=np.concatenate([s.correct for s in scores]),
        count=np.concatenate([s.count for s in scores]),
        loss=np.concatenate([s.loss for s in scores]),
    )


def summarise(correct: np.ndarray, count: np.ndarray) -> dict[str, float]:
    """Accuracy over clients, from 0 to 1: plain mean, mean by samples, mean of the worst tenth.

    Clients with nothing to be scored on are left out.
    """
    correct, count = correct[count > 0], count[count > 0]
    if not len(count):
        raise InputError("No client has data to be scored on. Give the clients more samples.")
    accuracy = np.sort(correct / count)
    worst_tenth = accuracy[: math.ceil(len(accuracy) / 10)]
    return {
        "mean": float(accuracy.mean()),
        "weighted": float(correct.sum() / count.sum()),
        "worst_tenth": float(worst_tenth.mean()),
    }


def _everyone(federation: Federation, progress: Progress) -> Iterator[Round]:
    """All of the clients, in groups whose models fit in memory together."""
    size = max(1, _SCALARS_AT_ONCE // federation.net.size)
    for clients in torch.arange(len(federation)).split(size):
        yield Round(federation, progress.round, clients.numpy(), purpose="evaluate")
