"""Personalized runs as tidy frames, and their curves."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd
from matplotlib.figure import Figure

from fedlib.data import load_dataset
from fedlib.models import label
from fedlib.personal import summarise
from fedlib.report.figures import band, colour, panels, plain
from fedlib.report.tables import setting

if TYPE_CHECKING:
    from fedlib.experiments.federations import History, PersonalJob

    Results = Mapping[PersonalJob, History]

_AS_PUBLISHED = {"emnist-digits": "EMNIST"}
_STYLES: dict[str, dict[str, Any]] = {
    "pFedLA": {"linewidth": 2.4, "zorder": 3},
    "pFedLA-Auto (ours)": {"linewidth": 2.4, "linestyle": "--", "zorder": 3},
    "Per-FedAvg (HF)": {"linestyle": "--"},
    "FedBN": {"linestyle": "-."},  # without BatchNorm it lies exactly on FedAvg
    "Local": {"linestyle": ":"},
}


def describe(job: PersonalJob, *settings: str) -> dict[str, Any]:
    """The columns that say which run a row comes from, with any named settings of its method."""
    case = job.case
    return {
        "dataset": _AS_PUBLISHED.get(case.dataset) or load_dataset(case.dataset).name,
        "model": label(case.model),
        "partition": case.partition,
        "clients": case.clients,
        "participation": case.participation,
        **{name: getattr(job.method, name) for name in settings},
        "method": job.method.label,
        "seed": case.seed,
    }


def curves(results: Results) -> pd.DataFrame:
    """The clients' mean accuracy at each evaluated round."""
    return pd.DataFrame(
        describe(job)
        | {"round": number, "metric": "accuracy_pct"}
        | {"value": 100 * summarise(correct, history.count)["mean"]}
        for job, history in results.items()
        for number, correct in zip(history.rounds, history.correct, strict=True)
    )


def final(results: Results, *settings: str) -> pd.DataFrame:
    """The last round's accuracies, and the whole run's traffic in megabytes."""
    rows = []
    for job, history in results.items():
        accuracy = summarise(history.correct[-1], history.count)
        metrics = {
            "accuracy_pct": 100 * accuracy["mean"],
            "weighted_accuracy_pct": 100 * accuracy["weighted"],
            "worst_tenth_pct": 100 * accuracy["worst_tenth"],
            "down_mb": history.down / 1e6,
            "up_mb": history.up / 1e6,
        }
        if history.stored_correct is not None:
            stored = summarise(history.stored_correct, history.count)
            metrics["after_training_pct"] = 100 * stored["mean"]
        run = describe(job, *settings) | {"round": job.case.rounds}
        rows += [run | {"metric": name, "value": value} for name, value in metrics.items()]
    return pd.DataFrame(rows)


def remarks(results: Results) -> list[str]:
    """What the methods say about themselves, and each client whose training diverged."""
    lines = []
    for job, history in results.items():
        run = describe(job)
        if history.note:
            lines.append(f"{run['dataset']}: {history.note}")
        if history.diverged:
            clients = ", ".join(map(str, sorted({client for _, client in history.diverged})))
            lines.append(
                "{method} on {dataset}, {partition}, {clients} clients, seed {seed}: ".format(**run)
                + f"left out the diverged updates of clients {clients}."
            )
    return list(dict.fromkeys(lines))


def caption(text: str, results: Results) -> str:
    """The text, then the setting that these runs really used and any remarks."""
    frame = pd.DataFrame(map(describe, results))
    schedules = dict.fromkeys(
        f"{case.rounds} rounds of {case.epochs} epoch{'s' * (case.epochs > 1)} "
        f"with {case.participation:.0%} taking part"
        for case in (job.case for job in results)
    )
    return " ".join([text, f"{setting(frame)}; {' or '.join(schedules)}.", *remarks(results)])


def draw_curves(frame: pd.DataFrame) -> Figure:
    """Accuracy by round: a panel for each dataset, and a band over seeds for each method."""
    datasets = frame.groupby("dataset", sort=False)
    size = (7.2, 3.8) if len(datasets) == 1 else (10, 3.4 * -(-len(datasets) // 2))
    fig, axes = panels(len(datasets), columns=2, figsize=size)
    for ax, (dataset, panel) in zip(axes, datasets, strict=True):
        marker = "o" if panel["round"].nunique() == 1 else None
        for method, rows in panel.groupby("method", sort=False):
            style: dict[str, Any] = {"linewidth": 1.2, "marker": marker}
            style |= _STYLES.get(str(method), {})
            band(ax, rows, "round", label=str(method), color=colour(str(method)), **style)
        ax.set(title=plain(dataset), xlabel="Round", ylabel="Mean test accuracy (%)")
        ax.locator_params(axis="x", integer=True)
    fig.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
    return fig
