"""Several methods on the same splits. Validation data chooses, and test data only reports."""

import io
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import pandas as pd
from torch import Tensor

from fedlib.files import csv_text
from fedlib.personal import METHODS, Method
from fedlib.userfiles.personalizing.training import Outcome

FILES = ("comparison.csv", "curves.csv", "curves.png")
_NAMED_CLIENTS = 12  # more would not fit the picture


class Choice(NamedTuple):
    """The method that was kept and, if there were several, what was measured of each."""

    name: str
    outcome: Outcome
    table: pd.DataFrame | None = None
    curves: pd.DataFrame | None = None
    shared: Tensor | None = None  # FedAvg's model, which suits a client that took no part


def choose(
    methods: Mapping[str, Method],
    local: Method,
    trained: Callable[[str, Method], Outcome],
    clients: Sequence[str],
) -> Choice:
    """Train each method, and keep the one with the lowest mean validation loss.

    Gains are measured from training alone. If no method does so, `local` is added but cannot win.
    """
    if len(methods) == 1:
        [(name, method)] = methods.items()
        return Choice(name, trained(name, method))
    local_names = [name for name, method in methods.items() if type(method) is type(local)]
    alone = local_names[0] if local_names else "Local (yardstick)"
    to_train = dict(methods)
    to_train.setdefault(alone, local)
    tables, curves, best = {}, [], None
    shared, shared_loss = None, math.inf
    for name, method in to_train.items():
        outcome = trained(name, method)
        about = {"method": name, "client": clients, "rounds": outcome.progress.round}
        tables[name] = pd.DataFrame(about).join(outcome.scores)
        curves += [(name, *point) for point in outcome.curve]
        if type(method) is METHODS["fedavg"] and (shared is None or outcome.loss < shared_loss):
            shared, shared_loss = outcome.row(0).clone(), outcome.loss
        if name in methods and (best is None or outcome.loss < best.outcome.loss):
            best = Choice(name, outcome)
        del outcome  # a method's state can fill half of the memory
    assert best is not None
    for name, table in tables.items():
        table["gain"] = table["accuracy"] - tables[alone]["accuracy"]
        table["chosen"] = name == best.name
    points = pd.DataFrame(curves, columns=["method", "round", "val_accuracy", "val_loss"])
    return Choice(
        best.name, best.outcome, pd.concat(tables.values(), ignore_index=True), points, shared
    )


def report_files(table: pd.DataFrame, curves: pd.DataFrame) -> dict[str, bytes]:
    """The contents of `FILES`."""
    contents = csv_text(table).encode(), csv_text(curves).encode(), _picture(table, curves)
    return dict(zip(FILES, contents, strict=True))


def _picture(table: pd.DataFrame, curves: pd.DataFrame) -> bytes:
    import matplotlib
    import seaborn as sns
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    methods = table["method"].unique()
    palette = sns.color_palette("colorblind" if len(methods) <= 10 else "husl", len(methods))
    by_method = {"hue": "method", "palette": dict(zip(methods, palette, strict=True))}
    gains = table.assign(gain=100 * table["gain"])
    with matplotlib.rc_context({"text.parse_math": False}):  # clients' names are only text
        figure = Figure((11, 4.2), layout="constrained")
        left, right = figure.subplots(1, 2)
        sns.lineplot(curves, x="round", y="val_loss", ax=left, **by_method)
        kept = curves.merge(table.rename(columns={"rounds": "round"})[["method", "round"]])
        sns.scatterplot(kept, x="round", y="val_loss", legend=False, ax=left, **by_method)
        left.set(
            xlabel="Round (a dot marks the one kept)", ylabel="Validation loss, mean of clients"
        )
        left.set_title(f"Chosen on validation data: {table['method'][table['chosen']].iloc[0]}")
        left.xaxis.set_major_locator(MaxNLocator(integer=True))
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
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=150)
    return png.getvalue()
