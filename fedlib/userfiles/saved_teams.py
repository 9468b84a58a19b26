"""A team as one JSON file. It names the checkpoints where they lie, and copies none."""

import json
import os
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from fedlib.errors import InputError
from fedlib.files import sha256, write_text

FORMAT = 1


def write_team(
    path: Path, method: str, table: pd.DataFrame, models: list[Path], counts: Tensor | None
) -> None:
    """Paths are kept relative to the file, so that it can move along with its market."""
    members = [model for model, weight in zip(models, table["weight"], strict=True) if weight]
    record = {
        "format": FORMAT,
        "method": method,
        "table": table.to_dict("list"),
        "models": [os.path.relpath(model.resolve(), path.parent.resolve()) for model in models],
        "checksums": list(map(sha256, members)),
        "counts": None if counts is None else counts.tolist(),
    }
    write_text(path, json.dumps(record, indent=1) + "\n")


def read_team(path: Path) -> tuple[Any, ...]:
    """`Team`'s fields. Every member must be the very file that was chosen."""
    try:
        record = json.loads(path.read_bytes())
        written = int(record["format"])
        if written <= FORMAT:
            table, models = (
                pd.DataFrame(record["table"]),
                [path.parent / m for m in record["models"]],
            )
            members = [m for m, weight in zip(models, table["weight"], strict=True) if weight]
            checksums = dict(zip(members, record["checksums"], strict=True))
            counts = torch.tensor(record["counts"]) if record["counts"] else None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a saved team ({error}). Check the path.") from None
    if written > FORMAT:
        raise InputError(f"{path} was saved by a newer fedlib. Upgrade to read it.")
    for member, checksum in checksums.items():
        if not member.is_file() or sha256(member) != checksum:
            raise InputError(
                f"{member} is missing, or has changed since the team was saved. Put it back, or "
                "select again."
            )
    return record["method"], members, table, counts, models
