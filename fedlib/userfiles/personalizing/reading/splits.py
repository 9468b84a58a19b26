"""Which of each client's samples are trained on, and which are held out.

Samples that belong together, such as one patient's, usually lie together. So what is held out is
a run of consecutive samples of each class, and a subject that is known is never divided.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd

from fedlib.data import Split
from fedlib.data.partitions import groups
from fedlib.data.sources.npz import PARTS
from fedlib.data.sources.samples import Samples
from fedlib.errors import InputError
from fedlib.seeds import stream
from fedlib.userfiles.personalizing.scores import client_list

Splitting = Literal["consecutive", "random"]

SHARES = {
    "test": 0.3,  # as in pFedLA
    "val": 0.2,  # of what is left
}
# Whole subjects seldom add up to those shares exactly. Beyond these bounds, a split is refused.
_LEAST_TESTED = 0.1
_MOST_HELD_OUT = 0.6


def split_clients(
    samples: Samples, seed: int, validation: bool, how: Splitting = "consecutive"
) -> tuple[list[Split], list[str]]:
    """Each client's samples, with whole subjects held out for any part that it lacks; and notes."""
    if samples.client is None:
        raise InputError("There is no array client_train. Add it, with each sample's client.")
    sides, names = _Sides(samples), samples.client_names
    hold_out = sides.hold_out_at_random if how == "random" else sides.hold_out_runs
    untested, unvalidated = sides.lacking("test"), []
    hold_out(untested, "test", seed)
    if validation:
        unvalidated = sides.lacking("val")
        hold_out(unvalidated, "val", seed)
    splits = []
    for client in range(len(names)):
        train, val, test = (sides.rows(client, part) for part in PARTS)
        splits.append(Split(train, val, test))

    for name, rows, split in zip(names, sides.owned, splits, strict=True):
        if len(split.train) < 2 or not len(split.test):
            raise _too_few(samples, name, rows)
    if untested:
        _check_share(samples, [splits[c] for c in untested], "test", _LEAST_TESTED)
    if unvalidated:
        _check_share(samples, [splits[c] for c in unvalidated], "val", least=0)
    if validation and not any(len(split.val) for split in splits):
        raise InputError("No client has a sample to validate on. Give --rounds and one --method.")
    notes = [_note(samples, untested, how)] if untested else []
    return splits, notes


class _Sides:
    """The part that each subject is in, while some are moved out of training."""

    def __init__(self, samples: Samples) -> None:
        assert samples.client is not None
        self.samples, self.subject = samples, samples.subjects
        self.owned = groups(samples.client, len(samples.client_names))
        self.part = np.empty(self.subject.max() + 1, "U5")
        self.part[self.subject] = samples.part
        self.turn = np.zeros(len(self.part), int)  # the order in which subjects are listed

    def rows(self, client: int, part: str) -> np.ndarray:
        own = self.owned[client]
        rows = own[self.part[self.subject[own]] == part]
        return rows[np.argsort(self.turn[self.subject[rows]], kind="stable")]

    def lacking(self, part: str) -> list[int]:
        return [client for client in range(len(self.owned)) if not len(self.rows(client, part))]

    def hold_out_runs(self, clients: Sequence[int], part: str, seed: int) -> None:
        """Move each client's subjects that are nearest to a point that the seed gives it."""
        names = self.samples.client_names
        middles = np.array([stream(seed, "middle", name).random() for name in names])
        distance = _distances(self.samples, middles)
        # Clients may share subjects, as when each numbers its patients from 1. Small clients choose
        # first, and what they train on is taken last, or a large one's run could swallow them.
        needed = np.zeros(len(self.part), bool)
        for client in sorted(clients, key=lambda client: len(self.owned[client])):
            train = self.rows(client, "train")
            if wanted := self._wanted(client, part):
                rows = train[np.isfinite(distance[train])]
                rows = rows[np.argsort(distance[rows], kind="stable")]
                spare = rows[~needed[self.subject[rows]]]
                rng = stream(seed, "rounding", part, names[client])
                chosen = _stratified(
                    spare if len(spare) >= wanted else rows, self.samples.y, wanted, rng
                )
                self.part[self.subject[chosen]] = part
            needed[self.subject[train]] = True

    def hold_out_at_random(self, clients: Sequence[int], part: str, seed: int) -> None:
        """Move any of each client's subjects, and list all of them in the order drawn."""
        purpose = "held out" if part == "test" else "validation"
        for client in clients:
            rng = stream(seed, purpose, self.samples.client_names[client])
            drawn = rng.permutation(pd.unique(self.subject[self.rows(client, "train")]))
            self.part[drawn[: self._wanted(client, part)]] = part
            self.turn[drawn] = np.arange(len(drawn))

    def _wanted(self, client: int, part: str) -> int:
        """How many subjects to move. One that another client moved has moved here too."""
        free = len(set(self.subject[self.rows(client, "train")]))
        held = len(set(self.subject[self.rows(client, part)]))
        return max(0, round(SHARES[part] * (free + held)) - held)


