"""A user's data, in any of its forms, as labelled samples."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedlib.data import DATASETS, DataUnavailable, load_dataset
from fedlib.data.sources import npz
from fedlib.data.sources.samples import Samples, check_labels
from fedlib.errors import InputError, naming
from fedlib.userfiles.personalizing.reading import tables
from fedlib.userfiles.personalizing.reading.image_folders import (
    check_not_a_file_for_each_site,
    read_folder,
)

_OTHER_TABLES = (".xlsx", ".xls", ".ods", ".parquet", ".sav", ".dta", ".json")


def located(data: Any) -> Any:
    """Data in memory as it is, or else its path, which exists and is of a kind that is read."""
    if isinstance(data, Mapping | pd.DataFrame | np.ndarray):
        return data
    path = Path(data).expanduser()
    if not path.exists():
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
    named = {}
    for flag, given in columns.items():
        if given not in (None, (), []):
            names = given if isinstance(given, list | tuple) else [given]
            named[flag] = [str(name) for name in names]
    built_in = isinstance(data, str) and data in DATASETS
    data = data if built_in else located(data)
    is_path = isinstance(data, Path)
    suffix = data.suffix.lower() if is_path and data.is_file() else None
    if image_size is not None and not (is_path and data.is_dir()):
        raise InputError("An image size is only for a folder of images. Leave it out.")
    if isinstance(data, pd.DataFrame) or suffix in (".csv", ".tsv", ".txt") or named:
        if is_path and data.is_dir():
            check_not_a_file_for_each_site(data)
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
    if is_path and data.is_dir():
        return read_folder(data, image_size)
    samples = npz.read_samples(data, validation) if is_path else npz.samples_of(data, validation)
    with naming(data if is_path else "The data"):
        check_labels(dict(zip(samples.class_names, np.bincount(samples.y), strict=True)))
    return samples


def describe(samples: Samples) -> str:
    """The role that each column got, what is kept together, and each class with its count."""
    lines = ["Columns"] if samples.roles else []
    for role in dict.fromkeys(samples.roles.values()):
        names = [name for name in samples.roles if samples.roles[name] == role]
        lines.append(f"  {role}: {', '.join(names)}")
    if samples.group:
        which = "Rows with" if samples.roles else "Images in"
        lines.append(f"{which} the same {samples.group} stay on one side of every split.")
    if samples.copies:
        lines.append(
            f"Copies of an earlier sample: {samples.copies:,}. Identical samples stay on one side "
            "of every split."
        )
    counts = zip(samples.class_names, np.bincount(samples.y), strict=False)
    lines.append("Classes: " + ", ".join(f"{name} ({count:,})" for name, count in counts))
    return "\n".join(lines)
