"""The record of a folder in format 1 or 2, as today's format would hold it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedlib.userfiles import inputs
from fedlib.userfiles.personalizing.features.column_fits import Column
from fedlib.userfiles.personalizing.saving.loader import SOURCE, Layers
from fedlib.userfiles.personalizing.saving.saved_models import (
    ABOUT,
    damaged,
    find_model,
    model_note,
)

# The first release read only arrays of images, and did not say so.
_UNSTATED = {"inputs": "arrays", "channels_last": False, "dark_ground": False}
# These formats do not record what share of a column's values was unknown, so we allow this much.
_UNKNOWN = 0.5


def migrated(saved: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A record that gives every sample the input that it always had."""
    old: dict[str, Any] = {**_UNSTATED, "other_files": [SOURCE], **saved}
    try:
        record = _described(old)
        held = _held_categories(old, folder)
        if old["inputs"] == "table" or "columns" in old:
            columns = [
                _column(c, old["format"], held.get(j, {})) for j, c in enumerate(old["columns"])
            ]
            empty = [float(_had_empty_cells(column)) for column in columns]
            record["columns"] = columns
            record["usual"] = {
                "empty": empty,
                "unknown": [_UNKNOWN] * len(columns),
                "held": [0] * len(columns),
            }
        else:
            peaks = np.ravel(old.get("peak", 0))
            for key in ("white", "mean", "std"):
                record[key] = old[key]
            record["peak"] = [peaks.min(), peaks.max()] if peaks.any() else []
    except KeyError as error:
        raise damaged(folder / ABOUT, f"it has no {error}") from None
    except (TypeError, AttributeError) as error:
        raise damaged(folder / ABOUT, str(error)) from None
    return record | {"layers": _layers_in_source(folder)}


def _described(old: Mapping[str, Any]) -> dict[str, Any]:
    """What is the same in every format."""
    same = ["format", "classes", "shape", "files", "other_files", *_UNSTATED]
    if old["inputs"] == "table":
        same.append("decimal")
        if old["format"] == 2:
            same.append("client")
    return {key: old[key] for key in same} | {"checksums": {}}


def _held_categories(old: Mapping[str, Any], folder: Path) -> dict[int, dict[int, str]]:
    """Format 2 kept each client's categories in its model's file: digests by column and place."""
    held: dict[int, dict[int, str]] = {}
    if old["format"] == 2 and old["inputs"] == "table":
        for path in filter(None, (find_model(folder, name) for name in old["files"].values())):
            for column, place, digest in model_note(path, "categories") or []:
                held.setdefault(column, {})[place] = digest
    return held


def _column(old: Column, format: int, held: Mapping[int, str]) -> Column:
    if "categories" in old:
        return _category_column(old, format, held)
    return _number_column(old, format)


def _category_column(old: Column, format: int, held: Mapping[int, str]) -> Column:
    column = {"name": old["name"], "caseless": old.get("caseless", False)}
    count = len(old["categories"])
    column["other"] = [0.0] * count
    if format == 1:
        column["categories"] = [inputs.digest(word, column) for word in old["categories"]]
    else:
        column["categories"] = [held.get(place) for place in range(count)]
    return column


def _number_column(old: Column, format: int) -> Column:
    kept = {key: old[key] for key in ("name", "fill", "flag_missing", "mean", "std")}
    if format == 1:
        curve = _straight_line(old["mean"], old["std"])
    else:
        curve = {key: old[key] for key in ("quantiles", "ranks", "magnitudes")}
    return {**kept, "codes": [], "other": [], "unit_ranks": [], **curve}


def _straight_line(mean: float, std: float) -> Column:
    """Format 1 did not rank, and its mean and deviation are all that tells of the usual sizes."""
    ends = [mean - 1e6 * std, mean + 1e6 * std]
    reach = 4 if abs(mean) > std else 40  # a column of mostly zeros has its other values far out
    sizes = np.array([max(abs(mean) - reach * std, std / 1000), abs(mean) + reach * std])
    smallest, largest = inputs.magnitudes(sizes)
    return {
        "quantiles": ends,
        "ranks": ends,
        "magnitudes": np.arange(smallest, largest + 1).tolist(),
    }


def _had_empty_cells(column: Column) -> bool:
    if "categories" in column:
        return inputs.digest("", column) in column["categories"]
    return column["flag_missing"]


def _layers_in_source(folder: Path) -> Layers:
    """These formats spelt the network out only in client_model.py, which is read and never run."""
    path = folder / SOURCE
    if not path.is_file():
        return []
    source = path.read_text("utf-8", errors="replace")
    if "def prepare(" not in source:  # which follows the network
        raise damaged(path, "it ends too early")
    return re.findall(r"^ +(\w+)=nn\.(\w+\(.*\)),$", source, re.MULTILINE)
