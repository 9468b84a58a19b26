"""The DeDES notebooks' pictures."""

from collections.abc import Mapping
from itertools import cycle, product

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from fedlib.oneshot import Selection
from fedlib.oneshot.filtering import passing
from fedlib.oneshot.timing import Timing
from fedlib.report import PALETTE, band, colour, panels, plain

_ACCURACY = "Test accuracy (%)"


def by_partition(tidy: pd.DataFrame, column: str) -> Figure:
    """A panel per partition, with a line for each value of a column: its seeds and their mean."""
    parts = tidy.groupby("partition", sort=False)
    names = list(tidy[column].unique())
    fig, axes = panels(len(parts), sharey=True)
    for ax, (partition, part) in zip(axes, parts, strict=True):
        for place, name in enumerate(names):
            values = part.loc[part[column] == name, "value"]
            shade = colour(name if column == "method" else "DeDES")
            ax.plot(values, [place] * len(values), "o-", color=shade, alpha=0.4, ms=3, lw=1)
            ax.plot(values.mean(), place, "o", color=shade, ms=6)
        ax.set_yticks(range(len(names)), names)
        ax.set(ylim=(len(names) - 0.5, -0.5), xlabel=_ACCURACY, title=partition)
    return fig


def curves(tidy: pd.DataFrame, x: str) -> Figure:
    """Each method's accuracy against a column, with a panel for each kind of market."""
    apart = [name for name in ("dataset", "model") if tidy[name].nunique() > 1]
    parts = tidy.groupby([*apart, "partition"], sort=False)
    fig, axes = panels(len(parts))
    for ax, (title, part) in zip(axes, parts, strict=True):
        for method, rows in part.groupby("method", sort=False):
            # Six bands would hide the curves.
            banded = method == "DeDES"
            shown = rows if banded else rows.groupby(x, as_index=False)["value"].mean()
            look: dict = {"marker": "o", "markersize": 3, "zorder": 3 if method == "DeDES" else 2}
            band(ax, shown, x, label=method, color=colour(method), **look)
        ax.set(xlabel=x, ylabel=_ACCURACY, title=plain("\n".join(title)))
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    _legend(fig, axes[0])
    return fig


def diversity(tidy: pd.DataFrame) -> Figure:
    """Accuracy against disagreement (top) and Cohen's kappa (bottom), for each partition."""
    teams = tidy.pivot_table("value", ["partition", "method", "seed"], "metric", sort=False)
    parts = teams.groupby("partition", sort=False)
    fig, axes = panels(2 * len(parts), columns=len(parts))
    measures = {"disagreement": "Disagreement", "kappa": "Cohen's kappa"}
    for ax, (measure, (partition, part)) in zip(axes, product(measures, parts), strict=True):
        for (method, rows), marker in zip(part.groupby("method", sort=False), cycle("os^vDP")):
            ax.plot(rows[measure], rows["accuracy_pct"], marker, color=colour(method), label=method)
        ax.set(xlabel=measures[measure], ylabel=_ACCURACY, title=partition)
    _legend(fig, axes[0])
    return fig


def _legend(fig: Figure, ax: Axes) -> None:
    fig.legend(*ax.get_legend_handles_labels(), loc="outside right center")


def score_box(ax: Axes, scores: np.ndarray, thresholds: Mapping[str, float], title: str) -> None:
    """Figure 1: the scores, each rule's threshold, and crosses for the first rule's rejects."""
    ax.boxplot(scores, positions=[0], widths=0.5, showfliers=False, medianprops={"color": "black"})
    beside = np.linspace(0.45, 1.15, len(scores))
    dropped = ~np.isin(np.arange(len(scores)), passing(scores, next(iter(thresholds.values()))))
    ax.plot(beside[~dropped], scores[~dropped], "o", ms=3, color="0.35", label="kept")
    ax.plot(beside[dropped], scores[dropped], "x", ms=5, color=PALETTE[0], label="dropped")
    for i, (rule, delta) in enumerate(thresholds.items()):
        ax.axhline(delta, color=PALETTE[i], ls=("-", "--")[i % 2], label=f"δ, {rule}'s rule")
    ax.set(xticks=[], xlim=(-0.4, 1.3), title=plain(title))


