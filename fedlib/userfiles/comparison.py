"""Several methods on the same splits. Validation data chooses, and test data only reports."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedlib.files import csv_text
from fedlib.personal import Federation, Method
from fedlib.userfiles.training import Outcome, train

FILES = ("comparison.csv", "curves.csv", "curves.png")
_NAMED_CLIENTS = 12  # more would not fit the picture


@dataclass(frozen=True, eq=False)
class Comparison:
    """The winner, and what was measured of every method."""

    name: str
    winner: Outcome
    table: pd.DataFrame
    curves: pd.DataFrame
    diverged: dict[str, set[int]]


def compare(
    methods: Mapping[str, Method],
    alone: str,
    candidates: Sequence[str],
    federation: Federation,
    clients: Sequence[str],
    rounds: int,
    resume: bool,
) -> Comparison:
    """Train each method, and keep the candidate with the best mean validation accuracy.

    A tie goes to the lower validation loss. `alone` names the method that gains are measured from.
    """
    tables, curves, diverged = {}, [], {}
    best: tuple[tuple[float, float], str, Outcome] | None = None
    for name, method in methods.items():
        outcome = train(method, federation, rounds, validate=True, resume=resume)
        val, test = outcome.score("val"), outcome.score("test")
        tables[name] = pd.DataFrame(
            {
                "method": name,
                "client": clients,
                "n_val": val.count,
                "val_accuracy": val.accuracy,
                "n_test": test.count,
                "accuracy": test.accuracy,
            }
        )
        curves += [(name, *point) for point in outcome.curve]
        diverged[name] = outcome.diverged
        merit = (round(val.accuracy.mean(), 12), np.nan_to_num(-val.loss.mean(), nan=-np.inf))
        if name in candidates and (best is None or merit > best[0]):
            best = (merit, name, outcome)
        del outcome  # a method's state can fill half of the memory
    assert best is not None
    _, chosen, winner = best
    for name, table in tables.items():
        table["gain"] = table["accuracy"] - tables[alone]["accuracy"]
        table["chosen"] = name == chosen
    points = pd.DataFrame(curves, columns=["method", "round", "val_accuracy", "val_loss"])
    return Comparison(
        chosen, winner, pd.concat(tables.values(), ignore_index=True), points, diverged
    )


def report_files(table: pd.DataFrame, curves: pd.DataFrame) -> dict[str, bytes]:
    """The contents of `FILES`."""
    contents = csv_text(table).encode(), csv_text(curves).encode(), _picture(table, curves)
    return dict(zip(FILES, contents, strict=True))


def _picture(table: pd.DataFrame, curves: pd.DataFrame) -> bytes:
    import matplotlib
    import seaborn as sns
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    methods = table["method"].unique()
    palette = sns.color_palette("colorblind" if len(methods) <= 10 else "husl", len(methods))
    by_method = {"hue": "method", "palette": dict(zip(methods, palette, strict=True))}
    gains = table.assign(gain=100 * table["gain"])
    with matplotlib.rc_context({"text.parse_math": False}):  # clients' names are only text
        figure = Figure((11, 4.2), layout="constrained")
        left, right = figure.subplots(1, 2)
        sns.lineplot(curves, x="round", y="val_accuracy", marker=".", ax=left, **by_method)
        left.set(xlabel="Round", ylabel="Validation accuracy, mean of clients")
        left.set_title(f"Chosen on validation data: {table['method'][table['chosen']].iloc[0]}")
        left.xaxis.set_major_locator(MaxNLocator(integer=True))
        left.yaxis.set_major_formatter(PercentFormatter(1))
        left.legend(title=None)
        if table["client"].nunique() <= _NAMED_CLIENTS:
            sns.barplot(gains, x="gain", y="client", legend=False, ax=right, **by_method)
        else:
            sns.stripplot(
                gains, x="gain", y="method", jitter=False, alpha=0.3, ax=right, **by_method
            )
        right.axvline(0, color="black", linewidth=0.8)
        right.set(xlabel="Gain in test accuracy over training alone (points)", ylabel="")
        right.set_title("Did joining help each client?")
        figure.savefig(png := io.BytesIO(), format="png", dpi=150)
    return png.getvalue()
