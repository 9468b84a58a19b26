"""A table with a row for each sample, and columns for its label and its client."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from fedlib.data.sources.samples import Samples, check_subjects_whole, from_text, part_named
from fedlib.errors import InputError, naming, unknown
from fedlib.userfiles import inputs
from fedlib.userfiles.personalizing.reading.roles import column_roles, subject_numbers
from fedlib.userfiles.spreadsheet import MAX_CELLS, heading, read_cells

MAX_BYTES = 256 << 20
_SLOW_CELLS = 200_000  # these take seconds to check


def table_cells(source: Path | pd.DataFrame, required: Sequence[str]) -> tuple[pd.DataFrame, bool]:
    """The columns of a CSV file or DataFrame, as text, and whether commas divided them."""
    if isinstance(source, Path):
        cells, delimiter = read_cells(source, required, MAX_BYTES)
    elif source.size > MAX_CELLS:
        raise InputError(f"The table is beyond the limit of {MAX_CELLS:,} cells. Shorten it.")
    else:
        text = source.astype(object).where(source.notna(), "").map(lambda cell: str(cell).strip())
        cells, delimiter = text.rename(columns=str).reset_index(drop=True), ","
    keys = cells.columns.map(inputs.column_key)
    twice = cells.columns[keys.duplicated() & (keys != "")]
    if len(twice):
        raise InputError(f"Two columns are called {twice[0]!r}. Rename one.")
    return cells.set_axis(cells.columns.where(keys != "", ""), axis=1), delimiter == ","


def read_table(source: Path | pd.DataFrame, named: Mapping[str, Sequence[str]]) -> Samples:
    """A table's rows. `named` has the columns that the user gave for each flag, such as "label"."""
    cells, commas = table_cells(source, [*named["label"], *named["client"]])
    if cells.size >= _SLOW_CELLS:
        print(f"Checking {len(cells):,} rows of {cells.shape[1]:,} columns", file=sys.stderr)
    notes = []
    if (cells.loc[:, cells.columns == ""] != "").to_numpy().any():
        notes.append("A column has no name, so it was left out. Name it if it is a feature.")
    cells = cells.drop(columns="", errors="ignore")
    with naming(source if isinstance(source, Path) else "The table"):
        label, client, group, given = _named_columns(cells.columns, named)

        labels, clients = names_in(cells[label], ("none", "-")), client_names(cells[client])
        usable = (labels != "") & (clients != "")
        if not usable.any():
            raise InputError(f"No row has both a {label} and a {client}. Fill them in.")
        if not usable.all():
            notes.append(
                f"Rows without a {label} or a {client} were left out: {(~usable).sum():,}, such as "
                f"row {usable.idxmin()}."
            )
        order = sorted(set(cells) - {label, client}, key=inputs.column_key)
        words, decimal = inputs.plain(cells.loc[usable, order], "." if commas else None)
        form = {"inputs": "table", "decimal": decimal, "client": client}
        samples = from_text(words, "row", words.index, labels[usable], clients[usable], form, notes)
        assert samples.client is not None
        roles, group = column_roles(words, samples.y, samples.client, given, group)
        parts = _parts(words[[name for name in words if roles[name] == "split"]])
        if group is not None:
            remedy = "drop the column that splits the rows with --ignore"
            check_subjects_whole(group, words[group].to_numpy(), parts, remedy)
        return replace(
            samples,
            part=parts,
            subject=subject_numbers(words, group),
            roles={name: (given | roles)[name] for name in cells},
            group=group,
        )


def _named_columns(
    header: Iterable[str], named: Mapping[str, Sequence[str]]
) -> tuple[str, str, str | None, dict[str, str]]:
    """The columns of labels, clients and subjects; and the role that the user gave each column."""
    found = {}
    for flag, names in named.items():
        found[flag] = [column(header, name) for name in names]
    (label,) = found["label"]
    (client,) = found["client"]
    group = found.pop("group")[0] if "group" in found else None
    given: dict[str, str] = {}
    for flag, names in found.items():
        role = "ignored" if flag == "ignore" else flag
        for name in names:
            has_another_role = name in given and given[name] != role
            # The column of subjects may also be a feature, but not the label or the client.
            cannot_be_group = name == group and name in (label, client)
            if has_another_role or cannot_be_group:
                raise InputError(f"{name!r} is named for two roles. Give each column one.")
            given[name] = role
    return label, client, group, given


def column(names: Iterable[str], wanted: str) -> str:
    """The column that a user means, whatever its case, spacing or unit."""
    for simplified in (inputs.column_key, heading):
        found = [name for name in names if simplified(name) == simplified(wanted)]
        if len(found) == 1:
            return found[0]
    raise unknown("column", wanted, list(names)[:50])


def names_in(cells: pd.Series, real: Iterable[str]) -> pd.Series:
    """Labels or clients, with missing ones made blank.

    `real` lists the words, such as "none", that are names here and do not mean a missing value.
    """
    names = cells.str.normalize("NFC").str.replace(r"^(-?[0-9]+)[.,]0{1,2}$", r"\1", regex=True)
    return names.mask(names.str.lower().isin(inputs.MISSING - set(real)), "")


def client_names(cells: pd.Series) -> pd.Series:
    """Any word may be a site's name, as NA is for North America."""
    return names_in(cells, filter(str.isalpha, inputs.MISSING))


def _parts(splits: pd.DataFrame) -> np.ndarray:
    """Each row's part, by the table's column of train, validation and test if it has one."""
    if splits.columns.empty:
        return np.full(len(splits), "train")
    name, *others = splits
    if others:
        raise InputError(f"Both {name} and {others[0]} split the rows. Drop one with --ignore.")
    parts = splits[name].map(part_named)
    if parts.isna().any():
        row = parts.isna().idxmax()
        word = splits[name][row]
        raise InputError(
            f"{name} splits the rows, but in row {row} it is {word!r:.40}. Write train, validation "
            f"or test, or make the column a feature with --category {name}."
        )
    return parts.to_numpy(str)
