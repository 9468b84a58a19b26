"""The recipe that turns a sample into a model's input, fitted on training samples.

Every site is handed the recipe, so each of its numbers comes from at least `CROWD` rows.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from fedlib.data import Dataset, Split
from fedlib.data.sources.samples import FEATURES, Samples, typical_peak
from fedlib.errors import InputError
from fedlib.userfiles import inputs
from fedlib.userfiles.personalizing.features.column_fits import (
    fit_category,
    fit_number,
    is_used,
    unit_ranks,
    width,
)
from fedlib.userfiles.personalizing.features.crowds import CROWD, once_a_subject
from fedlib.userfiles.personalizing.features.usual_cells import fit_usual
from fedlib.userfiles.personalizing.reading.image_folders import check_memory
from fedlib.userfiles.personalizing.scores import client_list

OUTLYING = 100  # catches 0..255 among 0..1
_OTHER_UNIT = 5  # catches mmol/l among mg/dl, and centimetres among millimetres
_NOTED = 3  # columns in several units that get a note

Recipe = dict[str, Any]


def fit_inputs(
    samples: Samples, splits: Sequence[Split], standardise: bool, widen: bool = True
) -> tuple[Recipe, Tensor, list[str]]:
    """The recipe, fitted on training samples only; every sample's input; and notes.

    Without `widen`, a number gets no further inputs as a code or within its unit. That is for a
    ready-made module, which has one input for each column of numbers.
    """
    if samples.roles:
        values = {
            name: inputs.column_values(words, is_category=samples.roles[name] == "category")
            for name, words in samples.x.items()
            if samples.roles[name] in FEATURES
        }
        return _fit_columns(values, samples, splits, widen)
    check_memory("The array", samples.x.size)
    if samples.x.ndim > 2:
        train, notes = _on_one_scale(samples, splits)
        return *_fit_scale(samples, splits, train, standardise), notes
    values = {f"feature {j}": column for j, column in enumerate(np.asarray(samples.x, "f4").T)}
    if standardise:
        return _fit_columns(values, samples, splits, widen)
    train = np.concatenate([split.train for split in splits])
    levels = {name: _levels(given, samples, train) for name, given in values.items()}
    notes = [
        _unit_note(name, each, ranked_apart=False)
        for name, each in levels.items()
        if _borders(each)
    ]
    return *_fit_scale(samples, splits, train, standardise), notes[:_NOTED]


def _fit_columns(
    values: Mapping[str, np.ndarray], samples: Samples, splits: Sequence[Split], widen: bool
) -> tuple[Recipe, Tensor, list[str]]:
    """For a table, or an array of rows. Words are categories, and all else is numbers."""
    train, is_table = np.concatenate([split.train for split in splits]), bool(samples.roles)
    subjects = None if samples.subject is None else samples.subject[train]
    columns, notes, too_rare = [], [], []
    for name, given in values.items():
        counted = once_a_subject(given[train], subjects)
        if given.dtype == object:
            column = fit_category(name, counted)
        else:
            column = fit_number(name, counted.astype(float))
            levels = _levels(given, samples, train)
            borders = _borders(levels)
            if widen:
                column["unit_ranks"] = unit_ranks(column["quantiles"], borders)
            else:
                column["other"] = []
            if borders:
                notes.append(_unit_note(name, levels, bool(column["unit_ranks"])))
        if not is_used(column) and pd.Series(counted).nunique() > 1:
            too_rare.append(name)
        if is_used(column) or not is_table:  # an array's features are known by their places
            columns.append(column)
    if not columns:
        raise InputError(
            f"No column varies among enough training rows: it takes {CROWD} rows that differ from "
            "the rest. Add features to learn from, or more rows."
        )
    notes = notes[:_NOTED]
    if too_rare:
        notes.append(
            f"These columns are left out: {', '.join(too_rare):.300}. In each, fewer than {CROWD} "
            "training rows differ from the rest, so using it could reveal a single row."
        )
    shape = (sum(map(width, columns)),)
    check_memory("The table" if is_table else "The array", 3 * len(samples.y) * shape[0])
    kept = [values[column["name"]] for column in columns]
    recipe = samples.form | {"shape": shape, "columns": columns}
    return recipe | fit_usual(kept, columns, splits), inputs.encoded(kept, columns), notes


def _levels(values: np.ndarray, samples: Samples, train: np.ndarray) -> pd.Series:
    """The typical size of each client's numbers, in rising order, under the client's name."""
    assert samples.client is not None
    sizes = pd.Series(values[train], dtype=float).abs()
    by_client = sizes.where(sizes > 0).groupby(samples.client[train])
    levels = by_client.median()[by_client.count() >= CROWD].sort_values()
    return levels.rename(lambda client: samples.client_names[client])


def _borders(levels: pd.Series) -> list[float]:
    """The sizes that divide clients whose numbers are so far apart that their units may differ."""
    lower, upper = levels.to_numpy()[:-1], levels.to_numpy()[1:]
    return (np.sqrt(lower) * np.sqrt(upper))[upper > _OTHER_UNIT * lower].tolist()


def _unit_note(name: str, levels: pd.Series, ranked_apart: bool) -> str:
    found = (
        f"{name} is typically {levels.iloc[0]:.3g} for {levels.index[0]!r}, but "
        f"{levels.iloc[-1]:.3g} for {levels.index[-1]!r}"
    )
    if ranked_apart:
        return f"{found}. Their units may differ, so it is also ranked on each scale by itself."
    return f"{found}. If their units differ, convert them to one."


def _fit_scale(
    samples: Samples, splits: Sequence[Split], train: np.ndarray, standardise: bool
) -> tuple[Recipe, Tensor]:
    """For images, and rows that are not ranked. The `train` samples set the mean and deviation."""
    x = samples.x
    mean, std = [0.0] * x.shape[1], [1.0] * x.shape[1]
    if standardise and len(train) >= CROWD:
        fitted = Dataset("", x[train], samples.y[:0], len(train), samples.class_names)
        mean, std = fitted.mean.tolist(), fitted.std.tolist()
    recipe = samples.form | {"shape": x.shape[1:], "mean": mean, "std": std}
    recipe["white"] = 255 if x.dtype == np.uint8 else 1
    peaks = []
    for rows in [train] + [split.train for split in splits]:  # all clients together, then each
        if len(rows) < CROWD:
            continue
        peak = typical_peak(x[rows])
        if peak:
            # A median is one sample's own value, so only its nearest power of two is kept.
            peaks.append(2.0 ** round(np.log2(peak)))
    recipe["peak"] = [min(peaks), max(peaks)] if peaks else []
    return recipe, inputs.scaled(x.astype(np.float32, order="C"), recipe)


def _on_one_scale(samples: Samples, splits: Sequence[Split]) -> tuple[np.ndarray, list[str]]:
    """The training images that may set the scale, and notes on clients that are on another."""

    def peak(indices: np.ndarray) -> float:
        return float(np.abs(samples.x[indices]).max(initial=0))

    peaks = np.array([[peak(split.train), peak(split.val), peak(split.test)] for split in splits])
    trained = peaks[:, 0][peaks[:, 0] > 0]
    typical = np.quantile(trained, 0.5, method="lower") if len(trained) else np.nan
    high = peaks > OUTLYING * typical
    low = (peaks > 0) & (OUTLYING * peaks < typical)
    notes = []
    for odd, reach in ((high, f"over {OUTLYING} times"), (low, f"under 1/{OUTLYING} of")):
        clients = np.flatnonzero(odd.any(axis=1)).tolist()
        if clients:
            notes.append(
                f"The pixels of {client_list(clients, samples.client_names)} reach {reach} a "
                "typical client's, which can ruin training. Put all images on one scale."
            )
    sound = [split.train for split, bright in zip(splits, high[:, 0], strict=True) if not bright]
    return np.sort(np.concatenate(sound)), notes
