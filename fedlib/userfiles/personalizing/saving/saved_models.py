"""Finding a saved folder's files, trusting only those that are whole, and running a model.

client_model.py is given a copy of this file, so it imports nothing of fedlib.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open

ABOUT = "personalize.json"
_BATCH = 256


def parsed_record(folder: Path) -> dict[str, Any]:
    """personalize.json as it is, with nothing checked but its format."""
    try:
        record = json.loads((folder / ABOUT).read_bytes())
    except OSError as error:
        raise ValueError(
            f"{folder} is not a whole folder that personalize saved: {ABOUT} cannot be read "
            f"({error.strerror}). Check the path, and give the folder before the data."
        ) from None
    except (ValueError, RecursionError) as error:
        raise damaged(folder / ABOUT, str(error)) from None
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise damaged(folder / ABOUT, "it states no format")
    return record


def verified_record(record: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The record, if it is just what was saved."""
    if record.get("checksum") != record_checksum(record):
        raise damaged(folder / ABOUT, "it is not what was saved")
    return record


def record_checksum(record: Mapping[str, Any]) -> str:
    """A checksum of the record's values, which other line endings or indents do not change."""
    text = json.dumps({key: value for key, value in record.items() if key != "checksum"})
    uniform = json.dumps(json.loads(text, parse_int=float), sort_keys=True)
    return hashlib.sha256(uniform.encode()).hexdigest()


def damaged(path: Path, reason: str) -> ValueError:
    return ValueError(f"{path} is damaged ({reason}). Copy it again from the folder it came from.")


def find_model(folder: Path, name: str) -> Path | None:
    """A model's file lies in models/, or beside the record if a site was handed three files."""
    for path in (folder / "models" / name, folder / name):
        if path.is_file():
            return path
    return None


def verified_model(folder: Path, name: str, record: Mapping[str, Any]) -> Path:
    """The path of a model's file, if it is the very one that was saved with this record."""
    path = find_model(folder, name)
    if path is None:
        raise ValueError(f"{name} is missing from {folder} and its folder models. Copy it there.")
    try:
        checksum = hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError as error:
        raise ValueError(f"{path} cannot be read ({error.strerror}). Get access to it.") from None
    if checksum != record["checksums"].get(name, checksum):  # earlier formats kept none
        raise ValueError(
            f"{path} is not the model that was saved with this {ABOUT}: it is damaged, or from "
            "another run. Copy both again from one folder."
        )
    return path


def model_note(path: Path, key: str) -> Any:
    """What a model's file keeps beside its weights for its own client alone, or None."""
    try:
        with safe_open(path, "pt") as file:
            return json.loads((file.metadata() or {}).get(key, "null"))
    except Exception as error:  # a damaged file can make the parser raise anything
        raise damaged(path, str(error)) from None


def probabilities(network: Any, x: torch.Tensor, rows: Sequence[Any], path: Path) -> np.ndarray:
    """What a network, loaded from `path`, says of these rows. No answer is NaN."""
    with torch.no_grad():
        logits = torch.cat([network(batch.clone()) for batch in x.split(_BATCH)])
    answers = logits.double().softmax(dim=1).numpy()
    broken = np.flatnonzero(~np.isfinite(answers).all(axis=1))
    if len(broken):
        raise ValueError(
            f"{path} gives no finite answer for {len(broken):,} of {len(x):,} samples, such as row "
            f"{rows[broken[0]]}. Look for extreme values there, or copy or train the model again."
        )
    return answers
