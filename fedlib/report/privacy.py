"""The privacy notebook's picture."""

import pandas as pd
from matplotlib.axes import Axes


def trade_off(ax: Axes, tidy: pd.DataFrame, metric: str, title: str, nothing: float) -> None:
    """An attack's success against accuracy: a line per defence, from the undefended market on."""
    means = tidy.pivot_table("value", ["defence", "strength"], "metric", sort=False)
    means = means[["accuracy_pct", metric]]
    start = means.loc["none"]
    defended = means.drop("none").groupby("defence", sort=False)
    for (defence, part), marker in zip(defended, "osD^", strict=False):
        points = pd.concat([start, part.droplevel("defence").sort_index()])
        (line,) = ax.plot(*points.to_numpy().T, marker=marker, label=defence)
        strongest, end = f"{points.index[-1]:g}", points.iloc[-1]
        note = ax.annotate(strongest, end, (0, 5), textcoords="offset points", ha="center")
        note.set(fontsize=8, color=line.get_color())
    ax.plot(*start.to_numpy().T, "k*", markersize=11, label="no defence")
    ax.axhline(nothing, color="0.5", linestyle=":", linewidth=1)
    ax.set(xlabel="Ensemble test accuracy (%)", ylabel=title)
