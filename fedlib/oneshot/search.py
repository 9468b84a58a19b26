"""Searching over teams: the federated grid search (the paper's C.3), and every team (Table 7)."""

from collections.abc import Hashable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import combinations, product

import numpy as np
from numpy.typing import ArrayLike

from fedlib.errors import InputError
from fedlib.oneshot.market import Market, Predictions
from fedlib.oneshot.select import (
    PUBLISHED,
    Settings,
    Vectors,
    check_market,
    cluster_kept,
    represent,
    representatives,
    shortlist,
)
from fedlib.oneshot.voting import vote

GRID = {
    "tau": (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9),
    "p_low": (0.05, 0.1, 0.15, 0.25, 0.3, 0.35),
    "p_high": (0.6, 0.65, 0.7, 0.75, 0.8, 0.85),
    "s": (0.0, 0.5, 1.0, 2.0, 3.0),
}
# Table 9's seven settings, by its ids, as changes to the defaults.
TABLE_9: dict[int, dict[str, float]] = {
    1: {},
    2: {"s": 0.0},
    3: {"s": 2.0},
    4: {"tau": 0.1},
    5: {"tau": 0.5},
    6: {"p_low": 0.35, "p_high": 0.85},
    7: {"p_low": 0.05, "p_high": 0.6},
}
MOST_ENUMERATED = 16


@dataclass(frozen=True)
class Trial:
    """One point of the grid."""

    settings: Settings
    team: tuple[int, ...]
    score: float  # the team's accuracy on its members' validation data, in percent


def grid_search(
    vectors: Vectors,
    scores: ArrayLike,
    sizes: ArrayLike,
    K: int,
    validation: Predictions,
    rng: np.random.Generator,
    base: Settings = PUBLISHED,
    architectures: Sequence[Hashable] | None = None,
) -> list[Trial]:
    """Run DeDES at every point of `GRID`. `max` by score gives the winner: the first, if tied.

    Every point starts from the same state of `rng`, so its team is the one that `dedes` gives.
    Points that keep the same models share a clustering, and a repeated team is scored once.
    """
    scores, sizes = check_market(vectors, scores, sizes, K, architectures)
    if not len(validation.truth):
        raise InputError("The grid search has no validation predictions. Raise validation_images.")
    clusterings: dict[bytes, np.ndarray] = {}
    judged: dict[tuple[int, ...], float] = {}
    trials = []
    for tau, p_low, p_high, s in product(*GRID.values()):
        settings = replace(base, tau=tau, p_low=p_low, p_high=p_high, s=s)
        _, kept, _ = shortlist(scores, K, settings)
        key = kept.tobytes()  # an array cannot be a dict's key
        if key not in clusterings:
            distances = represent(vectors, kept, base, architectures)
            clusterings[key] = cluster_kept(distances, kept, len(scores), K, base, deepcopy(rng))
        members, _ = representatives(clusterings[key], scores, sizes, settings)
        team = tuple(members.tolist())
        if team not in judged:
            judged[team] = federated_score(members, sizes, validation)
        trials.append(Trial(settings, team, judged[team]))
    return trials


def federated_score(team: np.ndarray, sizes: np.ndarray, validation: Predictions) -> float:
    """Eq. 6: the team's accuracy at each member, weighted by that member's validation samples."""
    theirs = np.isin(validation.owners, team)  # the images that the members hold
    answers = vote(validation.labels[team][:, theirs], sizes[team])
    right = answers == validation.truth[theirs]
    return 100 * int(right.sum()) / max(1, len(right))


def extra_downloads(trials: Sequence[Trial]) -> int:
    """How many models the search sends to clients, if none is sent the same model twice."""
    teams = {trial.team for trial in trials}
    m = 1 + max(max(team) for team in teams)
    sent = np.zeros((m, m), bool)  # whether client i is sent model j
    for team in teams:
        sent[np.ix_(team, team)] = True
    return int(sent.sum() - sent.trace())  # a client already has its own


def every_team(market: Market) -> dict[tuple[int, ...], float]:
    """The test accuracy of all 2^m teams, smallest first. The empty one counts, and scores 0."""
    m = len(market)
    if m > MOST_ENUMERATED:
        raise InputError(f"{m} models make too many teams to try. Use at most {MOST_ENUMERATED}.")
    accuracies: dict[tuple[int, ...], float] = {(): 0.0}
    for K in range(1, m + 1):
        for team in combinations(range(m), K):
            accuracies[team] = market.accuracy(team)
    return accuracies


def rank(accuracy: float, teams: dict[tuple[int, ...], float]) -> int:
    """1 for the best team. Equally accurate teams share the better rank."""
    return 1 + sum(other > accuracy for other in teams.values())
