"""Where the notebooks are, and where results go."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedlib.files import safe_name

_PACKAGE = Path(__file__).resolve().parents[1]


def checkout(*others: Path) -> Path | None:
    """The folder with editable notebooks that the caller is in, else the first among `others`."""
    for folder in (Path.cwd(), *Path.cwd().parents, *others):
        if (folder / "notebooks" / "00_overview.ipynb").is_file():
            return folder
    return None


def notebook_folder() -> Path:
    """A checkout's notebooks, edits included, else the packaged ones."""
    root = checkout(_PACKAGE.parent)
    return root / "notebooks" if root else _PACKAGE / "_notebooks"


def default_out(profile: str, changes: Mapping[str, Any]) -> Path:
    """`results/<profile>`, with a suffix for each override so that none replaces a plain run."""
    parts = [profile]
    overrides = {name: value for name, value in changes.items() if value is not None}
    if "dataset" in overrides:  # it comes first, and without its name
        parts.append(Path(overrides.pop("dataset")).stem)
    for name in sorted(overrides):
        parts.append(name + _words(overrides[name]))
    root = os.environ.get("FEDLIB_RESULTS") or (checkout() or Path.cwd()) / "results"
    return Path(root) / safe_name("-".join(parts))


def _words(value: Any) -> str:
    if isinstance(value, list):
        return "_".join(map(_words, value)) + "_"
    return str(getattr(value, "__name__", value))  # a class or function from a cell has one


def is_committed(folder: Path) -> bool:
    """Whether this is a built-in profile's results folder that came with a checkout."""
    profile = folder.parent.parent / "fedlib" / "profiles" / f"{folder.name}.yaml"
    return folder.name != "smoke" and profile.is_file() and (folder / "manifest.json").exists()
