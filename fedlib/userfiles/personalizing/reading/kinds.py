"""What one column holds, by its own values: each rule is a function, with an example."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from fedlib.data.sources.samples import FEATURES, lookalikes, part_named
from fedlib.userfiles.inputs import numbers
from fedlib.userfiles.personalizing.reading.subjects import FEW_VALUES

MAX_CATEGORIES = 100
IDENTIFIER = "ignored as an identifier"
_ENOUGH = 30  # among fewer rows, an ordinary column can look like anything
_NEARLY_ALL = 0.98  # a copy of the label may have a slip in it


@dataclass(frozen=True, eq=False)
class Column:
    """A column's cells, blank where missing, and the label and client of each cell's row."""

    cells: pd.Series
    y: np.ndarray
    clients: np.ndarray

    def at(self, rows: np.ndarray) -> "Column":
        """The same column in the rows that a mask marks."""
        return self if rows.all() else Column(self.cells[rows], self.y[rows], self.clients[rows])

    @cached_property
    def filled(self) -> "Column":
        return self.at((self.cells != "").to_numpy())

    @cached_property
    def words(self) -> pd.Series:
        """The distinct cells but the blank, each indexed by the first row that has it."""
        return self.filled.cells.drop_duplicates()

    @cached_property
    def values(self) -> np.ndarray:
        """Each cell as a number, or NaN."""
        return numbers(self.cells)

    @cached_property
    def is_text(self) -> bool:
        return bool(np.isnan(self.filled.values).any())

    @cached_property
    def is_fractional(self) -> bool:
        return not self.is_text and bool((self.filled.values % 1).any())

    @property
    def is_varied(self) -> bool:
        return len(self.words) > FEW_VALUES

    @property
    def ranks(self) -> np.ndarray:
        """Numbers as ranks on 0..1. Texts, and ids that floats would merge, as whole numbers."""
        if self.is_text or self.words.str.fullmatch(r"\d{16,}").any():
            return self.cells.where(self.cells != "").rank(method="dense").to_numpy(float)
        return pd.Series(self.values).rank(pct=True).to_numpy()


def kind_of(column: Column) -> str:
    """The column's role, unless it names subjects. The first rule that fits decides."""
    if names_parts(column):
        return "split"
    if is_constant(column):
        return "ignored as constant"
    if holds_dates(column):
        return "ignored as dates"
    if counts_up(column) or holds_names(column):
        return IDENTIFIER
    return "category" if column.is_text else "number"


def doubt_about(column: Column, kind: str) -> str | None:
    """Why the user must settle this column's role, and how."""
    name = column.cells.name
    if kind in FEATURES and copies_the_label(column):
        return (
            f"{name} is a copy of the label, so a model would only repeat it. Drop it with "
            f"--ignore {name}. If new rows will have it too, keep it with --{kind} {name}."
        )
    if kind == "number" and is_serial(column):
        return (
            f"{name} holds whole numbers that hardly repeat, and that follow the order of the rows "
            f"or of the labels, as an identifier's do. Drop it with --ignore {name}. If it is a "
            f"measurement, keep it with --number {name}."
        )
    if kind != "category":
        return None
    slips = mistyped_numbers(column)
    if len(slips):
        return (
            f"In row {slips.index[0]}, {name} is {slips.iloc[0]!r:.40}, which is not a plain "
            f"number. Mend it, or say that the column holds codes with --category {name}, or drop "
            f"it with --ignore {name}."
        )
    if has_too_many_texts(column):
        return (
            f"{name} holds {len(column.words):,} different texts. Say what they are with "
            f"--category {name}, --group {name} or --ignore {name}."
        )
    if pairs := lookalikes(column.words):
        return (
            f"In {name}, {pairs[0][0]!r} and {pairs[0][1]!r} look like one category. Spell them "
            f"alike, or keep them apart with --category {name}."
        )
    return None


def names_parts(column: Column) -> bool:
    """Whether most cells name a part, as in train, train, test. There must be train and another."""
    if not column.is_text:
        return False
    parts = column.cells.map({word: part_named(word) for word in column.words})
    return parts.count() > len(parts) / 2 and "train" in set(parts) and parts.nunique() > 1


