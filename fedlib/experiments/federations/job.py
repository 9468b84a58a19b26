"""One personalized run: one method on one federation."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np
import torch

from fedlib.cohort import Network, Pool
from fedlib.data import Dataset, Split, as_dealt, class_counts, load_dataset, outline, partition
from fedlib.data.partitions import ALPHA, DOMINANCE
from fedlib.experiments.federations.rounds import resumable_rounds
from fedlib.models import build
from fedlib.personal import Federation, Method, Progress, Round, State, score, summarise
from fedlib.runs import store
from fedlib.runs.job import INFERENCE, Cost, Job, Memory, Workspace
from fedlib.seeds import stream


@dataclass(frozen=True)
class FederationCase:
    """All that methods must share to be compared: data, model, schedule and seed."""

    dataset: str
    partition: str
    clients: int
    participation: float
    model: str
    rounds: int
    epochs: int
    batch_size: int
    seed: int
    samples: int | None = None
    """The mean client's size. None deals out the whole dataset."""
    train: int | None = None
    """A cap on each client's training images, so that cheap runs can have large test sets."""
    alpha: float = ALPHA
    """The Dirichlet partitions' concentration."""
    test: int | None = None
    """A cap on each client's test images."""
    dominance: int = DOMINANCE
    """Under split 2, a client's dominant classes have this many times the images of the others."""

    def splits(self) -> list[Split]:
        """Each client's indices into the dataset."""
        return self.deal(load_dataset(self.dataset))

    def deal(self, dataset: Dataset) -> list[Split]:
        """Disjoint clients, from this dataset."""
        rng = stream(self.seed, "partition")
        splits = partition(
            dataset,
            self.partition,
            self.clients,
            rng,
            samples=self.samples,
            alpha=self.alpha,
            dominance=self.dominance,
        )
        splits = [replace(s, train=rng.permutation(s.train)[: self.train]) for s in splits]
        if self.test:
            splits = [replace(s, test=rng.permutation(s.test)[: self.test]) for s in splits]
        return splits

    def class_counts(self) -> np.ndarray:
        """Training images by client and class."""
        splits = self.splits()
        return class_counts(as_dealt(load_dataset(self.dataset), self.partition, splits), splits)

    def federation(self, device: torch.device | str = "cpu") -> Federation:
        """The clients, with only their own images on the device."""
        splits = self.splits()
        dataset = as_dealt(load_dataset(self.dataset), self.partition, splits)
        parts = [(s.train, s.val, s.test) for s in splits]
        used = np.unique(np.concatenate([indices for part in parts for indices in part]))
        # The pool holds only those images, so the splits must point to their places in it.
        in_pool = [
            Split(used.searchsorted(train), used.searchsorted(val), used.searchsorted(test))
            for train, val, test in parts
        ]
        x, y = dataset.images(used).to(device), dataset.labels(used).to(device)
        module = build(self.model, dataset.shape, dataset.classes, stream(self.seed, "initial"))
        net = Network(module, x[:2])
        return Federation(
            net,
            net.flatten(module),
            Pool(x, y),
            in_pool,
            self.epochs,
            self.batch_size,
            self.participation,
            self.seed,
        )


@dataclass(frozen=True)
class History:
    """What a run measured. Row e of each array belongs to round `rounds[e]`.

    Attributes:
        correct: Right answers, by evaluation and client, out of each client's `count`.
        down: Bytes sent to clients over the whole run; `up` is the reverse.
        diverged: (round, client) for each local training that blew up and was left out.
        self_weights: For the pFedLA family, α^l_i by evaluation, client and layer.
        weights: For the pFedLA family, the last α by client, layer and peer.
        stored_correct: For the pFedLA family, the last right answers of the stored θ_i.
        first_weights: For the pFedLA family, client 0's α by evaluation, layer and peer.
        validation: For the pFedLA family, the last mean accuracy on validation data, from 0 to 1.
    """

    rounds: np.ndarray
    correct: np.ndarray
    count: np.ndarray
    down: int
    up: int
    diverged: list[tuple[int, int]]
    note: str | None
    layers: list[str]
    self_weights: np.ndarray | None = None
    weights: np.ndarray | None = None
    stored_correct: np.ndarray | None = None
    first_weights: np.ndarray | None = None
    validation: float | None = None


