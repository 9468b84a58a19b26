"""The one style of every figure, and the forms in which a figure is kept."""

import base64
import html
import io
import zlib
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

# Okabe and Ito's palette, then part of Paul Tol's muted one: both made for colour-blind readers.
PALETTE = (
    *("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9"),
    *("#332288", "#999933", "#882255", "#44AA99", "#777777", "#000000"),
)
_BLUE, _RED, _GREEN, _ORANGE, _PINK, _SKY, _INDIGO, _OLIVE, _WINE, _TEAL, _GREY, _BLACK = PALETTE
_METHODS = {
    **{"DeDES": _RED, "CV": _BLUE, "DS": _GREEN, "RS": _ORANGE, "AS": _INDIGO, "LD": _PINK},
    **{"FedAvg": _GREY, "MeanAvg": _OLIVE, "Oracle": _BLACK, "DENSE": _TEAL},
    **{"Model Ensemble": _INDIGO, "Coverage": _WINE},
    **{"pFedLA": _RED, "HeurpFedLA": _ORANGE, "Local": _BLACK, "FedAvg-FT": _BLUE},
    **{"Per-FedAvg": _SKY, "pFedMe": _GREEN, "pFedHN": _PINK, "FedBN": _OLIVE},
    **{"FedRep": _INDIGO, "FedFomo": _TEAL, "pFedLA-Auto (ours)": _WINE},
    **{"Per-FedAvg (HF)": _SKY, "pFedLA (top-M)": _RED},
}


def colour(method: str) -> str:
    """A method's colour, the same in every figure."""
    return _METHODS.get(method) or PALETTE[zlib.crc32(str(method).encode()) % len(PALETTE)]


def use_style() -> None:
    """Set matplotlib's defaults for print."""
    mpl.rcParams.update(
        {
            "axes.prop_cycle": mpl.rcsetup.cycler(color=PALETTE),
            "axes.spines.right": False,
            "axes.spines.top": False,
            "axes.titlesize": 10,
            "figure.constrained_layout.use": True,
            "figure.dpi": 80,
            "figure.figsize": (6.4, 3.4),
            "font.size": 9,
            "grid.alpha": 0.3,
            "image.cmap": "viridis",
            "legend.fontsize": 8,
            "legend.frameon": False,
            "lines.linewidth": 1.5,
            "lines.markersize": 4,
            "pdf.fonttype": 42,
        }
    )


def plain(text: object) -> str:
    """Text that matplotlib will not read as mathematics."""
    return str(text).replace("$", r"\$")


def panels(n: int, columns: int = 4, **options: Any) -> tuple[Figure, list[Axes]]:
    """A figure of `n` panels, in rows of at most `columns`."""
    columns = min(n, columns)
    rows = -(-n // columns)
    options.setdefault("figsize", (max(5.0, 2.7 * columns), 0.4 + 2.5 * rows))
    fig, grid = plt.subplots(rows, columns, squeeze=False, **options)
    for spare in grid.flat[n:]:
        spare.remove()
    return fig, list(grid.flat[:n])


def band(
    ax: Axes,
    frame: pd.DataFrame,
    x: str,
    y: str = "value",
    label: str | None = None,
    color: str | None = None,
    **line: Any,
) -> None:
    """The mean of `y` against `x`, shaded from the lowest seed to the highest.

    With few seeds, 95% intervals would cover the whole panel. The tables give those.
    """
    points = frame.groupby(x)[y].agg(["mean", "min", "max"])
    color = color or _METHODS.get(label or "")
    (drawn,) = ax.plot(points["mean"], label=label and plain(label), color=color, **line)
    shade: dict[str, Any] = {"color": drawn.get_color(), "alpha": 0.08, "linewidth": 0}
    ax.fill_between(points.index, points["min"], points["max"], **shade)


@dataclass(frozen=True, repr=False)
class Picture:
    """A finished figure. In a notebook it shows as a small image above its caption."""

    png: bytes
    pdf: bytes
    caption: str

    @classmethod
    def of(cls, fig: Figure, caption: str) -> "Picture":
        png, pdf = io.BytesIO(), io.BytesIO()
        fig.savefig(png, format="png", dpi=150)
        fig.set_layout_engine("none")  # laid out once, for both files
        fig.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        plt.close(fig)
        return cls(png.getvalue(), pdf.getvalue(), caption)

    def __repr__(self) -> str:
        return self.caption

    def _ipython_display_(self) -> None:
        from IPython.display import display

        image, small = Image.open(io.BytesIO(self.png)).convert("RGB"), io.BytesIO()
        width = min(1000, image.width * 2 // 3)
        image.thumbnail((width, 10 * width), Image.Resampling.LANCZOS)
        image.quantize(256, Image.Quantize.FASTOCTREE).save(small, "png", optimize=True)
        encoded = base64.b64encode(small.getvalue()).decode()
        display({"image/png": encoded, "text/plain": "<figure>"}, raw=True)
        caption = f"<p><em>{html.escape(self.caption)}</em></p>"
        display({"text/html": caption, "text/plain": self.caption}, raw=True)