def is_constant(column: Column) -> bool:
    """Whether every cell is the same, as in 2024, 2024, 2024."""
    return column.cells.nunique() < 2


def holds_dates(column: Column) -> bool:
    """Whether nearly all cells are dates, such as 2024-03-01 or 1/3/24."""
    if not (column.is_text and column.is_varied):
        return False
    return column.filled.cells.str.match(r"\d+([-/.])\w+\1\d+").mean() > 0.9


def counts_up(column: Column) -> bool:
    """Whether the column is a counter, such as 1, 2, 3, 5 or 0, 60, 120, in any order.

    Once sorted, no value repeats, and most steps are as small as the smallest. The count may
    start again at each client.
    """
    if column.is_text or column.is_fractional or not column.is_varied:
        return False
    values = pd.Series(column.filled.values).sort_values()
    for steps in (values.diff(), values.groupby(column.filled.clients[values.index]).diff()):
        if steps.count() > FEW_VALUES and 0 < steps.min() == steps.median():
            return True
    return False


def holds_names(column: Column) -> bool:
    """Whether the column is text that hardly repeats, such as remarks, or P-017 and P-342."""
    return column.is_text and _hardly_repeats(column) and mistyped_numbers(column).empty


def is_serial(column: Column) -> bool:
    """Whether the column may be ids with gaps, such as 1041, 1187, 1203.

    Such numbers hardly repeat, and follow either the order of the rows or the label, as when all
    the ill are above 5000. An income follows neither, and a sorted age repeats, so both pass.
    """
    filled = column.filled
    if column.is_fractional or len(filled.y) < _ENOUGH or not _hardly_repeats(column):
        return False
    rows = pd.DataFrame({"client": filled.clients, "value": filled.values, "label": filled.y})
    steps = rows.groupby("client")["value"].diff().dropna()
    follows_the_rows = len(steps) > FEW_VALUES and (steps.min() >= 0 or steps.max() <= 0)

    # Sorted by this column, the label changes under a tenth as often as it would by chance.
    changes = rows.sort_values("value").groupby("client")["label"].diff().abs().gt(0).sum()
    counts = pd.crosstab(rows["client"], rows["label"])
    sizes = counts.sum(axis=1)
    by_chance = (sizes - (counts**2).sum(axis=1) / sizes).sum()
    return follows_the_rows or changes < by_chance / 10


def mistyped_numbers(column: Column) -> pd.Series:
    """The cells that look meant as numbers but are text, such as "7O" among 71 and 68, or "71 kg".

    A column of only a few values has none, since text there is a code, as in 1, 2, 2a.
    """
    cells = column.filled.cells
    text = cells[np.isnan(column.filled.values)]
    mostly_numbers = len(cells) > 2 * len(text)
    if column.is_varied and (mostly_numbers or text.str.match(r"[<>~-]?\d").mean() > 0.9):
        return text
    return text[:0]


def has_too_many_texts(column: Column) -> bool:
    """Whether there are too many texts to assume categories. 300 towns could also be subjects."""
    return len(column.words) > min(MAX_CATEGORIES, max(FEW_VALUES, len(column.cells) // 2))


def copies_the_label(column: Column) -> bool:
    """Whether the column repeats the label, as 1 for "ill" and 0 for "well" would.

    Being blank can repeat it too: only the dead have a date of death. Each class must have one
    value of its own, so twelve codes that decide between two classes are no copy.
    """
    is_blank = (column.cells == "").to_numpy()
    filled = column.filled
    return _one_to_one(filled.cells.to_numpy(), filled.y) or _one_to_one(is_blank, column.y)


def _one_to_one(values: np.ndarray, y: np.ndarray) -> bool:
    if len(y) < _ENOUGH or len(np.unique(y)) < 2:
        return False
    shares = pd.Series(values).groupby(y).value_counts(normalize=True)
    commonest = shares.groupby(level=0).head(1)
    return commonest.min() >= _NEARLY_ALL and commonest.index.get_level_values(1).is_unique


def _hardly_repeats(column: Column) -> bool:
    cells = column.filled.cells
    return len(cells) > FEW_VALUES and cells.duplicated(keep=False).mean() <= 0.1