@runtime_checkable
class _LearnsWeights(Protocol):
    """The pFedLA family. Naming its class here would put its code in every method's cache key."""

    def weights(self, state: State, now: Round) -> torch.Tensor: ...
    def stored(self, state: State, now: Round) -> torch.Tensor: ...


@dataclass(frozen=True)
class PersonalJob(Job[History]):
    """Run a method, scoring every client's `part` of the data at evenly spaced rounds."""

    case: FederationCase
    method: Method
    evaluations: int = 1
    part: Literal["val", "test"] = "test"

    def describe(self) -> dict[str, Any]:
        where = {name: getattr(self.case, name) for name in ("partition", "clients", "seed")}
        settings = " ".join(f"{name}={value}" for name, value in vars(self.method).items())
        return where | {"method": f"{self.method.label} ({settings})"}

    def cost(self) -> Cost:
        case = self.case
        sizes = _sizes(case, outline(case.dataset))
        evaluations = len(self._evaluated())
        participants = max(1, round(case.participation * case.clients))
        mean_client = sizes["train"] / case.clients
        per_round, to_adapt = self.method.work(mean_client, case.epochs, case.batch_size)
        training = case.rounds * participants * per_round
        scoring = evaluations * (INFERENCE * sizes[self.part] + case.clients * to_adapt)
        # Roughly: a client's weights on every peer, and a few numbers for each evaluation.
        result_bytes = 8 * case.clients * (4 * case.clients + 5 * evaluations)
        memory = Memory(
            participants, case.batch_size, models=3 * case.clients, images=sum(sizes.values())
        )
        return Cost(case.model, case.dataset, training + scoring, result_bytes, memory)

    def run(self, work: Workspace) -> None:
        method, federation = self.method, self.case.federation(work.device)
        federation = replace(federation, net=work.share(federation.net))
        everyone = Round(federation, 0, np.arange(len(federation)))
        log: dict[str, Any] = {"correct": [], "self_weights": [], "first_weights": []}
        evaluated = self._evaluated()

        def measure(progress: Progress) -> None:
            if progress.round in evaluated:
                log["correct"].append(score(method, federation, progress, self.part).correct)
                if isinstance(method, _LearnsWeights):
                    weights = method.weights(progress.state, everyone).cpu().numpy()
                    log["self_weights"].append(weights[everyone.clients, :, everyone.clients])
                    log["first_weights"].append(weights[0].copy())
            work.progress(progress.round / self.case.rounds)

        progress = resumable_rounds(work, method, federation, self.case.rounds, log, measure)
        history: dict[str, Any] = {
            "rounds": np.array(evaluated),
            "correct": np.stack(log["correct"]),
            "count": np.array([len(getattr(split, self.part)) for split in federation.splits]),
            "down": progress.down,
            "up": progress.up,
            "diverged": list(progress.diverged),
            "note": method.note(federation),
            "layers": list(federation.net.layers),
        }
        if isinstance(method, _LearnsWeights):
            stored = score(method, federation, progress, self.part, method.stored)
            history["stored_correct"] = stored.correct
            history["self_weights"] = np.stack(log["self_weights"])
            history["first_weights"] = np.stack(log["first_weights"])
            history["weights"] = method.weights(progress.state, everyone).cpu().numpy()
            checked = score(method, federation, progress, "val")
            history["validation"] = summarise(checked.correct, checked.count)["mean"]
        work.save("history", history)

    def load(self, folder: Path) -> History:
        return History(**store.load(folder / "history"))

    def _evaluated(self) -> list[int]:
        """The rounds after which the clients are scored."""
        steps = range(1, self.evaluations + 1)
        return sorted({math.ceil(step * self.case.rounds / self.evaluations) for step in steps})


@lru_cache(maxsize=256)
def _sizes(case: FederationCase, dataset: Dataset) -> dict[str, int]:
    """All clients' images in each part. Methods share a case, and dealing it out is slow."""
    splits = case.deal(dataset)
    return {
        "train": sum(len(split.train) for split in splits),
        "val": sum(len(split.val) for split in splits),
        "test": sum(len(split.test) for split in splits),
    }
