"""The plots that 0.1.0's notebooks import. Today's notebooks call seaborn themselves."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from torch import Tensor

from fedlib.experiments.federations.tidy import agreement
from fedlib.experiments.papers import GUIDE
from fedlib.oneshot import Selection
from fedlib.oneshot.filtering import passing
from fedlib.oneshot.timing import Timing
from fedlib.report import PALETTE, colour, palette, panels, plain

_ACCURACY = "Test accuracy (%)"
_SEEDS: dict[str, Any] = {"errorbar": ("pi", 100), "err_kws": {"alpha": 0.08, "linewidth": 0}}


def band(
    ax: Axes,
    frame: pd.DataFrame,
    x: str,
    y: str = "value",
    label: str | None = None,
    color: str | None = None,
    **line: Any,
) -> None:
    points = frame.groupby(x)[y].agg(["mean", "min", "max"])
    color = color or GUIDE.colours.get(label or "")
    (drawn,) = ax.plot(points["mean"], label=label and plain(label), color=color, **line)
    shade = {"color": drawn.get_color(), **_SEEDS["err_kws"]}
    ax.fill_between(points.index, points["min"], points["max"], **shade)


def _lines(tidy: pd.DataFrame, x: str, hue: str, apart: list[str], **look: Any) -> Any:
    titles = tidy[apart].astype(str).agg("\n".join, axis=1).map(plain)
    look |= {"col": "panel", "col_wrap": min(4, titles.nunique()), "kind": "line", **_SEEDS}
    look["palette"] = palette(tidy[hue]) if hue == "method" else None
    grid = sns.relplot(tidy.assign(panel=titles), x=x, y="value", hue=hue, height=3.2, **look)
    return grid.set_titles("{col_name}").set_ylabels(_ACCURACY)


def curves(tidy: pd.DataFrame, x: str) -> Figure:
    apart = [name for name in ("dataset", "model") if tidy[name].nunique() > 1]
    look = {"marker": "o", "facet_kws": {"sharey": False, "sharex": False}}
    return _lines(tidy, x, "method", [*apart, "partition"], **look).figure


def against_team_size(tidy: pd.DataFrame) -> Figure:
    return curves(tidy[~tidy["method"].str.contains("soft vote|AS, our")], "K")


def draw_curves(frame: pd.DataFrame) -> Figure:
    return _lines(frame, "round", "method", ["dataset"], marker=".", aspect=1.6).figure


def draw_self_weights(frame: pd.DataFrame) -> Figure:
    rated = frame.assign(rate=frame["hyper_lr"].map("hyper_lr = {:.3g}".format))
    grid = _lines(rated, "round", "layer", ["dataset", "method", "rate"])
    return grid.set_ylabels("Mean self-weight").figure


def by_partition(tidy: pd.DataFrame, column: str) -> Figure:
    look: dict[str, Any] = {"kind": "point", "linestyle": "none", "height": 2.7, "sharex": False}
    grid = sns.catplot(tidy, x="value", y=column, col="partition", errorbar=("pi", 100), **look)
    return grid.set_titles("{col_name}").set_xlabels(_ACCURACY).figure


def diversity(tidy: pd.DataFrame) -> Figure:
    teams = tidy.pivot_table("value", ["partition", "method", "seed"], "metric", sort=False)
    dots = teams.melt("accuracy_pct", ignore_index=False).reset_index()
    look = {"row": "metric", "col": "partition", "facet_kws": {"sharex": False, "sharey": False}}
    look |= {"hue": "method", "palette": palette(dots["method"])}
    grid = sns.relplot(dots, x="value", y="accuracy_pct", height=2.7, **look)
    return grid.set_titles("{col_name}: {row_name}").set_axis_labels("", _ACCURACY).figure


def draw_heatmaps(frame: pd.DataFrame) -> Figure:
    summary = agreement(frame).query("metric == 'rank_correlation'")
    rho = summary.groupby(["dataset", "layer"])["value"].mean()
    fig, axes = panels(len(rho) + frame["dataset"].nunique())
    free = iter(axes)
    for dataset, part in frame.groupby("dataset", sort=False):
        overlap = part.pivot_table("shared_classes", "client", "peer")
        sns.heatmap(overlap, cmap="Greys", ax=next(free)).set_title(plain(f"{dataset}: overlap"))
        for layer, cells in part.groupby("layer", sort=False):
            alpha = cells.pivot_table("value", "client", "peer")
            ax = sns.heatmap(alpha, cmap="viridis", norm=PowerNorm(0.5, 0, 1), ax=next(free))
            ax.set_title(f"{plain(layer)}, ρ = {rho[dataset, layer]:.2f}")
    return fig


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
    ax.set_title(plain(title), pad=12)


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


def shares(ax: Axes, true: Tensor, estimated: Tensor, title: str) -> pd.DataFrame:
    """A dot for each class of each model. Returns the plotted numbers."""
    models, classes = np.indices(true.shape).reshape(2, -1)
    points = pd.DataFrame({"upload": models, "class": classes})
    points = points.assign(true=true.flatten().numpy(), estimated=estimated.flatten().numpy())
    ax.axline((0, 0), slope=1, color="0.6", lw=1)
    x, y = points["true"], points["estimated"]
    ax.scatter(x, y, s=5, alpha=0.4, linewidths=0, color=colour("Coverage"), rasterized=True)
    ax.set(xlabel="True share", ylabel="Estimated share", title=plain(title))
    ax.label_outer()
    return points.astype({"estimated": float}).round(4)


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
