"""The recipe that turns a sample into a model's input, fitted on training samples."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from fedlib.data import Dataset, Split
from fedlib.data.sources.samples import Samples, typical_peak
from fedlib.errors import InputError
from fedlib.userfiles import inputs
from fedlib.userfiles.image_folders import check_memory
from fedlib.userfiles.scores import client_list

OUTLYING = 100  # catches 0..255 among 0..1
_OTHER_UNIT = 10  # catches mmol/l among mg/dl, and metres among centimetres
_QUANTILES = 100

Recipe = dict[str, Any]


def fit_inputs(
    samples: Samples, splits: Sequence[Split], standardise: bool
) -> tuple[Recipe, Tensor, list[str]]:
    """The recipe, fitted on training samples only; every sample's input; and notes."""
    x, train = samples.x, np.concatenate([split.train for split in splits])
    if samples.roles:
        columns = fit_columns(x.iloc[train], samples.roles)
        width = sum(len(c.get("categories", ())) or 1 + c["flag_missing"] for c in columns)
        check_memory("The table", 2 * len(x) * width)
        recipe = samples.form | {"shape": (width,), "columns": columns}
        recipe["held"] = [
            categories_in(x.iloc[np.r_[s.train, s.val, s.test]], columns) for s in splits
        ]
        values = {c["name"]: inputs.numbers(x[c["name"]]) for c in columns if "fill" in c}
        return recipe, inputs.model_input(x, recipe), _unit_notes(values, samples)
    check_memory("The array", x.size)
    recipe = samples.form | {"shape": x.shape[1:]}
    if x.ndim == 2:
        values = {f"feature {j}": column for j, column in enumerate(x.T)}
        notes = _unit_notes(values, samples)
        if standardise:
            recipe["columns"] = [fit_number(n, values[n][train].astype(float)) for n in values]
            return recipe, inputs.array_input(x, recipe), notes
    else:
        train, notes = _on_one_scale(samples, splits)
    mean, std = [0.0] * x.shape[1], [1.0] * x.shape[1]
    if standardise:
        fitted = Dataset("", x[train], samples.y[:0], len(train), samples.class_names)
        mean, std = fitted.mean.tolist(), fitted.std.tolist()
    peaks = [typical_peak(x[split.train]) for split in splits]
    recipe |= {"white": 255 if x.dtype == np.uint8 else 1, "mean": mean, "std": std}
    recipe["peak"] = min(peaks), max(peaks)
    as_given = x.transpose(0, 2, 3, 1) if recipe["channels_last"] else x
    return recipe, inputs.array_input(as_given, recipe), notes


def _on_one_scale(samples: Samples, splits: Sequence[Split]) -> tuple[np.ndarray, list[str]]:
    """The training images that may set the scale, and notes on clients that are on another."""

    def peak(indices: np.ndarray) -> float:
        return float(np.abs(samples.x[indices]).max(initial=0))

    peaks = np.array([[peak(split.train), peak(split.val), peak(split.test)] for split in splits])
    trained = peaks[:, 0][peaks[:, 0] > 0]
    typical = np.quantile(trained, 0.5, method="lower") if len(trained) else np.nan
    high, low = peaks > OUTLYING * typical, (peaks > 0) & (OUTLYING * peaks < typical)
    notes = [
        f"The pixels of {client_list(clients, samples.client_names)} reach {reach} a typical "
        "client's, which can ruin training. Put all images on one scale."
        for odd, reach in ((high, f"over {OUTLYING} times"), (low, f"under 1/{OUTLYING} of"))
        if (clients := np.flatnonzero(odd.any(axis=1)).tolist())
    ]
    sound = [split.train for split, bright in zip(splits, high[:, 0], strict=True) if not bright]
    return np.sort(np.concatenate(sound)), notes


def _unit_notes(values: Mapping[str, np.ndarray], samples: Samples) -> list[str]:
    """Name features that one client seems to measure in another unit than the others."""
    notes, names = [], samples.client_names
    for name, column in values.items():
        sizes = pd.Series(column, dtype=float).abs()
        by_client = sizes.where(sizes > 0).groupby(samples.client)
        level = by_client.median().where(by_client.count() >= 10)
        if level.max() > _OTHER_UNIT * level.min():
            notes.append(
                f"{name} is typically {level.min():.3g} for {names[level.idxmin()]!r}, but "
                f"{level.max():.3g} for {names[level.idxmax()]!r}. Check their units."
            )
    return notes[:3]


def fit_number(name: str, values: np.ndarray) -> dict[str, Any]:
    """How a column of numbers becomes a feature. Only fitted values are kept, so no pickle is."""
    from scipy.stats import norm
    from sklearn.preprocessing import QuantileTransformer

    known = values[~np.isnan(values)] if not np.isnan(values).all() else np.zeros(1)
    # Each distinct value counts once, or a common one, such as 0, would crowd the rest together.
    distinct, sizes = np.unique(known)[:, None], np.sort(inputs.magnitudes(known))
    count = min(_QUANTILES, len(distinct))
    quantiles = (
        QuantileTransformer(n_quantiles=count, subsample=None).fit(distinct).quantiles_[:, 0]
    )
    ranks = norm.ppf((np.arange(count) + 0.5) / count)  # finite even for the extremes
    scores = np.interp(known, quantiles, ranks)
    return {
        "name": name,
        "fill": float(np.median(known)),
        "flag_missing": len(known) < len(values),
        "quantiles": quantiles.tolist(),
        "ranks": ranks.tolist(),
        "mean": float(scores.mean()),
        "std": float(scores.std()) or 1.0,
        # The smallest sizes, as near a value that passes through zero, say nothing of a unit.
        "magnitudes": np.unique(sizes[len(sizes) // 50 :]).tolist() if len(sizes) >= 30 else [],
    }


def fit_columns(rows: pd.DataFrame, roles: Mapping[str, str]) -> list[dict[str, Any]]:
    """How each column that varies among these training rows becomes features."""
    columns = []
    for name in (name for name in rows if rows[name].nunique() > 1):
        if roles[name] == "number":
            columns.append(fit_number(name, inputs.numbers(rows[name])))
        elif roles[name] == "category":
            words = sorted(set(rows[name]))
            fitted = {"name": name, "caseless": len(set(map(str.casefold, words))) == len(words)}
            columns.append(fitted | {"categories": [inputs.digest(w, fitted) for w in words]})
    if not columns:
        raise InputError("No column varies among the training rows. Add features to learn from.")
    return columns


def categories_in(rows: pd.DataFrame, columns: Sequence[Mapping[str, Any]]) -> list[list[Any]]:
    """The column, place and digest of each category that these rows hold."""
    return [
        [j, place, category]
        for j, each in enumerate(columns)
        if "categories" in each
        for held in [{inputs.digest(word, each) for word in set(rows[each["name"]])}]
        for place, category in enumerate(each["categories"])
        if category in held
    ]
