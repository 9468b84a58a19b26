"""The software and hardware that a result was made with."""

import platform
import subprocess
from contextlib import suppress
from importlib.metadata import distributions, version
from typing import Any

from fedlib.runs.machine import hardware
from fedlib.runs.sources import PACKAGE, library_hash
from fedlib.runs.version import VERSION

_LIBRARIES = ("torch", "numpy", "scipy", "scikit-learn", "pandas", "matplotlib")


def provenance() -> dict[str, Any]:
    """For a notebook's record in the manifest."""
    ours = {"python": platform.python_version(), "fedlib": VERSION}
    return {
        "versions": ours | {name: version(name) for name in _LIBRARIES},
        "commit": _commit(),
        "code": library_hash()[:16],
        "hardware": hardware(),
    }


def requirements() -> str:
    """The version of every installed package, as a file for `pip install -r`."""
    installed = (m for each in distributions() if (m := each.metadata)["Name"] != "fedlib")
    # Indexes know no local version, such as "+cpu".
    pins = {f"{m['Name']}=={m['Version'].partition('+')[0]}" for m in installed}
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
