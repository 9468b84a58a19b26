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


def hypernetwork_parts(module: Hypernetwork, layers: Sequence[str]) -> pd.DataFrame:
    """The module's linear layers, with each head named after the layer that it weighs."""
    trunk = [part for part in module.trunk if isinstance(part, nn.Linear)]
    named: list[tuple[str, str, Any]] = [
        *(("trunk", str(number), part) for number, part in enumerate(trunk, start=1)),
        *(("head", name, part) for name, part in zip(layers, module.heads, strict=True)),
    ]
    return pd.DataFrame(
        {"part": kind, "name": name, "inputs": part.in_features, "outputs": part.out_features}
        | {"parameters": sum(parameter.numel() for parameter in part.parameters())}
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
        for label, image in dict(zip(labels.tolist(), images, strict=True)).items():
            if label < classes:
                pixels = image[: 3 if channels == 3 else 1].transpose(1, 2, 0)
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
