"""The software and hardware that a result was made with."""

import platform
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.metadata import distributions, version
from typing import Any

from fedlib.runs.machine import hardware
from fedlib.runs.sources import PACKAGE, library_hash
from fedlib.runs.version import VERSION

TRAINING_LIBRARIES = ("torch", "numpy")
_LIBRARIES = (*TRAINING_LIBRARIES, "scipy", "scikit-learn", "pandas", "matplotlib")


def training_versions() -> dict[str, str]:
    """For a job's entry in the cache."""
    return {name: _version(name) for name in TRAINING_LIBRARIES}


def _version(name: str) -> str:
    """That of the code which is running, even if the package was upgraded since its import."""
    return str(getattr(sys.modules.get(name), "__version__", None) or version(name))


def provenance(trained_with: Iterable[Mapping[str, str]] = ()) -> dict[str, Any]:
    """For a notebook's record in the manifest.

    A cached job outlives an upgrade, so `versions` names the libraries that trained the jobs.
    Where those that are installed now differ, `reported_with` has them.
    """
    installed = {"python": platform.python_version(), "fedlib": VERSION}
    for name in _LIBRARIES:
        installed[name] = _version(name)
    used = defaultdict(set)
    for versions in trained_with:
        for name in TRAINING_LIBRARIES:
            used[name].add(versions.get(name) or "unrecorded")
    trained = {name: ", ".join(sorted(found)) for name, found in used.items()}
    upgraded = {name: installed[name] for name in trained if trained[name] != installed[name]}
    record: dict[str, Any] = {"versions": installed | trained}
    if upgraded:
        record["reported_with"] = upgraded
    record.update(commit=_commit(), code=library_hash()[:16], hardware=hardware())
    return record


def requirements() -> str:
    """The version of every installed package, as a file for `pip install -r`."""
    pins = set()
    for distribution in distributions():
        about = distribution.metadata
        if about["Name"] != "fedlib":
            # Indexes know no local version, such as "+cpu".
            public_version = about["Version"].partition("+")[0]
            pins.add(f"{about['Name']}=={public_version}")
    system = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    heading = f"# {system}. Take fedlib itself from the commit in manifest.json."
    return "\n".join([heading, *sorted(pins, key=str.lower), ""])


def _commit() -> str | None:
    root = PACKAGE.parent

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(root), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    if (root / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            edited = git("status", "--porcelain", "--", "fedlib")
            return git("rev-parse", "HEAD") + ("+edits" if edited else "")
    return None
