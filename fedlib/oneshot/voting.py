"""DeDES's vote: each member adds its weight to the one class that it predicts."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from fedlib.errors import InputError

_VOTES_AT_ONCE = 2**20


def vote(predictions: ArrayLike, weights: ArrayLike) -> np.ndarray:
    """The winning class of each sample, from predicted classes [members, samples].

    Among tied classes, the one backed by the earliest member wins.
    """
    predictions = np.asarray(predictions)
    weights = _weights(weights, len(predictions))
    classes = int(predictions.max(initial=0)) + 1
    winners = np.empty(predictions.shape[1], np.int64)
    step = max(1, _VOTES_AT_ONCE // max(len(weights), classes))
    for start in range(0, len(winners), step):
        block = predictions[:, start : start + step].T  # [samples, members]
        samples = np.arange(len(block))
        # Give each pair of a sample and a class its own bin, so that one call adds up every vote.
        bins = block + classes * samples[:, None]
        totals = np.bincount(bins.ravel(), np.tile(weights, len(block)))
        # Take the first member whose class has the highest total, which also settles ties.
        leading_member = totals[bins].argmax(axis=1)
        winners[start : start + step] = block[samples, leading_member]
    return winners


def lazy_vote(
    ask: Callable[[int, np.ndarray], ArrayLike], weights: ArrayLike, samples: int, classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """The same winners as `vote`, and how many members each sample needed.

    `ask(member, indices)` returns that member's predicted classes for those samples. Members
    are asked heaviest first, and only about samples that the remaining weight could still swing.
    """
    weights = _weights(weights, np.size(weights))
    predictions = np.zeros((len(weights), samples), np.min_scalar_type(classes))
    totals = np.zeros((samples, max(classes, 2)))
    needed = np.zeros(samples, np.int64)
    undecided = np.arange(samples)
    whole = remaining = weights.sum()
    for member in np.argsort(-weights, kind="stable"):
        if not len(undecided):
            break
        answers = np.asarray(ask(int(member), undecided))
        predictions[member, undecided] = answers
        totals[undecided, answers] += weights[member]
        needed[undecided] += 1
        remaining -= weights[member]
        if 2 * remaining < whole:  # no lead is safe until over half of the weight has voted
            top_two = np.partition(totals[undecided], -2, axis=1)[:, -2:]
            lead = top_two[:, 1] - top_two[:, 0]
            rounding = 1e-9 * whole
            undecided = undecided[lead <= remaining + rounding]
    winners = totals.argmax(axis=1)
    # Any sample still undecided is tied, or nearly so. Every member has answered it, so `vote` can
    # settle it by its own rule for ties.
    winners[undecided] = vote(predictions[:, undecided], weights)
    return winners, needed


def _weights(weights: ArrayLike, members: int) -> np.ndarray:
    weights = np.asarray(weights, float)
    if members == 0:
        raise InputError("The team is empty. A vote needs at least one member.")
    if weights.shape != (members,):
        raise InputError(f"There are {members} members but {weights.size} weights. Give one each.")
    if not (np.isfinite(weights) & (weights > 0)).all():
        raise InputError("A member's weight is not a positive number. Give its training size.")
    return weights
