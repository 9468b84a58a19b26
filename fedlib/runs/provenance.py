"""The software and hardware that a result was made with."""

import hashlib
import platform
import subprocess
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distribution, version
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from fedlib.runs.machine import hardware
from fedlib.runs.sources import PACKAGE, library_hash

_LIBRARIES = ("fedlib", "torch", "numpy", "scipy", "scikit-learn", "pandas", "matplotlib")


def provenance() -> dict[str, Any]:
    """For a notebook's record in the manifest."""
    return {
        "versions": {"python": platform.python_version()} | {n: version(n) for n in _LIBRARIES},
        "commit": _commit(),
        "code": hashlib.sha256("".join(library_hash()).encode()).hexdigest()[:16],
        "hardware": hardware(),
    }


def requirements() -> str:
    """The installed version of all that fedlib depends on, as a file for `pip install -r`."""
    versions: dict[str, str] = {}
    seen: set[tuple[str, str]] = set()

    def visit(name: str, extra: str) -> None:
        if (name, extra) not in seen:
            seen.add((name, extra))
            with suppress(PackageNotFoundError):  # an extra that is not installed
                package = distribution(name)
                versions[name] = Version(package.version).public  # indexes know no "+cpu"
                for needed in map(Requirement, package.requires or ()):
                    if not needed.marker or needed.marker.evaluate({"extra": extra}):
                        for its_extra in ("", *needed.extras):
                            visit(canonicalize_name(needed.name), its_extra)

    for extra in ("dask", "femnist"):
        visit("fedlib", extra)
    del versions["fedlib"]
    system = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    pins = "".join(f"{name}=={number}\n" for name, number in sorted(versions.items()))
    return f"# {system}. Take fedlib itself from the commit in manifest.json.\n{pins}"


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
