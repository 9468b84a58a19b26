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
from fedlib.userfiles.scores import client_list

Splitting = Literal["consecutive", "random"]

HELD_OUT = 0.3  # pFedLA's test share
VALIDATION = 0.2  # of what is left
# Whole subjects seldom add up to those shares exactly. Beyond these bounds, a split is refused.
_LEAST_TESTED = 0.1
_MOST_HELD_OUT = 0.6


def split_clients(
    samples: Samples, seed: int, validation: bool, how: Splitting = "consecutive"
) -> tuple[list[Split], list[str]]:
    """Each client's samples, with whole subjects held out for any part that it lacks; and notes."""
    if samples.client is None:
        raise InputError("There is no array client_train. Add it, with each sample's client.")
    names, owned = samples.client_names, groups(samples.client, len(samples.client_names))
    subject = samples.subjects
    side = np.empty(subject.max() + 1, "U5")  # each subject's part
    side[subject] = samples.part
    turn = np.zeros(len(side), int)  # a random split also lists the subjects in the order drawn
    distance = _distances(samples, middle=stream(seed, "held out").random())

    def rows_of(client: int, part: str) -> np.ndarray:
        rows = owned[client][side[subject[owned[client]]] == part]
        return rows[np.argsort(turn[subject[rows]], kind="stable")]

    def hold_out(part: str, share: float, purpose: str) -> list[int]:
        lacking = [client for client in range(len(names)) if not len(rows_of(client, part))]
        for client in lacking:
            train, rng = rows_of(client, "train"), stream(seed, purpose, names[client])
            free = pd.unique(subject[train])
            # A subject that another client holds out is held out here too, and counts.
            held = len(set(subject[rows_of(client, part)]))
            wanted = max(0, round(share * (len(free) + held)) - held)
            if how == "random":
                drawn = rng.permutation(free)
                turn[drawn] = np.arange(len(drawn))
                side[drawn[:wanted]] = part
            elif wanted:
                firsts = train[np.isfinite(distance[train])]
                nearest_first = firsts[np.argsort(distance[firsts], kind="stable")]
                side[subject[_stratified(nearest_first, samples.y, wanted, rng)]] = part
        return lacking

    untested = hold_out("test", HELD_OUT, "held out")
    unvalidated = hold_out("val", VALIDATION, "validation") if validation else []
    splits = [Split(*(rows_of(client, part) for part in PARTS)) for client in range(len(names))]

    for name, rows, split in zip(names, owned, splits, strict=True):
        if len(split.train) < 2 or not len(split.test):
            raise _too_few(samples, name, rows)
    if untested:
        _check_share(samples, [splits[c] for c in untested], "test", HELD_OUT, _LEAST_TESTED)
    if unvalidated:
        _check_share(samples, [splits[c] for c in unvalidated], "val", VALIDATION, least=0)
    if validation and not any(len(split.val) for split in splits):
        raise InputError("No client has a sample to validate on. Give --rounds and one --method.")
    return splits, [_note(samples, untested, how)] if untested else []


def _distances(samples: Samples, middle: float) -> np.ndarray:
    """How far each subject's first sample at a client lies from the middle of the held-out run.

    A client's subjects of one class are spaced evenly from 0 to 1, and 1 joins up with 0, so that
    each is as likely to be held out. Testing takes the nearest, and validation the next nearest.
    All classes and clients share one `middle`, because a patient or an hour can span several.
    Every other sample is infinitely far.
    """
    lined_up = pd.DataFrame(
        {"client": samples.client, "label": samples.y, "subject": samples.subjects}
    )
    lined_up = lined_up[samples.part == "train"]
    if samples.position is not None:
        lined_up = lined_up.iloc[np.argsort(samples.position[lined_up.index])]
    firsts = lined_up.drop_duplicates(["client", "subject"])
    classes = firsts.groupby(["client", "label"])["subject"]
    place = (classes.cumcount() + 0.5) / classes.transform("size")
    gap = (place - middle).abs()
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
    if (subjects := len(set(samples.subjects[rows]))) < len(rows):
        has += f", from {subjects} subject(s)"
        remedy += f". {_smaller_subjects(samples)}"
    return InputError(
        f"client {name!r} has {has}, but needs two to train on and one to test on. {remedy}."
    )


def _check_share(
    samples: Samples, splits: Sequence[Split], part: str, stated: float, least: float
) -> None:
    """Refuse a part that is far from its share, as when one subject has most of the samples."""
    held = sum(len(getattr(split, part)) for split in splits)
    total = held + sum(len(split.train) for split in splits)
    if part == "test":
        total += sum(len(split.val) for split in splits)
    if not least <= held / total <= _MOST_HELD_OUT:
        raise InputError(
            f"Holding out {stated:.0%} of the subjects would put {held:,} of {total:,} samples in "
            f"the {part} part, since one subject has {np.bincount(samples.subjects).max():,}. "
            f"{_smaller_subjects(samples)}."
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
    share = f"{HELD_OUT:.0%} of each one's {'subjects' if samples.group else 'samples'}"
    if how == "random":
        return f"There are no test {given} for {who}, so a random {share} was held out for testing."
    return (
        f"There are no test {given} for {who}, so {share} was held out for testing, as one "
        "consecutive run of each class."
    )
