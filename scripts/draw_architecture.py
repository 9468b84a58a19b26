"""Draw the picture in docs/architecture.md: python scripts/draw_architecture.py"""

from io import BytesIO
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch

from fedlib.files import write_together

PICTURE = Path(__file__).parents[1] / "docs" / "architecture.png"
INK = "#222222"
USERS, HARNESS, PAPERS, TRAINER, OUTSIDE = "#F6DCEA", "#DCEBF7", "#FCE7C8", "#D8F0E3", "#EEEEEE"


def box(ax: Axes, left: float, bottom: float, width: float, height: float, colour: str) -> None:
    shape = "round,pad=0,rounding_size=0.8"
    look = {"facecolor": colour, "edgecolor": "#888888", "linewidth": 0.8}
    ax.add_patch(FancyBboxPatch((left, bottom), width, height, boxstyle=shape, **look))


def part(
    ax: Axes,
    title: str,
    packages: dict[str, str],
    colour: str,
    left: float,
    bottom: float,
    width: float,
) -> None:
    """A coloured box, with a white one inside it for each package and its job."""
    box(ax, left, bottom, width, 15, colour)
    ax.text(left + 1.5, bottom + 12.6, title, weight="bold", size=12, va="center", color=INK)
    each = (width - 1.5) / len(packages)
    for place, (name, job) in enumerate(packages.items()):
        start = left + 1.5 + place * each
        box(ax, start, bottom + 1.2, each - 1.5, 9.2, "white")
        centred = {"x": start + (each - 1.5) / 2, "ha": "center", "va": "center", "color": INK}
        ax.text(y=bottom + 8.2, s=name, family="monospace", weight="bold", size=10, **centred)
        ax.text(y=bottom + 4.2, s=job, size=9.5, **centred)


def caller(ax: Axes, text: str, left: float, width: float) -> None:
    """A grey box at the top, for what a person runs."""
    box(ax, left, 67, width, 6, OUTSIDE)
    ax.text(left + width / 2, 70, text, ha="center", va="center", size=10.5, color=INK)


def arrow(ax: Axes, x: float, top: float, bottom: float, text: str) -> None:
    look = {"arrowstyle": "-|>", "color": INK, "shrinkA": 0, "shrinkB": 0}
    ax.annotate("", xy=(x, bottom), xytext=(x, top), arrowprops=look)
    ax.text(x + 1.2, (top + bottom) / 2, text, va="center", size=9.5, style="italic", color=INK)


def draw() -> Figure:
    figure = Figure(figsize=(9, 6.75), facecolor="white")
    ax = figure.add_axes((0, 0, 1, 1), xlim=(-1, 101), ylim=(-1, 74))
    ax.set_axis_off()

    caller(ax, "The notebooks, which hold the experiments", 0, 57)
    caller(ax, "fedlib select, personalize, predict", 60, 40)
    arrow(ax, 20, 67, 60, "list what to train")
    arrow(ax, 70, 67, 60, "name your files")

    harness = {
        "experiments": "each subject's\nsettings and jobs",
        "runs": "profiles, cache\nand workers",
        "report": "tables, figures\nand pages",
    }
    users = {
        "selecting": "a team from\nyour checkpoints",
        "personalizing": "a model for each\nof your clients",
    }
    part(ax, "The harness", harness, HARNESS, 0, 45, 57)
    part(ax, "Users' files", users, USERS, 60, 45, 40)
    arrow(ax, 20, 45, 37.5, "runs the methods on public data")
    arrow(ax, 70, 45, 37.5, "runs them on your files")

    papers = {
        "oneshot": "DeDES and its rivals:\npick a team, and vote",
        "personal": "pFedLA and its rivals:\na model for each client",
        "data": "datasets, dealt\nout to clients",
        "models": "the networks'\narchitectures",
    }
    part(ax, "The papers", papers, PAPERS, 0, 22.5, 100)
    arrow(ax, 20, 22.5, 15, "the methods ask for local training")

    trainer = {"cohort": "trains and tests many clients' models at once"}
    part(ax, "The trainer", trainer, TRAINER, 0, 0, 100)
    return figure


if __name__ == "__main__":
    png = BytesIO()
    draw().savefig(png, format="png", dpi=110)
    write_together([(PICTURE, png.getvalue())])
