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
_HALVINGS = 8  # how many ever shorter steps are tried in search of a value that is new
_SAME = 0.02  # values that differ by less than this share count as one
_WHOLE = (int, int | None, "int", "int | None")  # a postponed annotation is a string

Candidate = dict[str, float]  # values for some of a method's settings
Space = Mapping[str, tuple[float, float]]
Move = tuple[str, int]  # a setting, and a direction: 1 is up and -1 is down


@dataclass(frozen=True)
class TuningTrial:
    """One candidate's mean validation accuracy after the last round."""

    method: str
    settings: Candidate
    accuracy: float
    diverged: bool


def best(trials: Sequence[TuningTrial], name: str) -> TuningTrial:
    """A method's most accurate trial, among those in which no client diverged if there are any."""
    own = [trial for trial in trials if trial.method == name]
    return max(own, key=lambda trial: (not trial.diverged, trial.accuracy))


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
    clients, rounds = cases[0].clients, cases[0].rounds
    spaces = {name: method.search_space(clients, rounds) for name, method in methods.items()}

    def attempt(candidates: list[tuple[str, Candidate]]) -> list[TuningTrial]:
        tried = [replace(methods[name], **settings) for name, settings in candidates]  # type: ignore[arg-type]
        jobs = [PersonalJob(case, method, part="val") for method in tried for case in cases]
        results = iter(compute(jobs))
        trials = []
        for name, settings in candidates:
            runs = [next(results) for _ in cases]
            accuracy = fmean(summarise(run.correct[-1], run.count)["mean"] for run in runs)
            diverged = any(run.diverged for run in runs)
            trials.append(TuningTrial(name, settings, accuracy, diverged))
        return trials

    first = min(_FIRST, budget)
    candidates = []
    for name, method in methods.items():
        candidates += [(name, settings) for settings in spread(method, spaces[name], first)]
    trials = attempt(candidates)
    for _ in range(budget - first):
        candidates = [(name, _next(methods[name], spaces[name], trials, name)) for name in methods]
        trials += attempt(candidates)
    for name, method in methods.items():
        if best(trials, name).diverged:
            raise InputError(
                f"Every trial of {name} diverged, so there are no settings to choose. Lower the "
                "ranges in its `search`, or look for extreme values in the data."
            )
        edges = _edges(method, spaces[name], trials, name)
        if budget >= BUDGET and edges:
            setting, _ = edges[0]
            warnings.warn(
                f"{name}'s best {setting} is at the edge of those tried. Raise the budget.",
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
        # Each stand-in has another rate, only so that it counts as another job.
        later = [first[0] | {"lr": first[0]["lr"] / (2 + i)} for i in range(budget - _FIRST)]
        tried += [replace(method, **settings) for settings in first + later]  # type: ignore[arg-type]
    return [PersonalJob(case, method, part="val") for method in tried for case in cases]


def spread(method: Method, space: Space, trials: int = _FIRST) -> list[Candidate]:
    """Candidates that span the first range geometrically, with the other settings as they are."""
    start = {}
    for name, (low, high) in space.items():
        # A setting that is unset or zero starts in the geometric middle of its range.
        start[name] = getattr(method, name) or math.sqrt(low * high)
    first = next(iter(space))
    low, high = space[first]
    values = np.geomspace(low, high, trials)
    return [start | {first: _within(method, first, _rounded(value))} for value in values]


def _moves(space: Space) -> list[Move]:
    return [(key, direction) for key in space for direction in (1, -1)]


def _edges(method: Method, space: Space, trials: Sequence[TuningTrial], name: str) -> list[Move]:
    """The settings and directions in which nothing beyond the best trial has been tried."""
    leader = best(trials, name).settings
    tried = [trial.settings for trial in trials if trial.method == name]
    edges = []
    for key, direction in _moves(space):
        values = [settings[key] for settings in tried]
        furthest = max(values) if direction == 1 else min(values)
        has_room = _within(method, key, leader[key] * 2**direction) != leader[key]
        if leader[key] == furthest and has_room:
            edges.append((key, direction))
    return edges


def _next(method: Method, space: Space, trials: Sequence[TuningTrial], name: str) -> Candidate:
    """The best trial's settings, with one of them moved by the longest step that is still new."""
    leader = best(trials, name).settings
    tried = [trial.settings for trial in trials if trial.method == name]

    def values_tried(move: Move) -> int:
        key, _ = move
        return len({settings[key] for settings in tried})

    def is_new(key: str, value: float) -> bool:
        for settings in tried:
            same_elsewhere = all(
                settings[other] == leader[other] for other in leader if other != key
            )
            if same_elsewhere and math.isclose(value, settings[key], rel_tol=_SAME):
                return False
        return True

    # Of the edges, the least explored setting's come first, so that one cannot take every trial.
    edges = sorted(_edges(method, space, trials, name), key=values_tried)
    for halvings in range(_HALVINGS):
        for key, direction in edges + _moves(space):
            low, high = space[key]
            # The longest step is the ratio between two neighbours among the first trials.
            step = (high / low) ** (1 / (_FIRST - 1) / 2**halvings)
            value = _within(method, key, _rounded(leader[key] * step**direction))
            if is_new(key, value):
                return leader | {key: value}
    return leader


def _within(method: Method, key: str, value: float) -> float:
    """The nearest value that the method's setting can take."""
    spec = next(spec for spec in fields(method) if spec.name == key)
    low, high = spec.metadata.get("range", (0, math.inf))
    value = min(max(value, low), high)
    return round(value) if spec.type in _WHOLE else value


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
