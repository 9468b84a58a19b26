"""Reading a results folder."""

import io
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from fedlib.errors import InputError
from fedlib.report.tables import Table


@dataclass(frozen=True)
class Folder:
    """The files at `path`, with its manifest's `records` and any files about to be written."""

    path: Path
    records: Mapping[str, Mapping[str, Any]]
    pending: Mapping[str, bytes] = field(default_factory=dict)
    name: str = ""  # what to call it, if not by its path

    def __str__(self) -> str:
        return self.name or str(self.path)

    @property
    def outputs(self) -> dict[str, str]:
        """The notebook that made each result."""
        return {id: name for name, record in self.records.items() for id in record["outputs"]}

    def has(self, name: str) -> bool:
        """Whether a file is there, or is about to be."""
        return name in self.pending or (self.path / name).is_file()

    def read(self, name: str) -> bytes:
        """A file's bytes, which are empty if it is missing."""
        if name in self.pending:
            return self.pending[name]
        return (self.path / name).read_bytes() if self.has(name) else b""

    def has_numbers(self, id: str) -> bool:
        """False for a figure that was kept without any."""
        return bool(self.read(f"tables/{id}.csv"))

    def frame(self, id: str) -> pd.DataFrame:
        """A result's numbers."""
        try:
            return pd.read_csv(io.BytesIO(self.read(f"tables/{id}.csv")))
        except ValueError as error:
            raise InputError(
                f"{self.path / 'tables' / id}.csv is missing or damaged. "
                f"Run {self.outputs[id]} again."
            ) from error

    def table(self, id: str) -> Table | None:
        """A result as it was printed, unless its files have been removed."""
        if cells := self.read(f"tables/{id}.json"):
            return Table(**{k: v for k, v in json.loads(cells).items() if k != "format"})
        text = self.read(f"tables/{id}.md").decode()
        return Table.from_markdown(text) if text else None

    def stale(self, *notebooks: str) -> list[str]:
        """A warning for each notebook, or each of these, whose input tables have since changed."""
        changed = {name: self._changed_inputs(name) for name in notebooks or self.records}
        return [
            f"The results of {name} are out of date: {', '.join(ids)} changed after it ran. "
            "Run it again."
            for name, ids in changed.items()
            if ids
        ]

    def _changed_inputs(self, notebook: str) -> list[str]:
        record = self.records[notebook]
        lists_its_inputs = "read" in record
        has_ledger = "claims" in record["outputs"] and self.has_numbers("claims")
        if lists_its_inputs or not has_ledger:
            return record.get("stale", [])
        # The first release recorded no inputs, but its ledger names its tables.
        made = {id: self.records[name]["finished"] for id, name in self.outputs.items()}
        inputs = dict.fromkeys(self.frame("claims").get("table", ()))
        return [id for id in inputs if made.get(id, "") > record["finished"]]
