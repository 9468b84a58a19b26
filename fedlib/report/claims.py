"""From a claim and a result table to an effect, its interval over paired seeds, and a verdict."""

import math
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, ScalarFormatter
from scipy import stats

from fedlib.errors import InputError, unknown
from fedlib.report.guide import Guide
from fedlib.report.intervals import half_width, interval
from fedlib.report.style import PALETTE, panels, plain
from fedlib.report.tables import SETTING, setting

FEWEST_SEEDS = 3
_MOST_SEEDS = 10_000
_LOOKS = {  # each verdict's colour and marker
    "holds": (PALETTE[0], "o"),
    "contradicted": (PALETTE[1], "X"),
    "undecided": ("#777", "s"),
}


@dataclass(frozen=True)
class Claim:
    """A sentence, and the statistic and margin that decide it.

    Attributes:
        effect: From the tidy `table` to one number per setting and seed; see `paired`.
        margin: The claim is that the effect lies above this, or under it if `below`.
        over: How a seed's settings are combined.
        exact: The effect is a count, on which seeds have no bearing.
        published: The paper's effect, if `effect` cannot read it off the paper's own `table`.
        family: Claims of one family, such as a paper's, are corrected for each other.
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
    family: str = ""


class _Pairs(pd.DataFrame):
    """Its KeyError holds the missing name, even if a list of names was asked for."""

    def __getitem__(self, names: Any) -> Any:
        if isinstance(names, list):
            for name in names:
                if name not in self.columns:
                    raise KeyError(name)
        return super().__getitem__(names)


def paired(
    table: pd.DataFrame, by: str = "method", metric: str = "accuracy_pct", **patterns: str
) -> pd.DataFrame:
    """A column for each value of `by` and a row for each setting and seed, so that rows are pairs.

    `patterns` keep the rows whose column matches a regular expression.
    """
    if by != "metric":
        table = table[table["metric"] == metric]
        if table.empty:
            raise KeyError(metric)
    for column, pattern in patterns.items():
        table = table[table[column].astype(str).str.contains(pattern)]
    keys = [name for name in (*SETTING, "seed") if name in table and name != by]
    return _Pairs(table.groupby([*keys, by], dropna=False)["value"].mean().unstack(by))


def gap(
    first: object, second: object, by: str = "method", metric: str = "accuracy_pct", **patterns: str
) -> Callable[[pd.DataFrame], pd.Series]:
    """The effect `first` minus `second`."""

    def effect(table: pd.DataFrame) -> pd.Series:
        pairs = paired(table, by, metric, **patterns)
        return pairs[first] - pairs[second]

    return effect


def gains(
    table: pd.DataFrame,
    methods: Iterable[str] | None = None,
    over: Iterable[str] | None = None,
    metric: str = "accuracy_pct",
) -> pd.DataFrame:
    """Each of `methods` minus each of `over`, on the same setting and seed. None means all."""
    if table.empty:
        return table
    keys = [name for name in (*SETTING, "seed") if name in table]
    rows = table.loc[table["metric"] == metric, [*keys, "method", "value"]]
    if rows.empty:
        raise unknown("metric", metric, table["metric"].unique())
    if rows.duplicated([*keys, "method"]).any():
        raise InputError("A method has several rows for one setting and seed. Keep one of them.")

    def chosen(names: Iterable[str] | None) -> pd.DataFrame:
        present = list(rows["method"].unique())
        if names is None:
            return rows
        names = [names] if isinstance(names, str) else list(names)
        for name in names:
            if name not in present:
                raise unknown("method", name, present)
        return rows[rows["method"].isin(names)]

    others = chosen(over).rename(columns={"method": "over", "value": "theirs"})
    pairs = chosen(methods).merge(others, on=keys).query("method != over")
    gain = pairs["value"] - pairs["theirs"]
    return pairs.assign(metric="gain_points", value=gain).drop(columns="theirs")


def verdict(low: float, high: float, margin: float = 0, below: bool = False) -> str:
    """A claim is decided only if its whole interval is on one side of the margin."""
    if high < margin:
        return "holds" if below else "contradicted"
    if low > margin:
        return "contradicted" if below else "holds"
    return "undecided"


def make_ledger(
    claims: Iterable[Claim], tables: Mapping[str, pd.DataFrame], guide: Guide
) -> pd.DataFrame:
    """A row for each claim. One whose table or method was left out of the run is "not run".

    A verdict stands only if it survives Benjamini and Hochberg's rule at 5% within its family.
    """
    rows = pd.DataFrame([_judge(claim, tables.get(claim.table), guide) for claim in claims])
    if rows.empty:
        return rows
    tested = rows.dropna(subset="p").groupby("family")["p"]
    rows["p_adjusted"] = tested.transform(stats.false_discovery_control)
    fallen = (rows["p_adjusted"] >= 0.05) & (rows["verdict"] != "undecided")
    rows.loc[fallen, ["verdict", "settings_agreeing"]] = "undecided", ""
    rows["negligible"] &= rows["verdict"] == "undecided"
    return rows.astype({"seeds_needed": "Int64"})


def _judge(claim: Claim, table: pd.DataFrame | None, guide: Guide) -> dict[str, Any]:
    theirs = guide.published(claim.table)
    effects, missing = _effects(claim, table)
    if missing is not None:
        _refuse_misspelling(claim, missing, pd.concat([table, theirs]), guide)
    by_seed = effects.groupby("seed")["effect"].agg(claim.over)
    effect, low, high = interval(by_seed)
    if claim.exact:
        low = high = effect
    enough = len(by_seed) >= FEWEST_SEEDS
    near_zero = low > -1 and high < 1
    if by_seed.empty:
        outcome = "not run"
    elif claim.exact or enough:
        outcome = verdict(low, high, claim.margin, claim.below)
    else:
        outcome = "undecided"
    negligible = claim.unit == "points" and enough and near_zero
    decided = outcome in ("holds", "contradicted") and not claim.exact
    unsettled = outcome == "undecided" and not negligible and not claim.exact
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
        "published": _published_effect(claim, theirs),
        "p": _p_value(by_seed - claim.margin) if enough and not claim.exact else math.nan,
        "p_adjusted": math.nan,
        "family": claim.family,
        "verdict": outcome,
        "settings_agreeing": _agreeing(claim, effects, outcome) if decided else "",
        "negligible": negligible,
        "seeds": len(by_seed),
        "seeds_needed": _seeds_needed(claim, by_seed) if unsettled else None,
        "table": claim.table,
        "setting": setting(effects) or "not run",
    }


def _refuse_misspelling(claim: Claim, name: Any, tables: pd.DataFrame, guide: Guide) -> None:
    """A name that our table lacks was either left out of this run, or is known nowhere."""
    cells = tables.drop(columns="value").to_numpy(object).ravel()
    known = dict.fromkeys([*cells, *guide.colours, *guide.optional])
    if name not in known:
        words = [word for word in known if isinstance(word, str)]
        raise unknown(f"name in claim {claim.id}:", name, words)


def _published_effect(claim: Claim, theirs: pd.DataFrame | None) -> Any:
    """The same statistic on the paper's own table, or else the value that the claim gives."""
    if theirs is None:
        return claim.published
    effects, _ = _effects(claim, theirs.assign(seed=0))
    return claim.published if effects.empty else effects["effect"].agg(claim.over)


