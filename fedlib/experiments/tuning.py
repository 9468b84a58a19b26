"""`fedlib tune`: a profile's methods, tuned on its own federations."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from fedlib.experiments.federations import History, PersonalJob
    from fedlib.experiments.profile import Profile
    from fedlib.experiments.search import TuningTrial

SCALES = ("few", "many", "heatmap")
_CHANGEABLE = (
    "partitions",
    "alpha",
    "dominance",
    "clients",
    "participation",
    "samples",
    "train",
    "model",
    "rounds",
    "epochs",
    "batch_size",
)


def _partitions(profile: Profile, scale_name: str) -> Sequence[str]:
    section = profile.personal
    if scale_name == "heatmap":
        return ["overlap"]
    return section.tuning.partitions or section.partitions_at(getattr(section, scale_name))


def _usual_methods(profile: Profile, scale_name: str) -> list[str]:
    section = profile.personal
    if scale_name == "heatmap":
        return ["pfedla"]
    swept = ["pfedla-topm"] if scale_name == "many" and section.M else []
    return [*section.methods_at(getattr(section, scale_name)), *swept]


def tune_scale(
    profile: Profile,
    scale_name: str,
    names: Sequence[str],
    compute: Callable[[list[PersonalJob]], list[History]],
    budget: int = 8,
) -> list[TuningTrial]:
    """Tune the named methods at one scale. The profile's stored choices play no part."""
    from fedlib.experiments.federations import federation_case, tuned_method
    from fedlib.experiments.search import tune_methods

    section = profile.personal
    scale = getattr(section, scale_name).model_copy(update={"tuned": {}})
    cases = [
        federation_case(profile, scale, dataset, partition, seed)
        for dataset in section.dataset or [profile.dataset]
        for partition in _partitions(profile, scale_name)
        for seed in section.tuning.seeds
    ]
    methods = {name: tuned_method(profile, scale, cases[0].dataset, name) for name in names}
    return tune_methods(methods, cases, compute, budget)


def _changed(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """The settings that differ, at any depth."""
    changed = {}
    for name, value in after.items():
        # An empty list means "as in the section", so the section's new value reaches it anyway.
        if value == before[name] or before[name] == []:
            continue
        difference = _changed(before[name], value) if isinstance(value, dict) else value
        if difference != {}:
            changed[name] = difference
    return changed


def _trial_rows(
    trials: Sequence[TuningTrial], names: Sequence[str], dataset: str, scale: str
) -> list[dict[str, Any]]:
    """The rows of the CSV file of trials, method by method."""
    from fedlib.experiments.search import best

    rows = []
    for trial in sorted(trials, key=lambda trial: names.index(trial.method)):
        rows.append(
            {
                "dataset": dataset,
                "scale": scale,
                "method": trial.method,
                "settings": " ".join(f"{key}={value:g}" for key, value in trial.settings.items()),
                "validation_pct": round(100 * trial.accuracy, 2),
                "diverged": trial.diverged,
                "chosen": trial is best(trials, trial.method),
            }
        )
    return rows


@click.command()
@click.option(
    "--profile", envvar="FEDLIB_PROFILE", default="quick", help="A name or file.  [default: quick]"
)
@click.option("--dataset", help="A dataset's name or .npz file, in place of the profile's.")
@click.option("--scale", "scales", multiple=True, type=click.Choice(SCALES), help="[default: all]")
@click.option(
    "--method",
    "methods",
    multiple=True,
    help="A name or file.py:Name. May be repeated.  [default: the profile's]",
)
@click.option(
    "--trials",
    "log",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write every trial to this CSV file.",
)
@click.option("--budget", default=8, show_default=True, help="Trials for each method.")
@click.option(
    "-p",
    "pairs",
    nargs=2,
    multiple=True,
    metavar="NAME VALUE",
    help=f"Change the federation: {', '.join(_CHANGEABLE)}.",
)
def tune(
    profile: str,
    dataset: str | None,
    scales: tuple[str, ...],
    methods: tuple[str, ...],
    log: Path | None,
    budget: int,
    pairs: Sequence[tuple[str, str]],
) -> None:
    """Choose the personalized methods' settings on validation data.

    Every method gets as many trials. The choices are printed as a profile, ready for --profile.
    """
    import pandas as pd
    import yaml

    from fedlib.data import load_dataset
    from fedlib.errors import InputError, unknown
    from fedlib.experiments.profile import load_profile, override
    from fedlib.experiments.search import best
    from fedlib.files import csv_text, write_text
    from fedlib.personal import make_method
    from fedlib.runs.compute import compute
    from fedlib.runs.parameters import parse_value
    from fedlib.runs.profile import NAMES

    changes = {name: parse_value(name, value) for name, value in pairs}
    for name in changes:
        if name not in _CHANGEABLE:
            raise unknown("parameter", name, _CHANGEABLE)
    given = override(load_profile(profile), ["personal"], {"dataset": dataset})
    source, *others = given.personal.dataset or [given.dataset]
    if others:
        raise InputError("The profile has several datasets. Tune one at a time, with --dataset.")
    plain = given.on(source)
    resolved = override(plain, ["personal"], changes)
    section = resolved.personal
    for name in methods:
        make_method(name)  # to refuse an unknown one before anything trains
    missing = [name for name in scales if getattr(section, name) is None]
    if missing:
        raise InputError(f"The profile has no {missing[0]!r} scale. Add it, or leave --scale out.")
    data = load_dataset(source).name
    scales = scales or tuple(name for name in SCALES if getattr(section, name))
    dealt = ", ".join(dict.fromkeys(p for scale in scales for p in _partitions(resolved, scale)))
    origin = f"Settings were tuned on validation data of {data}, dealt to clients as {dealt}."
    if load_dataset(source).client is not None and "natural" not in dealt:
        warnings.warn(
            f"Tuning deals {data} out anew, as {dealt}, and does not use its client ids. "
            "To use them, add -p partitions natural.",
            stacklevel=1,
        )

    before, after = plain.personal.model_dump(mode="json"), section.model_dump(mode="json")
    chosen = _changed(before, after)
    already_run = {*section.methods, *section.readings, "pfedla-topm"}
    if any(name not in already_run for name in methods):
        chosen["methods"] = list(dict.fromkeys([*section.methods, *methods]))
    rows = []
    for scale in scales:
        names = list(dict.fromkeys(methods or _usual_methods(resolved, scale)))
        trials = tune_scale(resolved, scale, names, lambda jobs: compute(jobs, "tuning")[0], budget)
        tuned = {name: best(trials, name).settings for name in names}
        chosen.setdefault(scale, {})["tuned"] = tuned
        rows += _trial_rows(trials, names, data, scale)
    # A relative `extends` would be read from wherever the output is saved.
    parent = resolved.name if resolved.name in NAMES else str(Path(profile).resolve())
    result = {"extends": parent, "personal": {"origin": origin, **chosen}}
    click.echo(yaml.safe_dump(result, sort_keys=False, default_flow_style=None), nl=False)
    if log:
        write_text(log, csv_text(pd.DataFrame(rows)))
