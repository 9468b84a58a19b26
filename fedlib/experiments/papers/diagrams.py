"""The three pictures that are drawings, not plots of a table."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import nn

from fedlib.data import Dataset
from fedlib.personal import Hypernetwork
from fedlib.report import PALETTE, panels, plain

_CLASSES = 10


def draw_stacking(ax: Axes, groups: pd.DataFrame) -> None:
    """DeDES's Figure 2, from each architecture's `models`, `values` and `reduced` width."""
    total, reduced = groups["models"].sum(), groups["reduced"].iloc[0]
    grouped_at, reduced_at, stacked_at = 0.0, 2.0, 3.5  # the left edges of the three steps

    def width_of(values: int) -> float:
        return max(0.55, 1.5 * values / groups["values"].max())  # never too narrow for its text

    def block(left: float, top: float, width: float, height: float, colour: str, text: str) -> None:
        ax.add_patch(Rectangle((left, top), width, height, fc=colour, alpha=0.4))
        ax.text(left + width / 2, top + height / 2, text, ha="center", va="center", size=8)

    def arrow(tail: tuple[float, float], head: tuple[float, float]) -> None:
        ax.annotate("", head, tail, arrowprops={"arrowstyle": "->", "color": "0.3"})

    top = 0.0
    for i, (name, models, values) in enumerate(groups[["architecture", "models", "values"]].values):
        height = models / total
        gap = 0.08 * (i - (len(groups) - 1) / 2)  # the groups lie apart until they are stacked
        wide, narrow = width_of(values), width_of(reduced)
        text = f"{plain(name)}\n{models:,} × {values:,}"
        block(grouped_at, top + gap, wide, height, PALETTE[i], text)
        block(reduced_at, top + gap, narrow, height, PALETTE[i], f"{models:,} × {reduced:,}")
        block(stacked_at, top, narrow, height, PALETTE[i], "")
        middle = top + height / 2
        arrow((grouped_at + wide, middle + gap), (reduced_at, middle + gap))
        arrow((reduced_at + narrow, middle + gap), (stacked_at, middle))
        top += height
    stack = f"Stack: {total:,} × {reduced:,}"
    for left, step in [(grouped_at, "Group"), (reduced_at, "Reduce"), (stacked_at, stack)]:
        ax.text(left, -0.06 - 0.04 * len(groups), step, size=9)
    ax.set(xlim=(-0.05, 4.6), ylim=(1.05 + 0.04 * len(groups), -0.2 - 0.04 * len(groups)))
    ax.axis("off")


def hypernetwork_parts(module: Hypernetwork, layers: Sequence[str]) -> pd.DataFrame:
    """The module's linear layers, with each head named after the layer that it weighs."""
    trunk = [part for part in module.trunk if isinstance(part, nn.Linear)]
    named: list[tuple[str, str, Any]] = []
    for number, linear in enumerate(trunk, start=1):
        named.append(("trunk", str(number), linear))
    for name, head in zip(layers, module.heads, strict=True):
        named.append(("head", name, head))
    return pd.DataFrame(
        {
            "part": kind,
            "name": name,
            "inputs": part.in_features,
            "outputs": part.out_features,
            "parameters": sum(parameter.numel() for parameter in part.parameters()),
        }
        for kind, name, part in named
    )


def draw_hypernetwork(ax: Axes, frame: pd.DataFrame) -> None:
    """pFedLA's Figure 1, from the frame that `hypernetwork_parts` gives."""
    trunk, heads = (frame[frame["part"] == kind] for kind in ("trunk", "head"))
    half = 0.38

    def box(x: float, y: float, text: str, colour: str, source: tuple[float, float] | None) -> None:
        height = 0.8 if "\n" not in text else 1.5
        outline = [x - half, x + half], y - height / 2, y + height / 2
        ax.fill_between(*outline, facecolor=colour + "30", edgecolor=colour)
        ax.text(x, y, text, ha="center", va="center", fontsize=8)
        if source:
            arrow = {"arrowstyle": "->", "color": "0.3", "shrinkA": 0, "shrinkB": 0}
            ax.annotate("", (x - half, y), (source[0] + half, source[1]), arrowprops=arrow)

    box(0, 0, f"Embedding $v_i$\n{trunk['inputs'].iloc[0]}", PALETTE[3], None)
    for at, row in enumerate(trunk.itertuples(), start=1):
        box(at, 0, f"Linear, ReLU\n{row.inputs} → {row.outputs}", PALETTE[0], (at - 1, 0))
    x, top = len(trunk) + 1.3, (len(heads) - 1) / 2
    for down, row in enumerate(heads.itertuples()):
        y = top - down
        box(x, y, f"{row.inputs} → {row.outputs}", PALETTE[2], (len(trunk), 0))
        box(x + 1, y, rf"$\alpha$ of {plain(row.name)}", PALETTE[1], (x, y))
    for centre, title in ((x, "A head per layer"), (x + 1, "Softmax")):
        ax.text(centre, top + 0.7, title, ha="center", fontsize=8)
    ax.set(xlim=(-0.5, x + 1.5), ylim=(-top - 0.8, top + 1.2))
    ax.axis("off")


def draw_gallery(
    data: Dataset, synthetic: Mapping[str, tuple[np.ndarray, np.ndarray]]
) -> tuple[Figure, pd.DataFrame]:
    """A column per class: a real image, then the last of each named set of images and labels.

    Also returns each image's mean pixel, which stands for the plotted numbers.
    """
    classes = min(_CLASSES, data.classes)
    firsts = np.unique(data.y, return_index=True)[1][:classes]
    real = data.images(firsts).numpy() * data.std[:, None, None] + data.mean[:, None, None]
    rows = {"real": (real, data.y[firsts]), **synthetic}
    channels, height, width = data.shape
    sheet = np.ones((len(rows), height + 1, classes, width + 1, 3))
    plotted = []
    for row, (name, (images, labels)) in enumerate(rows.items()):
        last_of_class = dict(zip(labels.tolist(), images, strict=True))
        for label, image in last_of_class.items():
            if label < classes:
                shown = image if channels == 3 else image[:1]  # in colour, or one channel in grey
                pixels = shown.transpose(1, 2, 0)
                sheet[row, :height, label, :width] = pixels.clip(0, 1)
                plotted.append({"images": name, "class": label, "mean_pixel": image.mean()})
    fig, (ax,) = panels(1, figsize=(1.2 + 0.7 * classes, 0.4 + 0.7 * len(rows)))
    picture = sheet.reshape(len(rows) * (height + 1), -1, 3)
    edges = (-0.5, classes - 0.5, len(rows) - 0.5, -0.5)
    ax.imshow(picture, extent=edges, interpolation="nearest")
    ax.set_xticks(range(classes), map(plain, data.class_names[:classes]), fontsize=7)
    ax.set_yticks(range(len(rows)), map(plain, rows))
    ax.tick_params(length=0, labeltop=True, labelbottom=False)
    ax.spines[:].set_visible(False)
    return fig, pd.DataFrame(plotted).sort_values("class", kind="stable")
