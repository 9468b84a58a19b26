"""A picture of a sweep: each method's result against the parameter that varied."""

import math
from collections.abc import Mapping

import pandas as pd
import seaborn as sns
from pandas.api.types import is_bool_dtype, is_numeric_dtype

from fedlib.report.figures import Picture
from fedlib.report.style import BANDS, palette, plain
from fedlib.report.tables import SETTING, name_in_words

_MOST_PANELS = 24
_MOST_TICKS = 8
_LOGARITHMIC_FROM = 20  # the largest value over the smallest
_HOW_TO_READ = "Lines are means over seeds.\nBands run from the lowest seed to the highest."


def draw_sweep(
    gathered: pd.DataFrame, words: Mapping[str, str] | None = None
) -> dict[str, Picture]:
    """A picture for each table in sweep.csv whose first metric has one value a method and seed.

    `words` are the labels for columns and metrics whose own names would not do.
    """
    parameters = [name for name in gathered if name.startswith("param_") and name != "param_seeds"]
    varied = [name for name in parameters if gathered[name].nunique() > 1]
    if not varied:
        return {}
    numeric = [name for name in varied if is_numeric_dtype(gathered[name])]
    x = numeric[0] if numeric else varied[0]

    pictures = {}
    for id, rows in gathered.groupby("table", sort=False):
        rows = rows.dropna(axis=1, how="all")  # the columns of the other tables
        if not {"method", "metric", "seed", "value"} <= set(rows.columns):
            continue
        rows = rows[rows["metric"] == rows["metric"].iloc[0]]
        rows = rows.assign(value=pd.to_numeric(rows["value"], errors="coerce"))
        apart = _columns_for_panels(rows, x, varied)
        if rows.duplicated([x, *apart, "method", "seed"]).any():
            continue
        titles = _panel_titles(rows, apart, words or {})
        if titles.nunique() <= _MOST_PANELS:
            grid = _draw(rows, x, titles, words or {})
            pictures[str(id)] = Picture.of(grid, f"{id}. {_HOW_TO_READ}")
    return pictures


def _columns_for_panels(rows: pd.DataFrame, x: str, varied: list[str]) -> list[str]:
    """The other varied parameters, and any setting that would still differ within a point."""
    apart = [name for name in varied if name != x]
    for name in SETTING:
        if name in rows and rows.groupby([x, *apart])[name].nunique().max() > 1:
            apart.append(name)
    return apart


def _panel_titles(rows: pd.DataFrame, apart: list[str], words: Mapping[str, str]) -> pd.Series:
    """For each row, its panel's title, with a line for each of these columns."""
    titles = pd.Series("", rows.index, name="panel")
    for name in apart:
        values = rows[name].astype(str).str.removesuffix(".0")  # a CSV with gaps reads 5 as 5.0
        titles += f"{_label(name, words)}: " + values.map(plain) + "\n"
    return titles.str.rstrip()


def _label(name: str, words: Mapping[str, str]) -> str:
    """A column or metric in words, ready for matplotlib."""
    if name not in words:
        name = name.removeprefix("param_")
    return plain(name_in_words(name, words))


def _draw(rows: pd.DataFrame, x: str, titles: pd.Series, words: Mapping[str, str]) -> sns.FacetGrid:
    if is_bool_dtype(rows[x]):
        rows = rows.astype({x: str})
    grid = sns.relplot(
        rows,
        kind="line",
        x=x,
        y="value",
        hue="method",
        palette=palette(rows["method"]),
        style="method",  # dashes and markers let a line show through another
        markers=True,
        markersize=6,
        col=titles,
        col_wrap=min(4, titles.nunique()),
        height=3.2,
        **BANDS,
    )
    grid.set_titles("{col_name}")
    grid.set_axis_labels(_label(x, words), _label(rows["metric"].iloc[0], words))
    sns.move_legend(grid, "center left", bbox_to_anchor=(1, 0.5), title="Method")
    # A sweep keeps no captions, so the picture must explain itself.
    grid.figure.text(0.05, 0, _HOW_TO_READ, va="top", fontsize=8)
    if is_numeric_dtype(rows[x]):
        _mark_values(grid, sorted(rows[x].dropna().unique()))
    return grid


def _mark_values(grid: sns.FacetGrid, values: list[float]) -> None:
    """Put ticks only at values that were run, so that a count is never shown as a fraction."""
    if values[0] > 0 and values[-1] >= _LOGARITHMIC_FROM * values[0]:
        grid.set(xscale="log")
    ticks = values[:: math.ceil(len(values) / _MOST_TICKS)]
    for ax in grid.axes.flat:
        ax.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        ax.set_xticks([], minor=True)
