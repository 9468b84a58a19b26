"""One method on a user's federation: when it is done, and checkpoints to resume from."""

import hashlib
import math
import warnings
from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor
from tqdm import tqdm

from fedlib import cohort, personal
from fedlib.cohort import Network, Pool, evaluate, predict, sgd
from fedlib.cohort.devices import torch_threads
from fedlib.errors import InputError
from fedlib.experiments.federations.rounds import resumable_rounds
from fedlib.files import writable_cache
from fedlib.personal import Federation, Method, Progress, Round
from fedlib.runs.job import Workspace
from fedlib.runs.sources import code_hash
from fedlib.seeds import stream

FORMAT = 1
MAX_ROUNDS = 1024
IMPROVEMENT = 0.001  # the least fall in validation loss that counts
PATIENCE = 200  # local steps; small clients take so few a round that early rounds say little
_SCALARS_AT_ONCE = 2**26

Curve = list[tuple[int, float, float]]  # a round, and the clients' mean accuracy and loss after it


class Outcome:
    """A finished run. Its scores, its saved files and `row` all come from the very same models.

    Attributes:
        scores: Each client's validation and test scores, as in comparison.csv.
        probabilities: Each client's class probabilities for its own test samples.
        diverged: The clients whose training or fine-tuning blew up.
    """

    def __init__(
        self, method: Method, federation: Federation, progress: Progress, curve: Curve
    ) -> None:
        self.method, self.federation, self.progress = method, federation, progress
        self.curve = curve
        self.diverged = {client for _, client in progress.diverged}
        self.probabilities: list[np.ndarray] = []
        self._size = max(1, _SCALARS_AT_ONCE // federation.net.size)
        self._kept: dict[int, Tensor] = {}
        firsts = range(0, len(federation), self._size)
        self.scores = pd.concat(map(self._score, _bar(firsts, "Scoring")), ignore_index=True)

    @property
    def loss(self) -> float:
        """The clients' mean validation loss."""
        loss = next(loss for number, _, loss in self.curve if number == self.progress.round)
        return math.inf if math.isnan(loss) else loss

    def row(self, client: int) -> Tensor:
        """One client's model."""
        return self._group(client - client % self._size)[client % self._size]

    def rows(self) -> Iterator[Tensor]:
        """Every client's model."""
        return map(self.row, _bar(range(len(self.federation)), "Saving"))

    def _group(self, first: int) -> Tensor:
        """The models of the group of clients that starts at `first`.

        The groups are fixed, because fine-tuning a client in another group would change the
        rounding errors, and so its model.
        """
        if first not in self._kept:
            clients = np.arange(first, min(first + self._size, len(self.federation)))
            now = Round(self.federation, self.progress.round, clients, "evaluate")
            self._kept = {first: self.method.models(self.progress.state, now)}
            self.diverged.update(now.diverged)
        return self._kept[first]

    def _score(self, first: int) -> pd.DataFrame:
        net, pool, rows = self.federation.net, self.federation.pool, self._group(first)
        splits = self.federation.splits[first : first + len(rows)]
        for row, split in zip(rows, splits, strict=True):
            logits = predict(net, row[None], pool.x[split.test])[0]
            self.probabilities.append(logits.double().softmax(1).cpu().numpy())
        val = evaluate(net, rows, pool, [split.val for split in splits])
        test = evaluate(net, rows, pool, [split.test for split in splits])
        counted = np.where(val.count, val.count, np.nan)  # a tiny client has no validation sample
        return pd.DataFrame(
            {
                "n_val": val.count,
                "val_accuracy": val.correct / counted,
                "val_loss": np.where(val.count, val.loss, np.nan),
                "n_test": test.count,
                "accuracy": test.accuracy,
            }
        )


def _bar(steps: range, purpose: str) -> Iterable[int]:
    return tqdm(steps, purpose, leave=False, delay=5)  # mixing or fine-tuning can take a while


def train(
    method: Method, federation: Federation, rounds: int | None, validate: bool, resume: bool
) -> Outcome:
    """Train for `rounds`, or else up to the last round that improves the validation loss.

    `validate` draws the learning curve, on validation data.
    """
    work = None
    if resume:
        validation = validate if rounds else "until done"
        work = _workspace(method, federation, validation)
    steps = np.median([math.ceil(len(s.train) / federation.batch_size) for s in federation.splits])
    patience = max(5, PATIENCE / (steps * federation.epochs * federation.participation))
    log: dict[str, Any] = {"curve": [], "best": None}
    bar = tqdm(desc=method.label, total=rounds, leave=False, unit="round", delay=5)

    def measure(progress: Progress) -> None:
        if validate and _on_curve(progress.round):
            log["curve"].append(_point(method, federation, progress))
        if not rounds and _last_improvement(log["curve"]) == progress.round:
            log["best"] = deepcopy(vars(progress))  # the next round changes the state in place
        bar.update(progress.round - bar.n)

    def done(progress: Progress) -> bool:
        improved = _last_improvement(log["curve"])
        waited_enough = progress.round - improved >= max(patience, improved / 2)
        return not rounds and waited_enough and _on_curve(progress.round)

    with bar:
        last = resumable_rounds(work, method, federation, rounds or MAX_ROUNDS, log, measure, done)
    if work:  # for a later call that asks for more
        work.checkpoint({"at": vars(last), **log}, now=True)
    if validate and not _on_curve(last.round):
        log["curve"].append(_point(method, federation, last))
    kept = Progress(**log["best"]) if log["best"] else last
    return Outcome(method, federation, kept, log["curve"])


def _last_improvement(curve: Curve) -> int:
    improved, lowest = 0, math.inf
    for number, _, loss in curve:
        if loss < lowest - IMPROVEMENT:
            improved, lowest = number, loss
    return improved


def _on_curve(number: int) -> bool:
    """Every round up to 15, every second up to 31, and so on, however many are asked for."""
    doublings = max(0, number.bit_length() - 4)  # 0 up to 15, 1 up to 31, 2 up to 63
    gap = 2**doublings
    return number % gap == 0


def _point(method: Method, federation: Federation, at: Progress) -> tuple[int, float, float]:
    scores = personal.score(method, federation, at, "val")
    accuracy = personal.summarise(scores.correct, scores.count)["mean"]
    return at.round, accuracy, float(scores.loss[scores.count > 0].mean())


def _one_step(federation: Federation) -> Tensor:
    """What a user's module computes, since it may have no source to hash.

    The step is taken on the CPU: on a card, some layers' gradients differ from run to run.
    """
    few = federation.splits[0].train[:8]
    pool = Pool(federation.pool.x[few].cpu(), federation.pool.y[few].cpu())
    net = Network(federation.net.template, pool.x[:1], stack=False)
    models, shards = federation.initial[None].cpu(), [np.arange(len(few))]
    with torch_threads(1):
        return cohort.train(net, models, pool, shards, [stream(0)], sgd(0.1), batch_size=8).models


def _workspace(method: Method, federation: Federation, validation: object) -> Workspace | None:
    """The folder for this very run, however many rounds it is asked for."""
    code = code_hash(type(method), resumable_rounds)
    if code is None:  # a method from a notebook's cell, whose edits could not be noticed
        return None
    net, pool = federation.net, federation.pool
    terms = (federation.epochs, federation.batch_size, federation.participation, federation.seed)
    sizes = [(len(split.train), len(split.val)) for split in federation.splits]
    identity = (code, method, terms, sizes, validation, net.signature, net.device.type)
    digest = hashlib.sha256(repr(identity).encode())
    for tensor in (federation.initial, _one_step(federation), pool.x, pool.y):
        digest.update(tensor.cpu().contiguous().numpy().data)
    for constant in net.constants.values():
        digest.update(constant.detach().cpu().contiguous().numpy().data)
    for split in federation.splits:
        digest.update(np.concatenate([split.train, split.val]).data)
    try:
        root = writable_cache(f"personalize-v{FORMAT}")
        root.chmod(0o700)
        return Workspace.at(root / digest.hexdigest()[:24])
    except (InputError, OSError) as error:
        warnings.warn(f"This run cannot be resumed if it is stopped. {error}", stacklevel=2)
        return None
