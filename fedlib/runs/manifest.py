"""A results folder: each notebook's files land together, with a record of how they were made."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from fedlib.errors import InputError
from fedlib.files import write_together

FORMAT = 1
_ORIGIN = ("profile", "parameters", "seeds", "data", "commit", "finished")
_COMMON_NAMES = ("index.html", "requirements.txt")  # we write these, and so do many other people

Pages = Callable[[Path, Mapping[str, Any], Mapping[str, bytes]], dict[str, bytes]]
"""Makes the pages, by name, from the folder, its records and the files about to be written."""


def read(out: Path) -> dict[str, Any]:
    """The records of the notebooks that have finished, by name."""
    path = out / "manifest.json"
    if not path.exists():
        return {}
    try:
        manifest = json.loads(path.read_bytes())
        written, notebooks = int(manifest["format"]), dict(manifest["notebooks"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is not a fedlib manifest. Move it away, or choose another output folder."
        ) from error
    if written > FORMAT:
        raise InputError(f"{path} was written by a newer fedlib. Upgrade, or write elsewhere.")
    return notebooks


def check_usable(out: Path) -> None:
    """Refuse, before any training, a folder where the results would replace someone's files."""
    taken = [name for name in _COMMON_NAMES if (out / name).exists()]
    # The lock comes first, since a notebook that is writing here now has no manifest yet.
    is_ours = (out / ".lock").exists() or (out / "manifest.json").exists()
    if taken and not is_ours:
        raise InputError(
            f"{out} holds no results, but has a file {taken[0]}, which they would replace. "
            "Choose a new or empty output folder."
        )
    read(out)


def origins(records: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """For each table and figure, its notebook and the profile, seeds and data that made it."""
    return {
        id: {"notebook": notebook} | record.get("kept", {}).get(id, _origin(record))
        for notebook, record in records.items()
        for id in record["outputs"]
    }


def table_checksum(text: str) -> str | None:
    """What a record's `read` holds for a table. None stands for one that the folder lacks."""
    return hashlib.sha256(text.encode()).hexdigest()[:16] if text else None


def add_record(
    out: Path,
    notebook: str,
    record: dict[str, Any],
    files: Mapping[str, bytes],
    pages: Pages,
    keep_earlier: bool,
) -> None:
    """Write a notebook's files and record.

    With `keep_earlier`, the outputs of its last run that this one did not make stay listed.
    """
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / ".lock"):
        records = read(out)
        if keep_earlier and notebook in records:
            record = _merge(records[notebook], record)
        records = dict(sorted((records | {notebook: record}).items()))
        _mark_stale(out, records, files)
        manifest = json.dumps({"format": FORMAT, "notebooks": records}, indent=1) + "\n"
        # Listed first, the manifest is moved in last, once all that it names is there.
        contents = {"manifest.json": manifest.encode(), **pages(out, records, files), **files}
        write_together((out / name, content) for name, content in contents.items())


def rewrite_pages(out: Path, pages: Pages) -> list[Path]:
    """Make a folder's pages again from its manifest and tables, and return their paths."""
    with FileLock(out / ".lock"):
        contents = {out / name: page for name, page in pages(out, read(out), {}).items()}
        write_together(contents.items())
    return list(contents)


def _mark_stale(out: Path, records: dict[str, Any], files: Mapping[str, bytes]) -> None:
    """In each record, list the tables that its notebook read and that have changed since."""
    made = origins(records)

    def checksum_now(id: str) -> str | None:
        name = f"tables/{id}.csv"
        if id in made and name in files:
            return table_checksum(files[name].decode())
        if id in made and (out / name).exists():
            return table_checksum((out / name).read_bytes().decode())
        return None

    for record in records.values():
        if inputs := record.get("read"):
            record["stale"] = [id for id, then in inputs.items() if checksum_now(id) != then]


def _origin(record: Mapping[str, Any]) -> dict[str, Any]:
    return {name: record.get(name) for name in _ORIGIN}


def _merge(earlier: dict[str, Any], record: dict[str, Any]) -> dict[str, Any]:
    """A partial run's record, with the outputs of the earlier run that it did not make again."""
    old, new = earlier["outputs"], record["outputs"]
    # An output is a table, a figure or both. It is left over if either was not made again.
    left = [id for id in old if old[id].keys() - new.get(id, {}).keys()]
    if not left:
        return record
    if not new:
        return earlier
    return record | {
        "outputs": {id: old.get(id, {}) | new.get(id, {}) for id in old | new},
        "kept": {id: earlier.get("kept", {}).get(id, _origin(earlier)) for id in left},
        "read": record.get("read", {}) | earlier.get("read", {}),
    }
