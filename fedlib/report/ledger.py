"""From a claim and a result table to an effect, its interval over paired seeds, and a verdict."""

import math
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

from fedlib.report.figures import PALETTE, plain
from fedlib.report.intervals import interval
from fedlib.report.tables import published, published_ids, setting

FEWEST_SEEDS = 3
_PAIRING = ("dataset", "model", "partition", "clients", "m", "K", "seed")
_LOOKS = {"holds": (PALETTE[0], "o"), "contradicted": (PALETTE[1], "X"), "undecided": ("#777", "s")}


@dataclass(frozen=True)
class Claim:
    """A sentence, and the statistic and margin that decide it.

    Attributes:
        effect: From the tidy `table` to one number per setting and seed; see `compare`.
        margin: The claim is that the effect lies above this, or under it if `below`.
        over: How a seed's settings are combined.
        exact: The effect is a count, on which seeds have no bearing.
        published: The paper's effect, if `effect` cannot read it off the paper's own `table`.
    """

    id: str
    text: str
    source: str
    table: str
    effect: Callable[[pd.DataFrame], pd.Series]
    margin: float = 0
    below: bool = False
    unit: str = "points"
    over: str = "mean"
    exact: bool = False
    published: float = math.nan


def compare(
    table: pd.DataFrame, by: str = "method", metric: str = "accuracy_pct", **patterns: str
) -> pd.DataFrame:
    """A column for each value of `by` and a row for each setting and seed, so that rows are pairs.

    `patterns` keep the rows whose column matches a regular expression.
    """
    if by != "metric":
        table = table[table["metric"] == metric]
    for column, pattern in patterns.items():
        table = table[table[column].astype(str).str.contains(pattern)]
    keys = [name for name in _PAIRING if name in table and name != by]
    return table.groupby([*keys, by], dropna=False)["value"].mean().unstack(by)


def gap(
    first: object, second: object, by: str = "method", metric: str = "accuracy_pct", **patterns: str
) -> Callable[[pd.DataFrame], pd.Series]:
    """The effect `first` minus `second`."""

    def effect(table: pd.DataFrame) -> pd.Series:
        pairs = compare(table, by, metric, **patterns)
        return pairs[first] - pairs[second]

    return effect


def verdict(low: float, high: float, margin: float = 0, below: bool = False) -> str:
    """A claim is decided only if its whole interval is on one side of the margin."""
    if low > margin or high < margin:
        return "holds" if (high < margin) == below else "contradicted"
    return "undecided"


def ledger(claims: Iterable[Claim], tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """A row for each claim."""
    return pd.DataFrame([_judge(claim, tables.get(claim.table)) for claim in claims])


def _judge(claim: Claim, table: pd.DataFrame | None) -> dict[str, Any]:
    effects = _effects(claim, table)
    by_seed = effects.groupby("seed")["effect"].agg(claim.over)
    effect, low, high = interval(by_seed)
    if claim.exact:
        low = high = effect
    enough = claim.exact or len(by_seed) >= FEWEST_SEEDS
    theirs = published(claim.table).assign(seed=0) if claim.table in published_ids() else None
    printed = _effects(claim, theirs)["effect"]
    return {
        "id": claim.id,
        "claim": claim.text,
        "source": claim.source,
        "needs": f"{'<' if claim.below else '>'} {claim.margin:g}",
        "margin": claim.margin,
        "unit": claim.unit,
        "effect": effect,
        "low": low,
        "high": high,
        "published": printed.agg(claim.over) if len(printed) else claim.published,
        "verdict": verdict(low, high, claim.margin, claim.below) if enough else "undecided",
        "seeds": len(by_seed),
        "table": claim.table,
        "setting": setting(effects) or "not run",
    }


def _effects(claim: Claim, table: pd.DataFrame | None) -> pd.DataFrame:
    """Empty if the table, or a method that the claim names, was not run."""
    try:
        if table is not None:
            return claim.effect(table).dropna().rename("effect").reset_index()
    except KeyError:
        pass
    return pd.DataFrame({"seed": [], "effect": []})


def forest(rows: pd.DataFrame) -> Figure:
    """Every effect with its interval, its margin and the published effect."""
    fig, ax = plt.subplots(figsize=(10, 1.2 + 0.21 * len(rows)))
    rows = rows.reset_index(drop=True)
    ax.set_xscale("symlog", linthresh=2, linscale=1.2)
    ax.axvline(0, color="#ccc", linewidth=0.8)
    for name, part in rows.groupby("verdict"):
        color, marker = _LOOKS[str(name)]
        ax.hlines(part.index, part["low"], part["high"], color=color, linewidth=1.2)
        ax.plot(part["effect"], part.index, marker, color=color, markersize=5, label=name)
    ax.plot(rows["margin"], rows.index, "|", color="black", markersize=9, label="margin")
    hollow: Any = {"markerfacecolor": "none", "color": "black", "markersize": 5}
    ax.plot(rows["published"], rows.index, "D", label="published", **hollow)
    labels = [
        f"{row.id}  {textwrap.shorten(str(row.claim), 72)}"
        + ("" if row.unit == "points" else f" [{row.unit}]")
        for row in rows.itertuples()
    ]
    ax.set_yticks(rows.index, map(plain, labels), fontsize=8, ha="left")
    ax.tick_params(axis="y", length=0, pad=330)
    for y in rows.index[::2]:
        ax.axhspan(y - 0.5, y + 0.5, color="#f4f4f4", zorder=0, linewidth=0)
    limits = ax.get_xlim()
    ticks = [sign * size for size in (1, 10, 100, 1000) for sign in (-1, 1)] + [0]
    ax.set_xticks(ticks, [f"{tick:g}".replace("-", "−") for tick in ticks])
    ax.set(xlim=limits, ylim=(len(rows) - 0.5, -0.5))
    ax.set_xlabel("Effect, in points unless marked (linear to ±2, then logarithmic)")
    ax.spines["left"].set_visible(False)
    fig.legend(loc="outside upper right", ncols=5)
    return fig
