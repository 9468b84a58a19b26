"""From a user's data to each client's split."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedlib.data import DATASETS, DataUnavailable, Split, load_dataset
from fedlib.data.partitions import groups
from fedlib.data.sources import npz
from fedlib.data.sources.samples import Samples
from fedlib.errors import InputError
from fedlib.seeds import stream
from fedlib.userfiles import tables
from fedlib.userfiles.image_folders import read_folder
from fedlib.userfiles.scores import client_list

HELD_OUT = 0.3  # pFedLA's test share
VALIDATION = 0.2  # of what is left
_OTHER_TABLES = (".xlsx", ".xls", ".ods", ".parquet", ".sav", ".dta", ".json")


def located(data: Any) -> Any:
    """Data in memory as it is, or else its path, which exists and is of a kind that is read."""
    if isinstance(data, Mapping | pd.DataFrame | np.ndarray):
        return data
    if not (path := Path(data).expanduser()).exists():
        raise DataUnavailable(
            f"{path.absolute()}: there is no such file or folder. Check the path."
        )
    if path.is_file() and path.suffix.lower() in _OTHER_TABLES:
        raise InputError(f"{path} is not read as it is. Save the table as CSV.")
    return path


def read_samples(
    data: Any, columns: Mapping[str, Any], image_size: int | None, validation: bool
) -> Samples:
    """Arrays, a table, a folder of images, or a dataset's name.

    `columns` has what the user gave for "label", "client" and the other roles: a name or several.
    """
    named = {
        flag: [str(name) for name in (names if isinstance(names, list | tuple) else [names])]
        for flag, names in columns.items()
        if names not in (None, (), [])
    }
    built_in = isinstance(data, str) and data in DATASETS
    data = data if built_in else located(data)
    is_path = isinstance(data, Path)
    suffix = data.suffix.lower() if is_path and data.is_file() else None
    if image_size is not None and not (is_path and data.is_dir()):
        raise InputError("An image size is only for a folder of images. Leave it out.")
    if isinstance(data, pd.DataFrame) or suffix in (".csv", ".tsv", ".txt") or named:
        if not isinstance(data, pd.DataFrame) and suffix in (None, ".npz"):
            raise InputError(f"--{next(iter(named))} names a column of a table. Leave it out.")
        if not {"label", "client"} <= named.keys():
            raise InputError(
                f"{data if is_path else 'This'} is a table. Name its columns with --label and "
                "--client (label= and client= in Python)."
            )
        return tables.read_table(data, named)
    if built_in:
        known = load_dataset(data)
        part = np.where(np.arange(len(known)) < known.n_train, "train", "test")
        form = {"inputs": "arrays", "channels_last": False}
        clients, places = (known.client, known.client_names), {"sample": np.arange(len(known))}
        return Samples(known.pixels, part, known.y, known.class_names, *clients, form, [], places)
    if not is_path:
        return npz.samples_of(data, validation)
    return read_folder(data, image_size) if data.is_dir() else npz.read_samples(data, validation)


def describe(samples: Samples) -> str:
    """The role that each column got, and each class with its count."""
    lines = [
        f"  {role}: {', '.join(name for name in samples.roles if samples.roles[name] == role)}"
        for role in dict.fromkeys(samples.roles.values())
    ]
    if samples.group:
        lines.append(f"Rows with the same {samples.group} stay on one side of every split.")
    counts = zip(samples.class_names, np.bincount(samples.y), strict=False)
    classes = ", ".join(f"{name} ({count:,})" for name, count in counts)
    return "\n".join([*["Columns"] * bool(lines), *lines, f"Classes: {classes}"])


def split_clients(samples: Samples, seed: int, validation: bool) -> tuple[list[Split], list[str]]:
    """Each client's samples, with whole subjects held out for any part that it lacks; and notes."""
    if samples.client is None:
        raise InputError("There is no array client_train. Add it, with each sample's client.")
    names, owned = samples.client_names, groups(samples.client, len(samples.client_names))
    subject = np.arange(len(samples.y)) if samples.subject is None else samples.subject
    side, turn = np.empty(subject.max() + 1, "U5"), np.zeros(subject.max() + 1, int)
    side[subject] = samples.part
    for i in np.flatnonzero(side[subject] != samples.part):
        raise InputError(
            f"{samples.group} {samples.x[samples.group].iloc[i]!r:.40} has rows in both "
            f"{samples.part[i]} and {side[subject[i]]}, which flatters the models. Move them to "
            "one part, or drop the column that splits the rows with --ignore."
        )

    def rows_of(client: int, part: str) -> np.ndarray:
        rows = owned[client][side[subject[owned[client]]] == part]
        return rows[np.argsort(turn[subject[rows]], kind="stable")]

    def hold_out(part: str, share: float, purpose: str) -> list[int]:
        lacking = [client for client in range(len(names)) if not len(rows_of(client, part))]
        for client in lacking:
            # A subject that another client holds out is held out here too.
            train, held = (pd.unique(subject[rows_of(client, p)]) for p in ("train", part))
            drawn = stream(seed, purpose, names[client]).permutation(train)
            side[drawn[: max(0, round(share * (len(train) + len(held))) - len(held))]] = part
            turn[drawn] = np.arange(len(drawn))
        return lacking

    untested = hold_out("test", HELD_OUT, "held out")
    if validation:
        hold_out("val", VALIDATION, "validation")
    splits = [Split(*(rows_of(client, part) for part in npz.PARTS)) for client in range(len(names))]
    for name, rows, split in zip(names, owned, splits, strict=True):
        if len(split.train) < 2 or not len(split.test):
            train, test = (np.sum(samples.part[rows] == part) for part in ("train", "test"))
            whose = f", from {len(set(subject[rows]))} subject(s)" if samples.group else ""
            raise InputError(
                f"client {name!r} has {train} training and {test} test samples{whose}, but needs "
                "two to train on and one to test on. Remove it, or merge it with another."
            )
    if validation and not any(len(split.val) for split in splits):
        raise InputError("No client has a sample to validate on. Give --rounds and one --method.")
    notes = [
        f"There are no test {'arrays' if samples.form['inputs'] == 'arrays' else 'samples'} for "
        f"{'any client' if len(untested) == len(names) else client_list(untested, names)}, so a "
        f"random {HELD_OUT:.0%} of each one's {'subjects' if samples.group else 'samples'} was "
        "held out for testing."
    ]
    return splits, notes if untested else []
