"""From a claim and a result table to an effect, its interval over paired seeds, and a verdict."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from fedlib.errors import InputError, unknown
from fedlib.report.guide import Guide
from fedlib.report.intervals import half_width, interval
from fedlib.report.tables import SETTING, setting

FEWEST_SEEDS = 3
_MOST_SEEDS = 10_000
_ROUNDING = 1e-7  # a saved table keeps ten digits, so a smaller effect than this is really a tie
_VERDICTS = ("holds", "contradicted", "undecided")
_BY_SETTING = ("effect", "low", "high", "published", "unit", "seeds", "verdict")


@dataclass(frozen=True)
class Claim:
    """A sentence, and the statistic and margin that decide it.

    Attributes:
        effect: From the tidy `table` to one number per setting and seed; see `paired`.
        margin: The claim is that the effect lies above this, or under it if `below`.
        over: How a seed's settings are combined.
        exact: The effect is a count, on which seeds have no bearing.
        published: The paper's table, if its id is not `table`; or the paper's effect itself.
        family: Claims of one family, such as a paper's, are corrected for each other.
        by_dataset: Judge it apart on each dataset, if such claims have results on several.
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
    published: pd.DataFrame | float | None = None
    family: str = ""
    by_dataset: bool = False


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
    compared = [
        (claim, _compared_effects(claim, tables.get(claim.table), guide)) for claim in claims
    ]
    datasets = set()
    for claim, effects in compared:
        if claim.by_dataset:
            datasets.update(effects.get("dataset", ()))
    checks = []
    for claim, effects in compared:
        names_its_datasets = "dataset" in effects and not effects.empty
        if claim.by_dataset and len(datasets) > 1 and names_its_datasets:
            for dataset, own in effects.groupby("dataset"):
                checks.append(_judge(claim, own) | {"dataset": dataset})
        else:
            checks.append(_judge(claim, effects) | {"dataset": ""})
    rows = pd.DataFrame(checks)
    if rows.empty:
        return rows
    # Timings differ from run to run, and must not move the other claims' verdicts with them.
    is_timed = rows["table"].isin(guide.timings)
    tested = rows.dropna(subset="p").groupby(["family", is_timed])["p"]
    rows["p_adjusted"] = tested.transform(stats.false_discovery_control)
    fallen = (rows["p_adjusted"] >= 0.05) & (rows["verdict"] != "undecided")
    rows.loc[fallen, ["verdict", "settings_agreeing"]] = "undecided", ""
    rows["negligible"] &= rows["verdict"] == "undecided"
    return rows.astype({"seeds_needed": "Int64"})


def by_setting(
    claims: Iterable[Claim], tables: Mapping[str, pd.DataFrame], guide: Guide
) -> pd.DataFrame:
    """Each claim judged in each of its settings alone, with no correction for their number."""
    rows = []
    for claim in claims:
        effects = _compared_effects(claim, tables.get(claim.table), guide)
        for where, own in _settings(effects):
            judged = _judge(claim, own)
            rows.append({"id": claim.id, **where, **{name: judged[name] for name in _BY_SETTING}})
    found = pd.DataFrame(rows)
    return found.reindex(columns=["id", *(name for name in SETTING if name in found), *_BY_SETTING])


def count_claims(rows: pd.DataFrame) -> pd.DataFrame:
    """A row for each claim, such as P1, from the ledger's rows for its checks, such as P1a-few.

    A claim holds, or is contradicted, only if all its checks agree. It is "mixed" if some hold and
    some are contradicted. If the others are only undecided, the verdict ends in "in part".
    """
    rows = rows[rows["verdict"] != "not run"]
    claim_ids = rows["id"].str.extract(r"^(\D*\d*)", expand=False)  # letters, and then digits
    counted = []
    for number, checks in rows.groupby(claim_ids, sort=False):
        counts = {name: int((checks["verdict"] == name).sum()) for name in _VERDICTS}
        decided = [name for name in ("holds", "contradicted") if counts[name]]
        if not decided:
            outcome = "undecided"
        elif len(decided) == 2:
            outcome = "mixed"
        elif counts["undecided"]:
            outcome = f"{decided[0]} in part"
        else:
            outcome = decided[0]
        counted.append({"id": number, "verdict": outcome, "checks": len(checks), **counts})
    return pd.DataFrame(counted, columns=["id", "verdict", "checks", *_VERDICTS])


def _compared_effects(claim: Claim, table: pd.DataFrame | None, guide: Guide) -> pd.DataFrame:
    """Our effect in each setting and seed, beside the paper's in that setting, if it has one."""
    theirs = claim.published
    if not isinstance(theirs, pd.DataFrame):
        theirs = guide.published(claim.table)
    effects, missing = _effects(claim, table)
    if missing is not None:
        _refuse_misspelling(claim, missing, pd.concat([table, theirs]), guide)
    if isinstance(claim.published, float | int):
        return effects.assign(published=claim.published)
    if theirs is None or effects.empty:
        return effects.assign(published=math.nan)

    printed, _ = _effects(claim, guide.as_in(effects, theirs).assign(seed=0))
    keys = [name for name in SETTING if name in printed and name in effects]
    if not keys:
        return effects.assign(published=math.nan)
    printed = printed.groupby(keys, as_index=False).agg(published=("effect", "mean"))
    return effects.merge(printed, how="left", on=keys)


def _settings(effects: pd.DataFrame) -> list[tuple[dict[str, Any], pd.DataFrame]]:
    """Each setting's columns, with its rows."""
    keys = [name for name in SETTING if name in effects]
    if not keys:
        return [] if effects.empty else [({}, effects)]
    groups = effects.groupby(keys, dropna=False)
    return [(dict(zip(keys, values, strict=True)), rows) for values, rows in groups]


def _judge(claim: Claim, effects: pd.DataFrame) -> dict[str, Any]:
    # A seed that lacks a setting would average other settings than the rest do, and is left out.
    settings_of_seed = effects.groupby("seed")["effect"].transform("size")
    effects = effects[settings_of_seed == settings_of_seed.max()]
    by_seed = effects.groupby("seed")["effect"].agg(claim.over)
    by_seed = by_seed.mask(by_seed.abs() < _ROUNDING, 0.0)
    # The paper's effect is comparable only if the paper has every one of our settings.
    theirs = effects["published"]
    published = theirs.agg(claim.over) if theirs.notna().all() else math.nan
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
        "published": published,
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


def _p_value(excess: pd.Series) -> float:
    """The two-sided t-test that the interval stands for."""
    error = excess.sem()
    if error == 0:  # all seeds agree, so any excess at all is certain
        return 0.0 if excess.any() else 1.0
    return 2 * stats.t.sf(abs(excess.mean()) / error, len(excess) - 1)


def _agreeing(claim: Claim, effects: pd.DataFrame, outcome: str) -> str:
    """How many of the settings that were pooled reach that verdict alone."""
    alone = []
    for _, rows in _settings(effects):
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
