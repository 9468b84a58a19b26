"""A table with a row for each sample, and columns for its label and its client."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedlib.data.sources.samples import Samples, from_text, lookalikes
from fedlib.errors import InputError, unknown
from fedlib.userfiles import inputs
from fedlib.userfiles.spreadsheet import MAX_CELLS, heading, read_cells

MAX_BYTES = 256 << 20
MAX_CATEGORIES = 100
_FEW_CODES = 12  # a column of 1, 2, 2a and 3 holds categories, and not mistyped numbers
_IDENTIFIER = re.compile(r"(^|[\W_])(?i:id)$|[a-z]I[dD]$|^(Unnamed: \d+)?$")
_TWO_READINGS = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")


def read_table(source: Path | pd.DataFrame, label: str, client: str) -> Samples:
    """The rows of a CSV file or a DataFrame. Cells stay text until `fit_columns` has seen them."""
    if isinstance(source, Path):
        cells, delimiter = read_cells(source, [label, client], MAX_BYTES)
    elif source.size > MAX_CELLS:
        raise InputError(f"The table is beyond the limit of {MAX_CELLS:,} cells. Shorten it.")
    else:
        text = source.astype(object).where(source.notna(), "").map(lambda cell: str(cell).strip())
        cells, delimiter = text.rename(columns=str).reset_index(drop=True), ","
    try:
        return _samples(cells, delimiter, label, client)
    except InputError as error:
        raise InputError(
            f"{source if isinstance(source, Path) else 'The table'}: {error}"
        ) from None


def fit_columns(rows: pd.DataFrame, form: dict[str, Any]) -> list[dict[str, Any]]:
    """How each column becomes features, as scikit-learn fits it on these training rows.

    Only the fitted numbers are kept, so that a saved model needs no pickle.
    """
    from sklearn.impute import SimpleImputer
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    columns: list[dict[str, Any]] = []
    for name in rows:
        words = rows[name].map(lambda cell: inputs.category(cell, form["decimal"]))
        if words.nunique() < 2:  # nothing to learn from
            continue
        if name in form["categorical"]:
            (categories,) = OneHotEncoder().fit(words.to_frame()).categories_
            columns.append({"name": name, "categories": categories.tolist()})
            continue
        values = numbers(rows[name], form["decimal"]).to_frame()
        imputer = SimpleImputer(strategy="median").fit(values)
        scaler = StandardScaler().fit(imputer.transform(values))
        fitted = {"fill": imputer.statistics_[0], "mean": scaler.mean_[0], "std": scaler.scale_[0]}
        columns.append({"name": name, **fitted, "flag_missing": bool((words == "").any())})
    if not columns:
        raise InputError("No column varies among the training rows. Add features to learn from.")
    return columns


def numbers(cells: pd.Series, decimal: str) -> pd.Series:
    """A column's values, with NaN for whatever is not a number."""
    return cells.map(lambda cell: inputs.number(cell, decimal)).astype(float)


def _samples(cells: pd.DataFrame, delimiter: str, label: str, client: str) -> Samples:
    keys = cells.columns.map(inputs.column_key)
    for name in cells.columns[keys.duplicated() & (keys != "")]:
        raise InputError(f"Two columns are called {name!r}. Rename one.")
    notes = []
    if (cells.loc[:, keys == ""] != "").to_numpy().any():
        notes.append("A column has no name, so it was left out. Name it if it is a feature.")
    cells = cells.loc[:, keys != ""]
    label, client = (_column(cells.columns, name) for name in (label, client))
    if label == client:
        raise InputError(f"{label!r} is both the label and the client. Name two columns.")

    absent = inputs.MISSING - {"none", "-"}  # which can be real labels
    unusable = cells[label].str.lower().isin(absent) | cells[client].str.lower().isin(absent)
    if unusable.all():
        raise InputError(f"No row has both a {label} and a {client}. Fill them in.")
    if unusable.any():
        notes.append(
            f"Rows without a {label} or a {client} were left out: {unusable.sum():,}, such as row "
            f"{unusable.idxmax()}."
        )
    cells = cells[~unusable]
    features = cells.drop(columns=[label, client]).sort_index(
        axis=1, key=lambda names: names.map(inputs.column_key)
    )
    decimal = _decimal_mark(features, delimiter)
    kinds = {name: _kind(name, features[name], decimal, notes) for name in features}
    features = features[[name for name, kind in kinds.items() if kind]]
    categorical = [name for name, kind in kinds.items() if kind == "categories"]
    form = {"inputs": "table", "decimal": decimal, "categorical": categorical}
    labels, clients = (
        cells[name].str.replace(r"^(-?[0-9]+)[.,]0{1,2}$", r"\1", regex=True)
        for name in (label, client)
    )
    return from_text(features, np.full(len(cells), "train"), labels, clients, form, notes)


def _column(names: Iterable[str], wanted: str) -> str:
    for simplified in (inputs.column_key, heading):
        found = [name for name in names if simplified(name) == simplified(wanted)]
        if len(found) == 1:
            return found[0]
    raise unknown("column", wanted, list(names)[:50])


def _decimal_mark(cells: pd.DataFrame, delimiter: str) -> str:
    """Whether 1,234 and 1.234 are near one or over a thousand. The other numbers must tell."""
    marks, unclear = set(), []
    for name in cells:
        for row, cell in cells[name].drop_duplicates().items():
            if inputs.number(cell, ".") is None or not (found := re.findall(r"[.,](?=\d)", cell)):
                continue
            if _TWO_READINGS.fullmatch(re.sub(r"[^\w.,]", "", cell)):
                unclear.append((name, row, cell))
            elif found.count(found[-1]) == 1:
                marks.add(found[-1])
    if len(marks) == 1:
        return marks.pop()
    for name, row, cell in unclear if marks or delimiter != "," else []:
        raise InputError(
            f"In row {row}, {name} is {cell!r}, which can be read two ways. Save the table with "
            "commas between cells, and points for decimals."
        )
    return "."


def _kind(name: str, cells: pd.Series, decimal: str, notes: list[str]) -> str | None:
    """Whether a column holds numbers or categories, or None if it must be left out."""
    values = numbers(cells, decimal)
    words = cells.map(lambda cell: inputs.category(cell, decimal))
    text, distinct = cells[values.isna() & (words != "")], words[words != ""].nunique()
    if _IDENTIFIER.search(name) or (len(cells) > 1 and (values.diff()[1:] == 1).all()):
        # Tables are often sorted by label, which a row's number would then give away.
        notes.append(f"The column {name!r} was left out, since it only identifies rows.")
        return None
    if text.empty:
        return "numbers"
    if values.count() > len(text):
        problem = f"In row {text.index[0]}, {name} is {text.iloc[0]!r:.40}, among numbers."
        if distinct > _FEW_CODES:
            raise InputError(f"{problem} Give a number, or leave the cell empty.")
        notes.append(f"{problem} So the whole column was read as categories.")
    elif distinct > min(MAX_CATEGORIES, max(_FEW_CODES, len(cells) // 2)):
        notes.append(
            f"The column {name!r} was left out, since its {distinct:,} different texts are too "
            "many for categories. Turn dates and amounts into plain numbers."
        )
        return None
    for a, b in lookalikes(words.unique())[:1]:
        notes.append(
            f"In {name}, {a!r} and {b!r} count as two categories. Spell one thing one way."
        )
    return "categories"
