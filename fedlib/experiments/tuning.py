"""Choosing the personalized methods' settings on validation data, with six trials for each."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from fedlib.experiments.federations import History, PersonalJob
    from fedlib.experiments.profile import Profile

SCALES = ("few", "many", "heatmap")
_RATE_FACTORS = (0.5, 2.0)
_LONG = 100  # rounds

Candidate = dict[str, float]  # values for some of a method's settings


@dataclass(frozen=True)
class TuningTrial:
    """One candidate's mean validation accuracy after the last round."""

    method: str
    settings: Candidate
    accuracy: float
    diverged: bool


def first_candidates(name: str, clients: int, rounds: int) -> list[Candidate]:
    """Four values of the setting that matters most to a method."""
    values: Sequence[float]
    pace = 0.2 if rounds >= _LONG else 1  # in a long run α has more steps in which to collapse
    match name:
        case "pfedla" | "heurpfedla":
            # The logits' gradient is proportional to α, which starts at 1 / clients.
            setting, values = "hyper_lr", [pace * clients * x for x in (0.03, 0.15, 0.75, 3.75)]
        case "pfedla-topm":
            setting, values = "hyper_lr", [pace * x for x in (0.3, 1.5, 7.5, 37.5)]
        case "fedavg-ft":
            setting, values = "finetune", (0.15, 0.3, 0.6, 1.0)
        case "per-fedavg" | "per-fedavg-hf":
            setting, values = "meta_lr", (0.03, 0.1, 0.2, 0.4)
        case "pfedme":
            setting, values = "personal_lr", (0.01, 0.02, 0.04, 0.08)
        case "pfedhn":
            setting, values = "hyper_lr", (0.001, 0.003, 0.01, 0.03)
        case _:
            setting, values = "lr", (0.01, 0.03, 0.1, 0.3)
    return [{setting: round(value, 6)} for value in values]


def best(trials: Sequence[TuningTrial], name: str) -> TuningTrial:
    """A method's most accurate trial, among those in which no client diverged if there are any."""
    return max((t for t in trials if t.method == name), key=lambda t: (not t.diverged, t.accuracy))


def _partitions(profile: Profile, scale_name: str) -> Sequence[str]:
    return ["overlap"] if scale_name == "heatmap" else profile.personal.tuning.partitions


def search(
    profile: Profile,
    scale_name: str,
    names: Sequence[str],
    compute: Callable[[list[PersonalJob]], list[History]],
) -> list[TuningTrial]:
    """Try each method's first candidates, then its best one at half and twice the clients' rate.

    The profile's stored choices play no part, and test data is never scored.
    """
    from fedlib.experiments.federations import PersonalJob, federation_case, tuned_method
    from fedlib.personal import summarise

    section = profile.personal
    scale = getattr(section, scale_name).model_copy(update={"tuned": {}})
    cases = [
        federation_case(profile, scale, dataset, partition, seed)
        for dataset in section.dataset or [profile.dataset]
        for partition in _partitions(profile, scale_name)
        for seed in section.tuning.seeds
    ]

    def jobs(name: str, settings: Candidate) -> list[PersonalJob]:
        return [
            PersonalJob(
                case, tuned_method(profile, scale, case.dataset, name, **settings), part="val"
            )
            for case in cases
        ]

    def attempt(candidates: list[tuple[str, Candidate]]) -> list[TuningTrial]:
        groups = [jobs(*candidate) for candidate in candidates]
        results = iter(compute([job for group in groups for job in group]))
        trials = []
        for candidate, group in zip(candidates, groups, strict=True):
            runs = [next(results) for _ in group]
            accuracy = fmean(summarise(run.correct[-1], run.count)["mean"] for run in runs)
            trials.append(TuningTrial(*candidate, accuracy, any(run.diverged for run in runs)))
        return trials

    rates = {name: {"lr": jobs(name, {})[0].method.lr} for name in names}
    first = {name: first_candidates(name, scale.clients, scale.rounds) for name in names}
    trials = attempt([(name, rates[name] | c) for name in names for c in first[name]])
    leaders = {name: best(trials, name).settings for name in names}
    return trials + attempt(
        [(n, s | {"lr": s["lr"] * x}) for n, s in leaders.items() for x in _RATE_FACTORS]
    )


@click.command()
@click.option(
    "--profile", envvar="FEDLIB_PROFILE", default="quick", help="A name or file.  [default: quick]"
)
@click.option("--dataset", help="A dataset's name or .npz file, in place of the profile's.")
@click.option("--scale", "scales", multiple=True, type=click.Choice(SCALES), help="[default: all]")
@click.option("--method", "methods", multiple=True, help="[default: the profile's]")
@click.option(
    "--trials",
    "log",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write every trial to this CSV file.",
)
def tune(
    profile: str,
    dataset: str | None,
    scales: tuple[str, ...],
    methods: tuple[str, ...],
    log: Path | None,
) -> None:
    """Choose the personalized methods' settings on validation data.

    Every method gets six trials. The choices are printed as a profile, ready for --profile.
    """
    import pandas as pd
    import yaml

    from fedlib.data import load_dataset
    from fedlib.errors import InputError
    from fedlib.experiments.profile import load_profile, override
    from fedlib.files import csv_text, write_text
    from fedlib.personal import make_method
    from fedlib.runs.compute import compute
    from fedlib.runs.profile import NAMES

    resolved = override(load_profile(profile), ["personal"], {"dataset": dataset})
    section = resolved.personal
    for name in methods:
        make_method(name)
    if missing := [name for name in scales if getattr(section, name) is None]:
        raise InputError(f"The profile has no {missing[0]!r} scale. Add it, or leave --scale out.")
    usual = {
        "few": section.methods,
        "many": section.methods + ("pfedla-topm",) * bool(section.M),
        "heatmap": ("pfedla",),
    }
    source, *others = section.dataset or [resolved.dataset]
    if others:
        raise InputError("The profile has several datasets. Tune one at a time, with --dataset.")
    data = load_dataset(source).name
    scales = scales or tuple(name for name in SCALES if getattr(section, name))
    dealt = ", ".join(dict.fromkeys(p for scale in scales for p in _partitions(resolved, scale)))
    origin = f"Settings were tuned on validation data of {data}, dealt to clients as {dealt}."
    if load_dataset(source).client is not None:
        warnings.warn(
            f"Tuning deals {data} out anew, as {dealt}, and does not use its client ids.",
            stacklevel=1,
        )

    chosen, rows = {}, []
    for scale in scales:
        names = list(dict.fromkeys(methods or usual[scale]))
        trials = search(resolved, scale, names, lambda jobs: compute(jobs, "tuning")[0])
        chosen[scale] = {"tuned": {name: best(trials, name).settings for name in names}}
        rows += [
            {"dataset": data, "scale": scale, "method": t.method}
            | {"settings": " ".join(f"{key}={value:g}" for key, value in t.settings.items())}
            | {"validation_pct": round(100 * t.accuracy, 2), "diverged": t.diverged}
            | {"chosen": t is best(trials, t.method)}
            for t in sorted(trials, key=lambda t: names.index(t.method))
        ]
    # A relative `extends` would be read from wherever the output is saved.
    parent = resolved.name if resolved.name in NAMES else str(Path(profile).resolve())
    result = {"extends": parent, "personal": {"origin": origin, **chosen}}
    click.echo(yaml.safe_dump(result, sort_keys=False, default_flow_style=None), nl=False)
    if log:
        write_text(log, csv_text(pd.DataFrame(rows)))
