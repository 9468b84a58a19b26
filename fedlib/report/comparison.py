"""Two results folders side by side: how they were made, and what moved."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from fedlib.errors import InputError
from fedlib.report.folder import Folder
from fedlib.report.guide import Guide
from fedlib.report.intervals import half_width

_ORIGINS = {
    "Settings": ("profile", "seeds", "parameters", "settings"),
    "Data": ("data",),
    "Code": ("commit", "code"),
    "Versions": ("versions",),
    "Hardware": ("hardware",),
}
_LEDGER_COLUMNS = {"id", "claim", "verdict", "seeds", "table"}
_MOST_LINES = 15


@dataclass
class Comparison:
    """What differs, from the first folder to the second, a line each. It prints as a summary."""

    origins: dict[str, list[str]]
    moved: list[str] = field(default_factory=list)  # verdicts first, then numbers
    unjudged: dict[str, list[str]] = field(default_factory=dict)  # results, by reason
    identical: int = 0
    within: int = 0

    def __str__(self) -> str:
        unjudged = [f"{reason}: {', '.join(ids)}" for reason, ids in self.unjudged.items() if ids]
        lines = []
        for title, found in {**self.origins, "Not judged": unjudged, "Moved": self.moved}.items():
            nothing = "no difference." if title in self.origins else "nothing."
            lines.append(f"{title}:" if found else f"{title}: {nothing}")
            lines += [f"  {line}" for line in found[:_MOST_LINES]]
            if len(found) > _MOST_LINES:
                lines.append(f"  and {len(found) - _MOST_LINES:,} more")
        total = (
            f"Numbers and verdicts: {self.identical:,} identical, {self.within:,} within the "
            f"seeds' spread, {len(self.moved):,} moved beyond it."
        )
        return "\n".join([*lines, total])


def compare(a: Folder, b: Folder, guide: Guide) -> Comparison:
    """Compare the results that both folders have, except timings and the verdicts on them."""
    for folder in (a, b):
        if not folder.records:
            raise InputError(f"{folder.path} holds no results. Name a folder with a manifest.json.")
    found = Comparison({title: _origin(a, b, keys) for title, keys in _ORIGINS.items()})
    shared = [
        id for id in a.outputs if id in b.outputs and (a.has_numbers(id) or b.has_numbers(id))
    ]
    found.unjudged = {
        "timings": [id for id in shared if id in guide.timings],
        f"only in {a}": [id for id in a.outputs if id not in b.outputs],
        f"only in {b}": [id for id in b.outputs if id not in a.outputs],
    }
    for id in shared:
        if id in guide.timings:
            continue
        before, after = a.frame(id), b.frame(id)
        if _LEDGER_COLUMNS.issubset(before.columns) and _LEDGER_COLUMNS.issubset(after.columns):
            _judge_verdicts(found, before[~before["table"].isin(guide.timings)], after)
        else:
            one_seed = all(len(f.records[f.outputs[id]]["seeds"]) == 1 for f in (a, b))
            _judge_numbers(found, id, before, after, one_seed)
    found.origins["Code"] += [f"{f}: {line}" for f in (a, b) for line in f.stale()]
    if not (found.identical or found.within or found.moved):
        raise InputError(
            f"{a.path} and {b.path} have no numbers in common that can be judged. "
            "Run the same notebooks into both."
        )
    return found


def _origin(a: Folder, b: Folder, keys: tuple[str, ...]) -> list[str]:
    """Each difference once, with the notebooks that it holds for unless it is all of them."""
    shared = [name for name in a.records if name in b.records]
    where: dict[str, list[str]] = {}
    for name in shared:
        before, after = a.records[name], b.records[name]
        for key in keys:
            if key not in before or key not in after:  # an earlier release recorded less
                continue
            for line in _differences(key, before[key], after[key]):
                where.setdefault(line, []).append(name.split("_")[0])
    return [
        line if len(names) == len(shared) else f"{line} (in {', '.join(names)})"
        for line, names in where.items()
    ]


def _differences(path: str, before: Any, after: Any) -> Iterator[str]:
    lists = isinstance(before, list) and isinstance(after, list)
    if lists and any(isinstance(item, Mapping) for item in before + after):
        before, after = dict(enumerate(before)), dict(enumerate(after))
    if isinstance(before, Mapping) and isinstance(after, Mapping):
        for key in {**before, **after}:
            yield from _differences(f"{path}.{key}", before.get(key), after.get(key))
    elif before != after:
        yield f"{path}: {before!s:.70} → {after!s:.70}"


def _judge_verdicts(found: Comparison, before: pd.DataFrame, after: pd.DataFrame) -> None:
    def judged(ledger: pd.DataFrame) -> pd.DataFrame:
        """The rows that were run. One that is about one of several datasets has it in its id."""
        rows = ledger[ledger["seeds"] > 0]
        dataset = rows.get("dataset", pd.Series("", rows.index)).astype("string").fillna("")
        return rows.assign(id=rows["id"].where(dataset == "", rows["id"] + " on " + dataset))

    both = judged(before).merge(judged(after), on="id")
    changed = both[both["verdict_x"] != both["verdict_y"]]
    found.identical += len(both) - len(changed)
    verdicts = [
        f"{row.id} ({row.claim_x}): {row.verdict_x} → {row.verdict_y}"
        for row in changed.itertuples()
    ]
    found.moved = verdicts + found.moved


def _judge_numbers(
    found: Comparison, id: str, before: pd.DataFrame, after: pd.DataFrame, one_seed: bool
) -> None:
    """Count a table's numbers as identical, within the spread or moved, where that can be told.

    Runs of one seed have no spread, so there any change is a move.
    """
    if _has_values_by_seed(before) and _has_values_by_seed(after):
        all_judged = _judge_means(found, id, before, after, one_seed)
    elif before.equals(after):
        found.identical += 1
        all_judged = True
    elif one_seed:
        found.moved.append(f"{id}: its values differ")
        all_judged = True
    else:
        all_judged = False
    if not all_judged:
        reason = "rows that differ but have no spread over seeds, or that only one folder has"
        found.unjudged.setdefault(reason, []).append(id)


def _has_values_by_seed(frame: pd.DataFrame) -> bool:
    return "seed" in frame and "value" in frame.select_dtypes("number")


def _judge_means(
    found: Comparison, id: str, before: pd.DataFrame, after: pd.DataFrame, one_seed: bool
) -> bool:
    """Judge each mean over seeds. Returns whether that covered every row of both tables."""
    cells = _cells(before, after)
    shift = (cells["mean_b"] - cells["mean_a"]).abs()
    spread = cells["spread"].fillna(0) if one_seed else cells["spread"]
    same = np.isclose(cells["mean_a"], cells["mean_b"], rtol=1e-8, atol=0, equal_nan=True)
    within = ~same & (shift <= spread)
    judged = same | spread.notna()
    found.identical += int(same.sum())
    found.within += int(within.sum())
    found.moved += [
        f"{id} {name}: {cell.mean_a:.6g} → {cell.mean_b:.6g} (spread {spread[name]:.2g})"
        for name, cell in cells[judged & ~same & ~within].iterrows()
    ]
    rows_in_common = cells["size_a"].sum() + cells["size_b"].sum()
    return bool(judged.all() and rows_in_common == len(before) + len(after))


def _cells(before: pd.DataFrame, after: pd.DataFrame) -> pd.DataFrame:
    """The means over seeds that both tables have, and how far each may move.

    One stray value widens its own interval, and three seeds can agree by luck. So the spread is
    the narrower of a cell's two half-intervals, plus the median of those for its metric.
    """
    needed = _keys(before) | _keys(after) | {"metric"}
    keys = [name for name in before if name in after and name in needed]
    sides = []
    for frame in (before, after):
        names = [", ".join(map(str, row)) for row in frame[keys].to_numpy(object)]
        seeds = frame.assign(metric=frame.get("metric", "")).groupby(np.array(names), sort=False)
        side = seeds["value"].agg(["mean", "std", "count", "size"]).join(seeds["metric"].first())
        sides.append(side.assign(half=half_width(side["std"], side["count"])))
    cells = sides[0].add_suffix("_a").join(sides[1].add_suffix("_b"), how="inner")
    narrower = cells[["half_a", "half_b"]].min(axis=1)
    return cells.assign(spread=narrower + narrower.groupby(cells["metric_a"]).transform("median"))


def _keys(frame: pd.DataFrame) -> set[str]:
    """The columns that tell a seed's rows apart. The rest are constant, or were measured."""
    keys: list[str] = []
    told_apart = frame["seed"].nunique()
    for name in frame.columns.drop(["seed", "value"]):
        distinct = len(frame[["seed", *keys, name]].drop_duplicates())
        if distinct > told_apart:
            keys.append(name)
            told_apart = distinct
    return set(keys)
