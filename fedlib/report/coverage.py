"""The coverage notebook's pictures."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from fedlib.report import colour, panels, plain

# A method's colour says whose team it is, and its line whose vote.
_CURVES = {
    "Coverage, true counts": ("Coverage", ":", "^"),
    "Coverage": ("Coverage", "-", "o"),
    "Our team, DeDES vote": ("Coverage", "--", "x"),
    "DeDES team, our vote": ("DeDES", "--", "+"),
    "DeDES": ("DeDES", "-", "s"),
    "AS": ("AS", "-", ""),
}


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


def against_team_size(tidy: pd.DataFrame) -> Figure:
    """The main methods' mean accuracy against K. Shading spans the seeds of the two chief ones."""
    parts = tidy.groupby("partition", sort=False)
    fig, axes = panels(len(parts), figsize=(max(6.0, 2.7 * len(parts)), 3.3))
    for ax, (partition, part) in zip(axes, parts, strict=True):
        for method, (team, line, marker) in _CURVES.items():
            seeds = part[part["method"] == method].groupby("K")["value"]
            name = {"Coverage": "Coverage (ours)", "AS": "AS (all m)"}.get(method, method)
            ax.plot(seeds.mean(), label=name, color=colour(team), linestyle=line, marker=marker)
            if method in ("Coverage", "DeDES"):  # six overlapping bands would hide the curves
                low, high = seeds.min(), seeds.max()
                ax.fill_between(low.index, low, high, color=colour(team), alpha=0.12, linewidth=0)
        sizes = part["K"].unique()
        ax.set(xscale="log", xlabel="K", title=plain(partition))
        ax.set_xticks(sizes, map(str, sizes))
        ax.minorticks_off()
    axes[0].set_ylabel("Test accuracy (%)")
    fig.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return fig
