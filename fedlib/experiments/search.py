"""Choose methods' settings on validation data, with the same number of trials for each."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from statistics import fmean

import numpy as np

from fedlib.errors import InputError
from fedlib.experiments.federations import FederationCase, History, PersonalJob
from fedlib.personal import Method, summarise
from fedlib.validation import Count, check

BUDGET = 8
_FIRST = 4  # trials spread over the range of a method's first setting
_WHOLE = (int, int | None, "int", "int | None")  # a postponed annotation is a string

Candidate = dict[str, float]  # values for some of a method's settings
Space = Mapping[str, tuple[float, float]]


@dataclass(frozen=True)
class TuningTrial:
    """One candidate's mean validation accuracy after the last round."""

    method: str
    settings: Candidate
    accuracy: float
    diverged: bool


def best(trials: Sequence[TuningTrial], name: str) -> TuningTrial:
    """A method's most accurate trial, among those in which no client diverged if there are any."""
    return max((t for t in trials if t.method == name), key=lambda t: (not t.diverged, t.accuracy))


def tune_methods(
    methods: Mapping[str, Method],
    cases: Sequence[FederationCase],
    compute: Callable[[list[PersonalJob]], list[History]],
    budget: int = BUDGET,
) -> list[TuningTrial]:
    """Every trial of every method, scored on the cases' validation data. `best` picks among them.

    Four trials span the first range of a method's search space. Each later one steps away from the
    best so far, and first past any edge that it lies on.
    """
    check("The budget", budget, Count)
    spaces = {n: m.search_space(cases[0].clients, cases[0].rounds) for n, m in methods.items()}

    def attempt(candidates: list[tuple[str, Candidate]]) -> list[TuningTrial]:
        tried = [replace(methods[name], **settings) for name, settings in candidates]  # type: ignore[arg-type]
        results = iter(compute([PersonalJob(c, m, part="val") for m in tried for c in cases]))
        trials = []
        for candidate in candidates:
            runs = [next(results) for _ in cases]
            accuracy = fmean(summarise(run.correct[-1], run.count)["mean"] for run in runs)
            trials.append(TuningTrial(*candidate, accuracy, any(run.diverged for run in runs)))
        return trials

    first = min(_FIRST, budget)
    trials = attempt([(n, c) for n in methods for c in spread(methods[n], spaces[n], first)])
    for _ in range(budget - first):
        trials += attempt([(n, _next(methods[n], spaces[n], trials, n)) for n in methods])
    for name, method in methods.items():
        if best(trials, name).diverged:
            raise InputError(
                f"Every trial of {name} diverged, so there are no settings to choose. Lower the "
                "ranges in its `search`, or look for extreme values in the data."
            )
        if budget >= BUDGET and (edges := _edges(method, spaces[name], trials, name)):
            warnings.warn(
                f"{name}'s best {edges[0][0]} is at the edge of those tried. Raise the budget.",
                stacklevel=2,
            )
    return trials


def tuning_jobs(
    methods: Mapping[str, Method], cases: Sequence[FederationCase], budget: int = BUDGET
) -> list[PersonalJob]:
    """As much work as `tune_methods` will do, for a dry run.

    Trials after the first few depend on results, so others of the same cost stand for them.
    """
    check("The budget", budget, Count)
    tried = []
    for method in methods.values():
        space = method.search_space(cases[0].clients, cases[0].rounds)
        first = spread(method, space, min(_FIRST, budget))
        later = [first[0] | {"lr": first[0]["lr"] / n} for n in range(2, budget - _FIRST + 2)]
        tried += [replace(method, **settings) for settings in first + later]  # type: ignore[arg-type]
    return [PersonalJob(case, method, part="val") for method in tried for case in cases]


def spread(method: Method, space: Space, trials: int = _FIRST) -> list[Candidate]:
    """Candidates that span the first range geometrically, with the other settings as they are."""
    (key, ends), *_ = space.items()
    start = {name: getattr(method, name) or math.sqrt(a * b) for name, (a, b) in space.items()}
    return [
        start | {key: _within(method, key, _rounded(value))}
        for value in np.geomspace(*ends, trials)
    ]


def _edges(
    method: Method, space: Space, trials: Sequence[TuningTrial], name: str
) -> list[tuple[str, int]]:
    """The settings and directions in which nothing beyond the best trial has been tried."""
    leader, own = best(trials, name).settings, [t.settings for t in trials if t.method == name]
    return [
        (key, sign)
        for key in space
        for sign in (1, -1)
        if all(sign * other[key] <= sign * leader[key] for other in own)
        and _within(method, key, leader[key] * 2**sign) != leader[key]
    ]


def _next(method: Method, space: Space, trials: Sequence[TuningTrial], name: str) -> Candidate:
    leader, own = best(trials, name).settings, [t.settings for t in trials if t.method == name]
    # Of the edges, the least explored setting's come first, so that one cannot take every trial.
    edges = _edges(method, space, trials, name)
    edges.sort(key=lambda edge: len({other[edge[0]] for other in own}))
    moves = [*edges, *((key, sign) for key in space for sign in (1, -1))]
    for halvings in range(8):
        for key, sign in moves:
            step = (space[key][1] / space[key][0]) ** (1 / (_FIRST - 1) / 2**halvings)
            value = _within(method, key, _rounded(leader[key] * step**sign))
            near = [other[key] for other in own if other | {key: value} == leader | {key: value}]
            if not any(math.isclose(value, other, rel_tol=0.02) for other in near):
                return leader | {key: value}
    return leader


def _within(method: Method, key: str, value: float) -> float:
    (spec,) = (spec for spec in fields(method) if spec.name == key)
    low, high = spec.metadata.get("range", (0, math.inf))
    value = min(max(value, low), high)
    return round(value) if spec.type in _WHOLE else value


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
