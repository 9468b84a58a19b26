"""Tables, figures and intervals, in one style."""

from fedlib.report.figures import PALETTE, band, colour, panels, plain, use_style
from fedlib.report.intervals import interval
from fedlib.report.tables import published, setting

__all__ = [
    "PALETTE",
    "band",
    "colour",
    "interval",
    "panels",
    "plain",
    "published",
    "setting",
    "use_style",
]
