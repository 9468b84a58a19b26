"""One method on a user's federation, with checkpoints to resume from."""

import hashlib
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from torch import Tensor
from tqdm import tqdm

from fedlib import personal
from fedlib.cohort import Scores, evaluate, sgd
from fedlib.errors import InputError
from fedlib.files import writable_cache
from fedlib.personal import Federation, Method, Progress, Round
from fedlib.runs.job import CHECKPOINT, Workspace
from fedlib.runs.keys import code_hash
from fedlib.runs.store import Damaged

FORMAT = 1
_SCALARS_AT_ONCE = 2**26

Curve = list[tuple[int, float, float]]  # a round, and the clients' mean accuracy and loss after it


@dataclass(eq=False)
class Outcome:
    """A finished run. Scoring, saving and `row` all read the very same models."""

    method: Method
    federation: Federation
    progress: Progress
    curve: Curve
    diverged: set[int] = field(default_factory=set)
    _kept: dict[int, Tensor] = field(default_factory=dict)

    def row(self, client: int) -> Tensor:
        """One client's model."""
        place = client % self._group_size
        return self._group(client - place)[place]

    def groups(self, purpose: str) -> Iterator[tuple[int, Tensor]]:
        """Each group's first client and models, with a progress bar: mixing can take a while."""
        total = len(self.federation)
        with tqdm(desc=purpose, total=total, leave=False, unit="client", delay=5) as bar:
            for first in range(0, total, self._group_size):
                yield first, (rows := self._group(first))
                bar.update(len(rows))

    def score(self, part: str) -> Scores:
        """Each client's model on its own "val" or "test" samples."""
        net, pool = self.federation.net, self.federation.pool
        shards = [getattr(split, part) for split in self.federation.splits]
        scores = [
            evaluate(net, rows, pool, shards[first : first + len(rows)])
            for first, rows in self.groups("Scoring")
        ]
        return Scores(
            *map(np.concatenate, zip(*((s.correct, s.count, s.loss) for s in scores), strict=True))
        )

    @property
    def _group_size(self) -> int:
        return max(1, _SCALARS_AT_ONCE // self.federation.net.size)

    def _group(self, first: int) -> Tensor:
        # Fine-tuning rounds differently beside other clients, so the groups never change.
        if first not in self._kept:
            clients = np.arange(first, min(first + self._group_size, len(self.federation)))
            now = Round(self.federation, self.progress.round, clients, "evaluate")
            self._kept = {first: self.method.models(self.progress.state, now)}
            self.diverged |= now.diverged
        return self._kept[first]


def train(
    method: Method, federation: Federation, rounds: int, validate: bool, resume: bool
) -> Outcome:
    """Train up to round `rounds`. `validate` also draws the learning curve, on validation data."""
    work = _workspace(method, federation, validate) if resume else None
    progress, curve = _start(work, method, federation, rounds)
    played = personal.run_rounds(method, federation, rounds, progress)
    begun = progress.round
    shown = tqdm(played, method.label, rounds, leave=False, unit="round", initial=begun, delay=5)
    for progress in shown:
        if validate and _on_curve(progress.round):
            curve.append(
                _point(progress.round, personal.score(method, federation, progress, "val"))
            )
        if work and not _saved(work, progress, curve, at_once=progress.round == rounds):
            work = None
    diverged = {client for _, client in progress.diverged}
    outcome = Outcome(method, federation, progress, curve, diverged)
    if validate and not _on_curve(rounds):
        curve.append(_point(rounds, outcome.score("val")))
    return outcome


def _on_curve(number: int) -> bool:
    """Every round up to 15, every second up to 31, and so on, however many are asked for."""
    return number % 2 ** max(0, number.bit_length() - 4) == 0


def _point(number: int, scores: Scores) -> tuple[int, float, float]:
    return number, float(scores.accuracy.mean()), float(scores.loss.mean())


def _start(
    work: Workspace | None, method: Method, federation: Federation, rounds: int
) -> tuple[Progress, Curve]:
    try:
        saved = work.resume() if work else None
    except Damaged as error:
        warnings.warn(f"{method.label} starts again, since its {error}.", stacklevel=2)
        saved = None
    if not saved or saved["at"]["round"] > rounds:
        return Progress(0, method.init(federation)), []
    print(f"{method.label} resumes after round {saved['at']['round']}.", file=sys.stderr)
    return Progress(**saved["at"]), saved["curve"]


def _saved(work: Workspace, progress: Progress, curve: Curve, at_once: bool) -> bool:
    """Offer a checkpoint. A full cache must not cost the user the run itself."""
    state = {"at": vars(progress), "curve": curve}
    try:
        if at_once:
            work.save(CHECKPOINT, state)
        else:
            work.checkpoint(state)
    except OSError as error:
        _cannot_resume(f"Cannot write to {work.folder} ({error.strerror}). Set FEDLIB_CACHE.")
        return False
    return True


def _workspace(method: Method, federation: Federation, validate: bool) -> Workspace | None:
    """The folder for this very run, however many rounds it is asked for."""
    code = code_hash(type(method), personal.run_rounds)
    if code is None:  # a method from a notebook's cell, whose edits could not be noticed
        return None
    net, pool = federation.net, federation.pool
    terms = (federation.epochs, federation.batch_size, federation.participation, federation.seed)
    sizes = [(len(split.train), len(split.val)) for split in federation.splits]
    identity = (code, method, terms, sizes, validate, net.signature, net.device.type)
    digest = hashlib.sha256(repr(identity).encode())
    # A user's module may have no source to hash, so one training step stands for what it computes.
    trial = Round(federation, 0, np.array([0]), "identify")
    few = [federation.splits[0].train[:8]]
    stepped = trial.train(trial.broadcast(federation.initial), sgd(0.1), shards=few, epochs=1)
    for tensor in (federation.initial, stepped, pool.x, pool.y):
        digest.update(tensor.cpu().contiguous().numpy().data)
    for split in federation.splits:
        digest.update(np.concatenate([split.train, split.val]).data)
    try:
        return Workspace.at(
            Path(writable_cache(), f"personalize-v{FORMAT}", digest.hexdigest()[:24])
        )
    except (InputError, OSError) as error:
        _cannot_resume(str(error))
        return None


def _cannot_resume(reason: str) -> None:
    warnings.warn(f"This run cannot be resumed if it is stopped. {reason}", stacklevel=3)