def _p_value(excess: pd.Series) -> float:
    """The two-sided t-test that the interval stands for."""
    error = excess.sem()
    if error == 0:  # all seeds agree, so any excess at all is certain
        return 0.0 if excess.any() else 1.0
    return 2 * stats.t.sf(abs(excess.mean()) / error, len(excess) - 1)


def _agreeing(claim: Claim, effects: pd.DataFrame, outcome: str) -> str:
    """How many of the settings that were pooled reach that verdict alone."""
    keys = [name for name in SETTING if name in effects]
    settings = [rows for _, rows in effects.groupby(keys, dropna=False)] if keys else [effects]
    alone = []
    for rows in settings:
        _, low, high = interval(rows["effect"])
        alone.append(verdict(low, high, claim.margin, claim.below))
    return f"{alone.count(outcome)} of {len(alone)}"


def _seeds_needed(claim: Claim, by_seed: pd.Series) -> int | None:
    """How many seeds would decide it or show it negligible, if the mean and spread stayed."""
    effect = by_seed.mean()
    room = abs(effect - claim.margin)  # a narrower half-interval than this decides the claim
    if claim.unit == "points":
        room = max(room, 1 - abs(effect))  # or keeps it within one point of zero
    counts = np.arange(FEWEST_SEEDS, _MOST_SEEDS + 1)
    enough = counts[half_width(by_seed.std(), counts) < room]
    return int(enough[0]) if len(enough) else None


def _effects(claim: Claim, table: pd.DataFrame | None) -> tuple[pd.DataFrame, Any]:
    """The effect in each setting and seed; or no rows, and the name that the table lacks."""
    nothing = pd.DataFrame({"seed": [], "effect": []})
    if table is None:
        return nothing, None
    try:
        return claim.effect(table).dropna().rename("effect").reset_index(), None
    except KeyError as error:
        return nothing, error.args[0]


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
        if row.verdict == "not run":
            label += " (not run)"
        labels.append(plain(label))
    ax.set_yticks(rows.index, labels, fontsize=8, ha="left")
    for y in rows.index[::2]:
        ax.axhspan(y - 0.5, y + 0.5, color="#f4f4f4", zorder=0, linewidth=0)
    ax.set_ylim(max(1, len(rows)) - 0.5, -0.5)
    ax.spines["left"].set_visible(False)
