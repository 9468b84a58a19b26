"""The one style of every figure."""

import colorsys
import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

# Okabe and Ito's palette, then part of Paul Tol's muted one: both made for colour-blind readers.
PALETTE = (
    "#0072B2",  # blue
    "#D55E00",  # vermilion
    "#009E73",  # green
    "#E69F00",  # orange
    "#CC79A7",  # pink
    "#56B4E9",  # sky blue
    "#332288",  # indigo
    "#999933",  # olive
    "#882255",  # wine
    "#44AA99",  # teal
    "#777777",  # grey
    "#000000",  # black
)
_SPARE = ("#A020F0", "#8B4513", "#66D000", "#FF1493")  # each far from all of the palette's
_GOLDEN_TURN = 0.382  # of the colour wheel: steps of this size keep the hues far apart
_colours: dict[str, str] = {}

# Seaborn's options for a mean with the range of the seeds, from the lowest to the highest.
# A confidence interval from only a few seeds would fill the panel.
_RANGE = ("pi", 100)
BANDS: dict[str, Any] = {"errorbar": _RANGE, "err_kws": {"alpha": 0.08, "linewidth": 0}}
DOTS: dict[str, Any] = {
    "kind": "point",
    "errorbar": _RANGE,
    "err_kws": {"linewidth": 1.2},
    "linestyle": "none",
    "markersize": 5,
    "height": 2.7,
    "sharex": False,
}


def use_style(colours: Mapping[str, str] | None = None) -> None:
    """Set matplotlib's defaults for print, and fix the colours of these methods."""
    _colours.update(colours or {})
    mpl.rc("axes", prop_cycle=mpl.rcsetup.cycler(color=PALETTE), titlesize=10)
    mpl.rc("axes.spines", right=False, top=False)
    mpl.rc("figure", dpi=80, figsize=(6.4, 3.4))
    mpl.rc("font", size=9)
    mpl.rc("legend", fontsize=8, frameon=False)
    mpl.rc("lines", linewidth=1.5, markersize=4)
    mpl.rc("pdf", fonttype=42)


def colour(method: str) -> str:
    """A method's colour, the same in every figure. A new method gets one that no other has."""
    if method not in _colours:
        taken = set(_colours.values())
        _colours[method] = next(spare for spare in _spare_colours() if spare not in taken)
    return _colours[method]


def _spare_colours() -> Iterator[str]:
    """A few chosen colours, and then hues from around the colour wheel without end."""
    yield from _SPARE
    for step in count():
        hue = _GOLDEN_TURN * step % 1
        yield to_hex(colorsys.hls_to_rgb(hue, 0.6, 0.8))


def palette(methods: Iterable[str]) -> dict[str, str]:
    """These methods' colours, as seaborn's `palette` takes them."""
    return {method: colour(method) for method in methods}


def plain(text: object) -> str:
    """Text that matplotlib will not read as mathematics."""
    return str(text).replace("$", r"\$")


def panels(n: int, columns: int = 4, **options: Any) -> tuple[Figure, list[Axes]]:
    """A figure of `n` panels, in rows of at most `columns`."""
    columns = min(n, columns)
    rows = math.ceil(n / columns)
    options.setdefault("figsize", (max(5.0, 2.7 * columns), 0.4 + 2.5 * rows))
    fig, grid = plt.subplots(rows, columns, squeeze=False, layout="constrained", **options)
    for spare in grid.flat[n:]:
        spare.remove()
    return fig, list(grid.flat[:n])
