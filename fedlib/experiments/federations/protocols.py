"""Other ways in which pFedLA's experiment may have been run, for notebook 17."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedlib.data import Split, load_dataset
from fedlib.errors import InputError
from fedlib.experiments.federations.job import FederationCase, PersonalJob
from fedlib.experiments.federations.rounds import resumable_rounds
from fedlib.personal import Method, Progress, score, summarise
from fedlib.runs import store
from fedlib.runs.job import Cost, Job, Workspace
from fedlib.seeds import stream

_UNSEEN = 200  # the most images in each client's `val` part


@dataclass(frozen=True)
class ProtocolCase(FederationCase):
    """A federation whose `val` parts hold images that no client trains or is tested on."""

    pool: int | None = None
    """Images of each class in one pool, from which every client draws, so that clients overlap.
    With None, they share no image."""

    def splits(self) -> list[Split]:
        y = load_dataset(self.dataset).y
        rng = stream(self.seed, "protocol")
        disjoint = super().splits()
        own = [np.concatenate([split.train, split.test]) for split in disjoint]
        if self.pool:
            pool = [images[: self.pool] for images in _by_class(rng.permutation(len(y)), y)]
            own = [_draw(y[images], pool, rng) for images in own]
        unused = _by_class(np.setdiff1d(np.arange(len(y)), np.concatenate(own)), y)
        n_unseen = min(_UNSEEN, *map(len, unused))
        splits = []
        for images, split in zip(own, disjoint, strict=True):
            train, test = np.split(images, [len(split.train)])
            # The unseen images have the client's own mix of classes.
            labels = np.resize(rng.permutation(y[images]), n_unseen)
            splits.append(Split(train, _draw(labels, unused, rng), test))
        return splits


def _by_class(images: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
    return [images[y[images] == c] for c in range(y.max() + 1)]


def _draw(labels: np.ndarray, by_class: list[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """Distinct images with these labels."""
    drawn = np.empty_like(labels)
    classes, counts = np.unique(labels, return_counts=True)
    for c, count in zip(classes, counts, strict=True):
        if count > len(by_class[c]):
            raise InputError(
                f"A client needs {count} images of one class, and the pool has "
                f"{len(by_class[c])}. Raise the pool's size."
            )
        drawn[labels == c] = rng.choice(by_class[c], count, replace=False)
    return drawn


@dataclass(frozen=True)
class ProtocolJob(Job[dict[str, float]]):
    """Run a method, and give these percentages, as means over clients:

    - `accuracy` on a client's test images, and `halfway` the same after half the rounds;
    - `unseen`, on images of its classes that nobody holds;
    - `adapted` and `adapted_unseen`, if a method's last step of adapting uses the test images;
    - `leaked`, the test images that are among some client's training images.

    `diverged` counts the local trainings that blew up.
    """

    case: ProtocolCase
    method: Method

    def describe(self) -> dict[str, Any]:
        return PersonalJob(self.case, self.method).describe()

    def cost(self) -> Cost:
        return PersonalJob(self.case, self.method, evaluations=3).cost()

    def run(self, work: Workspace) -> None:
        method, rounds = self.method, self.case.rounds
        honest = self.case.federation(work.device)
        # The same clients, but a method that adapts before it is scored does so on the test images.
        on_test = replace(honest, splits=[replace(s, train=s.test) for s in honest.splits])
        found: dict[str, Any] = {}

        def accuracy(progress: Progress, part: Any, adapting: Any = honest) -> float:
            scores = score(method, adapting, progress, part)
            return 100 * summarise(scores.correct, scores.count)["mean"]

        def after_round(progress: Progress) -> None:
            if progress.round == (rounds + 1) // 2:
                found["halfway"] = accuracy(progress, "test")
            work.progress(progress.round / rounds)

        last = resumable_rounds(work, method, honest, rounds, found, after_round)
        trained_on = np.concatenate([split.train for split in honest.splits])
        found["accuracy"] = accuracy(last, "test")
        found["unseen"] = accuracy(last, "val")
        found["adapted"] = accuracy(last, "test", on_test)
        found["adapted_unseen"] = accuracy(last, "val", on_test)
        found["leaked"] = 100 * np.mean([np.isin(s.test, trained_on).mean() for s in honest.splits])
        found["diverged"] = len(last.diverged)
        work.save("scores", {name: float(value) for name, value in found.items()})

    def load(self, folder: Path) -> dict[str, float]:
        return dict(store.load(folder / "scores"))