def _distances(samples: Samples, middles: np.ndarray) -> np.ndarray:
    """For one sample of each subject at a client, how far it is from the held-out run's middle.

    A client's subjects of one class are spaced evenly from 0 to 1, and 1 joins up with 0, so that
    each is as likely to be held out. Testing takes the nearest, and validation the next nearest.
    A client's classes share one middle, because a patient or an hour can span several. Clients do
    not, or a file sorted by age would leave some ages with no one to learn from.
    Every other sample is infinitely far.
    """
    lined_up = pd.DataFrame(
        {"client": samples.client, "label": samples.y, "subject": samples.subjects}
    )
    lined_up = lined_up[samples.part == "train"]
    if samples.position is not None:
        lined_up = lined_up.iloc[np.argsort(samples.position[lined_up.index])]
    # A subject with several labels counts under the rarest, so that a rare class gets its share.
    class_size = lined_up.groupby(["client", "label"])["subject"].transform("size")
    rarest = class_size.groupby([lined_up["client"], lined_up["subject"]]).transform("min")
    firsts = lined_up[class_size == rarest].drop_duplicates(["client", "subject"])
    classes = firsts.groupby(["client", "label"])["subject"]
    place = (classes.cumcount() + 0.5) / classes.transform("size")
    gap = (place - middles[firsts["client"]]).abs()
    distance = np.full(len(samples.y), np.inf)
    distance[firsts.index] = np.minimum(gap, 1 - gap)
    return distance


def _stratified(
    rows: np.ndarray, y: np.ndarray, wanted: int, rng: np.random.Generator
) -> np.ndarray:
    """`wanted` of these rows: the first ones of each class, in proportion to its size."""
    classes = rng.permutation(np.unique(y[rows]))  # so that rounding favours no class
    by_class = [rows[y[rows] == label] for label in classes]
    # Rounding the running total keeps each class within one of its share, and the sum exact.
    running = np.cumsum([len(own) for own in by_class]) * wanted / len(rows)
    quotas = np.diff(np.floor(running + 0.5).astype(int), prepend=0)
    return np.concatenate([own[:quota] for own, quota in zip(by_class, quotas, strict=True)])


def _too_few(samples: Samples, name: str, rows: np.ndarray) -> InputError:
    train, test = (np.sum(samples.part[rows] == part) for part in ("train", "test"))
    has, remedy = f"{train} training and {test} test samples", "Remove it, or merge it with another"
    subjects = len(set(samples.subjects[rows]))
    if subjects < len(rows):
        has += f", from {subjects} subject(s)"
        remedy += f". {_smaller_subjects(samples)}"
    return InputError(
        f"client {name!r} has {has}, but needs two to train on and one to test on. {remedy}."
    )


def _check_share(samples: Samples, splits: Sequence[Split], part: str, least: float) -> None:
    """Refuse a part that is far from its share, as when one subject has most of the samples."""
    held = sum(len(getattr(split, part)) for split in splits)
    total = held + sum(len(split.train) for split in splits)
    if part == "test":
        total += sum(len(split.val) for split in splits)
    if not least <= held / total <= _MOST_HELD_OUT:
        raise InputError(
            f"Holding out {SHARES[part]:.0%} of the subjects would put {held:,} of {total:,} "
            f"samples in the {part} part, since one subject has "
            f"{np.bincount(samples.subjects).max():,}. {_smaller_subjects(samples)}."
        )


def _smaller_subjects(samples: Samples) -> str:
    """The remedy for subjects that are too few or too large."""
    if samples.group in samples.roles:
        return f"If {samples.group} does not name subjects, give it another role or group"
    if samples.group:
        return "If the folders within a class are not subjects, move their images up a level"
    return "If its identical samples are no copies of each other, give --split random"


def _note(samples: Samples, untested: Sequence[int], how: Splitting) -> str:
    given = "arrays" if samples.form["inputs"] == "arrays" else "samples"
    who = client_list(untested, samples.client_names)
    if len(untested) == len(samples.client_names):
        who = "any client"
    share = f"{SHARES['test']:.0%} of each one's {'subjects' if samples.group else 'samples'}"
    if how == "random":
        return f"There are no test {given} for {who}, so a random {share} was held out for testing."
    return (
        f"There are no test {given} for {who}, so {share} was held out for testing, as one "
        "consecutive run of each class."
    )
