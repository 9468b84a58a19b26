"""From a user's data to each client's split, and to the recipe that makes a model's input."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from fedlib.data import DATASETS, Dataset, DataUnavailable, Split, load_dataset
from fedlib.data.partitions import groups
from fedlib.data.sources import npz
from fedlib.data.sources.samples import Samples, typical_peak
from fedlib.errors import InputError
from fedlib.seeds import stream
from fedlib.userfiles import inputs, tables
from fedlib.userfiles.image_folders import check_memory, read_folder

HELD_OUT = 0.3  # pFedLA's test share
VALIDATION = 0.2  # of what is left
OUTLYING = 100  # catches 0..255 among 0..1
_OTHER_UNIT = 10  # catches mmol/l among mg/dl, and metres among centimetres

Recipe = dict[str, Any]


def read_samples(
    data: Any, label: str | None, client: str | None, image_size: int | None, validation: bool
) -> Samples:
    """Arrays, a table, a folder of images, or a dataset's name."""
    path = None if isinstance(data, Mapping | pd.DataFrame) else Path(data).expanduser()
    official = isinstance(data, str) and data in DATASETS
    if path and not official and not path.exists():
        raise DataUnavailable(f"{path}: there is no such file or folder. Check the path.")
    suffix = path.suffix.lower() if path and path.is_file() else ""
    if suffix in (".xlsx", ".xls", ".ods", ".parquet", ".sav", ".dta", ".json"):
        raise InputError(f"{path} is not read as it is. Save the table as CSV.")
    if image_size is not None and not (path and path.is_dir()):
        raise InputError("An image size is only for a folder of images. Leave it out.")
    if isinstance(data, pd.DataFrame) or suffix in (".csv", ".tsv", ".txt") or label or client:
        if isinstance(data, Mapping) or suffix == ".npz" or (path and not path.is_file()):
            raise InputError("--label and --client name the columns of a table. Leave them out.")
        if label is None or client is None:
            raise InputError(
                f"{path or 'This'} is a table. Name its columns with --label and --client "
                "(label= and client= in Python)."
            )
        return tables.read_table(path or data, str(label), str(client))
    if path is None:
        return npz.samples_of(data, validation)
    if not official:
        return (
            read_folder(path, image_size) if path.is_dir() else npz.read_samples(path, validation)
        )
    known = load_dataset(data)
    part = np.where(np.arange(len(known)) < known.n_train, "train", "test")
    form = {"inputs": "arrays", "channels_last": False}
    clients = known.client, known.client_names
    return Samples(known.pixels, part, known.y, known.class_names, *clients, form, [])


def split_clients(
    samples: Samples, source: str, seed: int, validation: bool
) -> tuple[list[Split], list[str]]:
    """Each client's samples, holding out any part that it lacks, and a note of who had to."""
    if samples.client is None:
        raise InputError(
            f"{source} has no array client_train. Add it, with the client's id for each sample."
        )
    splits, held = [], []
    for client, owned in enumerate(groups(samples.client, len(samples.client_names))):
        name = samples.client_names[client]
        train, val, test = (owned[samples.part[owned] == part] for part in npz.PARTS)
        draw_val = validation and not len(val)
        if len(train) < 2 + (not len(test)) + draw_val:
            raise InputError(
                f"{source}: client {name!r} has {len(train)} training and {len(test)} test "
                f"samples, but needs two to train on{', one to validate on' * validation} and "
                "one to test on. Remove it, or merge it with another."
            )
        if not len(test):
            shuffled = stream(seed, "held out", name).permutation(train)
            test, train = np.split(shuffled, [round(HELD_OUT * len(train))])
            held.append(client)
        if draw_val:
            shuffled = stream(seed, "validation", name).permutation(train)
            val, train = np.split(shuffled, [round(VALIDATION * len(train))])
        splits.append(Split(train, val, test))
    if not held:
        return splits, []
    who = "any client" if len(held) == len(splits) else client_list(held, samples.client_names)
    lacking = "arrays" if samples.form["inputs"] == "arrays" else "samples"
    return splits, [
        f"There are no test {lacking} for {who}, so a random {HELD_OUT:.0%} of each one's samples "
        "was held out for testing."
    ]


def fit_inputs(
    samples: Samples, splits: Sequence[Split], source: str, standardise: bool
) -> tuple[Recipe, Tensor, list[str]]:
    """The recipe, fitted on training samples only; every sample's input; and notes."""
    if samples.form["inputs"] == "table":
        return _fit_table(samples, splits, source)
    x = samples.x
    check_memory(source, x.size)
    if x.ndim == 2:
        sound, notes = list(splits), _unit_notes(pd.DataFrame(x).add_prefix("feature "), samples)
    else:
        sound, notes = _on_one_scale(samples, splits)
    train = x[np.sort(np.concatenate([split.train for split in sound]))]
    mean, std = [0.0] * x.shape[1], [1.0] * x.shape[1]
    if standardise:
        fitted = Dataset(source, train, samples.y[:0], len(train), samples.class_names)
        mean, std = fitted.mean.tolist(), fitted.std.tolist()
    recipe = samples.form | {"shape": x.shape[1:], "white": 255 if x.dtype == np.uint8 else 1}
    recipe |= {"mean": mean, "std": std, "peak": typical_peak(train)}
    del train
    try:
        as_given = x.transpose(0, 2, 3, 1) if recipe["channels_last"] else x
        return recipe, inputs.scaled(as_given, recipe), notes
    except ValueError as error:
        raise InputError(f"{source}: {error}") from None


def client_list(clients: Iterable[int], names: Sequence[str]) -> str:
    """Some clients in words, such as "clients 'north', 'west'"."""
    chosen = [repr(names[client]) for client in sorted(clients)]
    more = f" and {len(chosen) - 100:,} more" if len(chosen) > 100 else ""
    return f"client{'s' if len(chosen) > 1 else ''} {', '.join(chosen[:100])}{more}"


def _fit_table(
    samples: Samples, splits: Sequence[Split], source: str
) -> tuple[Recipe, Tensor, list[str]]:
    rows, decimal = samples.x, samples.form["decimal"]
    train = rows.iloc[np.concatenate([split.train for split in splits])]
    columns = tables.fit_columns(train, samples.form)
    widths = [len(c["categories"]) if "categories" in c else 1 + c["flag_missing"] for c in columns]
    check_memory(source, 2 * len(rows) * sum(widths))
    recipe = {"inputs": "table", "shape": (sum(widths),), "decimal": decimal, "columns": columns}
    numeric = [column["name"] for column in columns if "categories" not in column]
    values = pd.DataFrame(
        {name: tables.numbers(rows[name], decimal) for name in numeric}, rows.index
    )
    return recipe, inputs.model_input(rows, recipe), _unit_notes(values, samples)


def _on_one_scale(samples: Samples, splits: Sequence[Split]) -> tuple[list[Split], list[str]]:
    """Name clients whose images are on another scale. The brighter must not help to set it."""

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
    return [split for split, odd in zip(splits, high[:, 0], strict=True) if not odd], notes


def _unit_notes(values: pd.DataFrame, samples: Samples) -> list[str]:
    """Name features that one client seems to measure in another unit than the others."""
    by_client = values.abs().where(values != 0).groupby(samples.client)
    levels = by_client.median().where(by_client.count() >= 10)
    notes = [
        f"{name} is typically {level.min():.3g} for {samples.client_names[level.idxmin()]!r}, but "
        f"{level.max():.3g} for {samples.client_names[level.idxmax()]!r}. Check their units."
        for name, level in levels.items()
        if level.max() > _OTHER_UNIT * level.min()
    ]
    return notes[:3]