def stacking(ax: Axes, groups: pd.DataFrame) -> None:
    """Figure 2, from a row per architecture with its `models`, `values` and `reduced` width."""
    total, d = groups["models"].sum(), groups["reduced"].iloc[0]
    top = 0.0
    for i, (name, models, values) in enumerate(groups[["architecture", "models", "values"]].values):
        height, gap = models / total, 0.08 * (i - (len(groups) - 1) / 2)
        wide, narrow = (max(0.55, 1.5 * n / groups["values"].max()) for n in (values, d))
        blocks = [
            (0, gap, wide, f"{plain(name)}\n{models:,} × {values:,}"),
            (2.0, gap, narrow, f"{models:,} × {d:,}"),
            (3.5, 0, narrow, ""),
        ]
        for left, shift, width, text in blocks:
            ax.add_patch(Rectangle((left, top + shift), width, height, fc=PALETTE[i], alpha=0.4))
            ax.text(
                left + width / 2, top + shift + height / 2, text, ha="center", va="center", size=8
            )
        middle = top + height / 2
        for start, end in [((wide, gap), (2.0, gap)), ((2.0 + narrow, gap), (3.5, 0))]:
            head, tail = ((x, middle + shift) for x, shift in (end, start))
            ax.annotate("", head, tail, arrowprops={"arrowstyle": "->", "color": "0.3"})
        top += height
    for left, step in [(0, "Group"), (2.0, "Reduce"), (3.5, f"Stack: {total:,} × {d:,}")]:
        ax.text(left, -0.06 - 0.04 * len(groups), step, size=9)
    ax.set(xlim=(-0.05, 4.6), ylim=(1.05 + 0.04 * len(groups), -0.2 - 0.04 * len(groups)))
    ax.axis("off")


def label_mixes(ax: Axes, counts: np.ndarray, selection: Selection, title: str) -> None:
    """The kept clients' true class shares, a column each, grouped by cluster. ▼ marks the team."""
    order = selection.kept[np.argsort(selection.clusters[selection.kept], kind="stable")]
    shares = counts[order] / counts[order].sum(axis=1, keepdims=True)
    ax.imshow(shares.T, aspect="auto", cmap="Blues", vmin=0, vmax=0.5, interpolation="nearest")
    for edge in np.flatnonzero(np.diff(selection.clusters[order])):
        ax.axvline(edge + 0.5, color="black", lw=0.7)
    chosen = np.flatnonzero(np.isin(order, selection.team))
    above = ax.get_xaxis_transform()
    ax.plot(chosen, [1.04] * len(chosen), "v", ms=4, color="black", transform=above, clip_on=False)
    ax.set(xticks=[], xlabel="Clients, by cluster", ylabel="Class")
    ax.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
    ax.set_title(plain(title), pad=12)
    ax.grid(False)


def break_even(ax: Axes, timing: Timing, title: str) -> pd.DataFrame:
    """Total time against the number of test samples. Returns the plotted numbers."""
    samples = np.geomspace(1, 1e5, 26)
    totals = {"DeDES": timing.dedes, "AS": timing.everyone}
    curves = pd.DataFrame(
        {"samples": samples} | {m: list(map(f, samples)) for m, f in totals.items()}
    )
    for method in totals:
        ax.loglog(samples, curves[method], color=colour(method), label=method)
    if 1 <= timing.break_even <= samples[-1]:
        ax.axvline(
            timing.break_even, color="0.4", ls=":", label=f"break-even: {timing.break_even:,.0f}"
        )
    ax.set(xlabel="Test samples", ylabel="Seconds", title=plain(title))
    ax.legend()
    return curves.melt("samples", var_name="method", value_name="seconds")
