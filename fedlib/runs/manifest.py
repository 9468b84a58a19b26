"""A results folder: each notebook's files land together, with a record of how they were made."""

import json
import platform
import subprocess
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock

from fedlib.errors import InputError
from fedlib.files import atomic
from fedlib.report.page import page
from fedlib.runs.machine import hardware

FORMAT = 1
_LIBRARIES = ("fedlib", "torch", "numpy", "scipy", "scikit-learn", "pandas", "matplotlib")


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


def publish(out: Path, notebook: str, record: dict[str, Any], files: Mapping[str, bytes]) -> None:
    """Write everything aside first, so that a full disk replaces nothing."""
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / ".lock"), ExitStack() as renames:
        notebooks = dict(sorted((read(out) | {notebook: record}).items()))
        manifest = json.dumps({"format": FORMAT, "notebooks": notebooks}, indent=1) + "\n"

        def text(name: str) -> str:
            with suppress(FileNotFoundError):
                return (files.get(name) or (out / name).read_bytes()).decode()
            return ""

        # Renames happen in reverse, so the manifest vouches only for files that are in place.
        index = {"manifest.json": manifest.encode(), "index.html": page(notebooks, text).encode()}
        for name, content in (index | dict(files)).items():
            renames.enter_context(atomic(out / name)).write_bytes(content)


def provenance() -> dict[str, Any]:
    """The software and hardware of this run."""
    return {
        "versions": {"python": platform.python_version()} | {n: version(n) for n in _LIBRARIES},
        "commit": _commit(),
        "hardware": hardware(),
    }


def _commit() -> str | None:
    root = Path(__file__).resolve().parents[2]

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(root), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    if (root / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            edited = git("status", "--porcelain", "--", "fedlib")
            return git("rev-parse", "HEAD") + ("+edits" if edited else "")
    return None
