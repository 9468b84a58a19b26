"""Check a rerun against other results, such as those that came with the checkout."""

import io
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile

from fedlib.experiments.papers import GUIDE
from fedlib.report import Folder, compare
from fedlib.report.comparison import Comparison
from fedlib.runs import manifest
from fedlib.runs.folders import checkout, is_committed


def compare_folders(first: Path, second: Path, first_name: str = "") -> Comparison:
    """What differs between two results folders, and which numbers and verdicts moved."""
    before = Folder(first, manifest.read(first), name=first_name)
    return compare(before, Folder(second, manifest.read(second)), GUIDE)


@contextmanager
def committed_copy(name: str) -> Iterator[Path | None]:
    """The tables of `results/<name>` as git has them or, outside a repository, as they are now."""
    root = checkout(Path(__file__).resolve().parents[2])
    if not root or not is_committed(root / "results" / name):
        yield None
        return
    folder = root / "results" / name
    with TemporaryDirectory() as scratch:
        if (root / ".git").exists() and shutil.which("git"):
            command = ["git", "archive", "--format=zip", "-0", "HEAD", "manifest.json", "tables"]
            archive = subprocess.run(command, cwd=folder, capture_output=True, check=False)
            if archive.returncode == 0:
                with ZipFile(io.BytesIO(archive.stdout)) as files:
                    files.extractall(scratch)
        else:
            shutil.copytree(folder, scratch, dirs_exist_ok=True)
        yield Path(scratch)
