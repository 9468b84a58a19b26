"""What a report is told about its subject."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd


@dataclass(frozen=True)
class Guide:
    """Words and published numbers. A result that it does not mention is reported all the same."""

    introduction: str = ""
    titles: Mapping[str, str] = field(default_factory=dict)  # by result, in the page's order
    glossary: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # by topic and term
    colours: Mapping[str, str] = field(default_factory=dict)  # by method
    words: Mapping[str, str] = field(default_factory=dict)  # for the names of columns and metrics
    best: Mapping[str, str] = field(default_factory=dict)  # by metric: "max" or "min"
    bounds: Sequence[str] = ()  # methods that are there as a bound, and so never count as the best
    optional: Sequence[str] = ()  # other names than methods' that a run may leave out
    timings: Sequence[str] = ()  # the tables that no rerun repeats
    tables: Mapping[str, Path] = field(default_factory=dict)  # the published ones, as tidy CSV
    samples: Mapping[str, str] = field(default_factory=dict)  # the dataset that each is cut from

    def published(self, id: str, dtype: type | None = None) -> pd.DataFrame | None:
        """The table that was published under this id, if there is one, without any ±."""
        if id not in self.tables:
            return None
        return pd.read_csv(self.tables[id], dtype=dtype).drop(columns="plus_minus", errors="ignore")

    def as_in(self, ours: pd.DataFrame, theirs: pd.DataFrame) -> pd.DataFrame:
        """A published table, in which a dataset takes our sample's name if `ours` has only that."""
        used = set(ours.get("dataset", ()))
        names = {
            whole: sample
            for sample, whole in self.samples.items()
            if sample in used and whole not in used
        }
        return theirs.replace({"dataset": names})
