"""A folder of clients' models, which `predict` and plain PyTorch can both load."""

import hashlib
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from safetensors.torch import save
from torch import Tensor

from fedlib.errors import InputError
from fedlib.files import csv_text, safe_name, write_together
from fedlib.userfiles.personalizing.saving import earlier_formats, saved_models
from fedlib.userfiles.personalizing.saving.loader import SOURCE
from fedlib.userfiles.personalizing.saving.saved_models import ABOUT

FORMAT = 3
TABLE, PREDICTIONS, SHARED = "clients.csv", "predictions.csv", "shared.safetensors"


def claim(out: Path, clients: Sequence[str], others: Iterable[str]) -> dict[str, str]:
    """Check that the models and these other files can be written, and name each client's file."""
    with _writing(out):
        (out / "models").mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out / "models").close()
    ignores_case = (out / "MODELS").exists()  # true where the disk takes "MODELS" for "models"
    files, taken = {}, set()
    for number, client in enumerate(clients):
        name = safe_name(client)
        suffix = f"~{number}" if ignores_case and name.lower() in taken else ""
        files[client] = f"{name}{suffix}.safetensors"
        taken.add(name.lower())
    names = {ABOUT, TABLE, *others, *(f"models/{name}" for name in files.values())}
    for name in sorted(names - _earlier(out)):
        if (out / name).exists():
            raise InputError(
                f"{out / name} was not written by fedlib, and would be overwritten. Move it, or "
                "choose another folder."
            )
    return files


def write_models(
    out: Path,
    table: pd.DataFrame,
    states: Iterable[dict[str, Tensor]],
    others: Mapping[str, bytes],
    about: Mapping[str, Any],
) -> None:
    """Replace what an earlier run wrote to `out`, and nothing else."""
    files = claim(out, table["client"].tolist(), others)
    record = {"format": FORMAT, **about, "files": files, "other_files": list(others)}
    # Every site gets the record, so what is usual at one site goes into its own model's file.
    usual = record.pop("usual_by_client", [None] * len(files))

    def contents() -> Iterator[tuple[str, bytes]]:
        # The first file yielded is put in place last, so the table marks the folder as finished.
        yield TABLE, csv_text(table).encode()
        checksums = {}
        for name, state, own in zip(files.values(), states, usual, strict=True):
            content = model_file(state, own)
            checksums[name] = hashlib.sha256(content).hexdigest()
            yield f"models/{name}", content
        if SHARED in others:
            checksums[SHARED] = hashlib.sha256(others[SHARED]).hexdigest()
        yield from others.items()
        # The record is put in place first, so that a kill leaves no file that it does not list.
        yield ABOUT, _record_file(record | {"checksums": checksums})

    earlier = _earlier(out)
    with _writing(out):
        write_together(((out / name, content) for name, content in contents()), 0o600)
        outdated = {out / name for name in earlier - _earlier(out)}
        for path in outdated & {*out.glob("*"), *out.glob("models/*")}:
            path.unlink()


def model_file(state: Mapping[str, Tensor], usual: object = None) -> bytes:
    """A state dict as a safetensors file.

    Its metadata has a single key. Several would be written in a random order, and the same model
    would then not always give the same bytes.
    """
    tensors = {key: tensor.cpu().contiguous() for key, tensor in state.items()}
    return save(tensors, {"usual": json.dumps(usual)} if usual else {"format": "pt"})


def _record_file(record: Mapping[str, Any]) -> bytes:
    plain = json.loads(json.dumps(record, default=_as_json))
    plain["checksum"] = saved_models.record_checksum(plain)
    return (json.dumps(plain, indent=1) + "\n").encode()


def read_record(folder: Path) -> dict[str, Any]:
    """personalize.json, as today's format holds it, or a ValueError that names a damaged file."""
    record = saved_models.parsed_record(folder)
    if record["format"] > FORMAT:
        raise ValueError(f"{folder} was saved by a newer fedlib. Upgrade to read it.")
    if record["format"] < FORMAT:
        return earlier_formats.migrated(record, folder)
    return saved_models.verified_record(record, folder)


def _as_json(value: object) -> object:
    """A setting may be a NumPy number or, in a user's own method, any object."""
    return value.item() if isinstance(value, np.generic) else str(value)


@contextmanager
def _writing(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"Cannot write to {out} ({error.strerror}). Choose another folder."
        raise InputError(message) from None


def _earlier(out: Path) -> set[str]:
    try:
        record = json.loads((out / ABOUT).read_bytes())
        models = (f"models/{name}" for name in record["files"].values())
        return {ABOUT, TABLE, *models, *record.get("other_files", [SOURCE])}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return set()
