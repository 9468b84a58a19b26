"""The ledger as a picture: a line for each check of a claim."""

import textwrap

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, ScalarFormatter

from fedlib.report.style import PALETTE, panels, plain

_LOOKS = {  # each verdict's colour and marker
    "holds": (PALETTE[0], "o"),
    "contradicted": (PALETTE[1], "X"),
    "undecided": ("#777", "s"),
}


def forest(rows: pd.DataFrame) -> Figure:
    """Every effect with its interval, margin and published effect, in a panel for each unit."""
    by_unit = [part for _, part in rows.groupby("unit", sort=False)] or [rows]
    heights = [max(1, len(part)) for part in by_unit]
    size = (10, 0.6 + 0.55 * len(by_unit) + 0.21 * len(rows))
    fig, axes = panels(len(by_unit), columns=1, figsize=size, height_ratios=heights)
    for ax, part in zip(axes, by_unit, strict=True):
        _draw_claims(ax, part.reset_index(drop=True))

    # The claims are aligned on their left, so they must start the widest one's width from the plot.
    labels = [label for ax in axes for label in ax.get_yticklabels()]
    pixels = max((label.get_window_extent().width for label in labels), default=0)
    for ax in axes:
        ax.tick_params(axis="y", length=0, pad=pixels * 72 / fig.dpi + 8)  # a pad is in 1/72 inch
    fig.legend(*axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=5)
    return fig


def _draw_claims(ax: Axes, rows: pd.DataFrame) -> None:
    """A line for each of these claims, which share their unit."""
    unit = next(iter(rows["unit"]), "points")
    if unit == "points":  # most of these are near zero, and a few are huge
        ax.set_xscale("symlog", linthresh=2, linscale=1.2)
        ticks = [-100, -10, -2, -1, 0, 1, 2, 10, 100]
        ax.xaxis.set_major_locator(FixedLocator(ticks))
        ax.xaxis.set_major_formatter(ScalarFormatter())
        ax.set_xlabel("Effect (percentage points; linear to ±2, then logarithmic)")
    else:
        ax.set_xlabel(plain(f"Effect ({unit})"))

    ax.axvline(0, color="#ccc", linewidth=0.8)
    for name, (color, marker) in _LOOKS.items():
        part = rows[rows["verdict"] == name]
        ax.hlines(part.index, part["low"], part["high"], color=color, linewidth=1.2)
        ax.plot(part["effect"], part.index, marker, color=color, markersize=5, label=name)
    ax.plot(rows["margin"], rows.index, "k|", markersize=9, label="margin")
    ax.plot(rows["published"], rows.index, "kD", fillstyle="none", markersize=5, label="published")

    labels = []
    for row in rows.itertuples():
        label = f"{row.id}  {textwrap.shorten(str(row.claim), 72)}"
        if getattr(row, "dataset", ""):
            label += f" ({row.dataset})"
        if row.verdict == "not run":
            label += " (not run)"
        labels.append(plain(label))
    ax.set_yticks(rows.index, labels, fontsize=8, ha="left")
    for y in rows.index[::2]:
        ax.axhspan(y - 0.5, y + 0.5, color="#f4f4f4", zorder=0, linewidth=0)
    ax.set_ylim(max(1, len(rows)) - 0.5, -0.5)
    ax.spines["left"].set_visible(False)
