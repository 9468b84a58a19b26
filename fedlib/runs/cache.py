"""A job's folder in the cache, which is called its entry.

An entry is locked while its job runs. When the job ends, `entry.json` is written with a checksum of
each file. This is the entry's seal, and it is checked before the result is read.
"""

import atexit
import json
import shutil
import tempfile
import time
import uuid
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from fedlib.cohort.devices import explaining_a_full_card
from fedlib.cohort.relay import Share, run_together
from fedlib.errors import InputError
from fedlib.files import sha256, write_text
from fedlib.runs.job import CHECKPOINT, Job, Workspace
from fedlib.runs.keys import job_code, key
from fedlib.runs.machine import claimed_device, hardware, keep_freed_memory, one_thread
from fedlib.runs.provenance import training_versions

FORMAT = 1
FOLDER = f"jobs-v{FORMAT}"
_PROGRESS_SECONDS = 0.5  # between two reports of a job's progress


@cache
def _checksum(path: Path, size: int, changed: int) -> str:
    """`size` and `changed` are here only for `cache`, so that a changed file is read again."""
    return sha256(path)


def _fingerprint(path: Path) -> str:
    status = path.stat()
    return _checksum(path, status.st_size, status.st_ctime_ns)


@cache
def _scratch() -> Path:
    folder = tempfile.mkdtemp(prefix="fedlib-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@dataclass(frozen=True)
class CacheEntry:
    """A job, the folder for its result, and the entries of the jobs that it needs."""

    job: Job[Any]
    folder: Path
    needs: tuple["CacheEntry", ...] = ()
    cached: bool = True  # if not, the folder is a scratch one

    @classmethod
    def of(cls, job: Job[Any], root: Path, device: str | None = None) -> "CacheEntry":
        needs = tuple(cls.of(other, root, device) for other in job.needs())
        code_is_in_files = job_code(job) is not None
        if code_is_in_files and all(entry.cached for entry in needs):
            return cls(job, root / FOLDER / key(job, device), needs)
        return cls(job, _scratch() / uuid.uuid4().hex, needs, cached=False)

    @property
    def _seal(self) -> Path:
        return self.folder / "entry.json"

    @property
    def _progress(self) -> Path:
        return self.folder.with_suffix(".progress")

    def whole(self) -> bool:
        """Whether the result is there, exactly as it was written."""
        try:
            files = json.loads(self._seal.read_bytes())["files"]
            return all(_fingerprint(self.folder / name) == files[name] for name in files)
        except (OSError, ValueError, KeyError, TypeError):
            return False

    def load(self) -> Any:
        """The job's result."""
        return self.job.load(self.folder)

    def trained_on(self) -> str:
        """The hardware that finished the job."""
        return json.loads(self._seal.read_bytes())["hardware"]

    def trained_with(self) -> dict[str, str]:
        """The versions of the libraries that finished it. Early entries have none."""
        return json.loads(self._seal.read_bytes()).get("versions", {})

    def fraction(self) -> float:
        """How much of the job is done, as last reported by the process that runs it."""
        try:
            return float(self._progress.read_text())
        except (OSError, ValueError):
            return 0.0

    def fill(self, watch: Callable[[], None], share: Share, device: torch.device) -> None:
        """Run the job, unless another process has finished it while this one waited."""
        if self.cached and key(self.job, device.type) != self.folder.name:
            raise InputError(
                "A worker's code, data or kind of device differs from those that this job was "
                "sent for. Restart the kernel and the workers after changing any of them."
            )
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder.with_suffix(".lock")):
            if self.whole():
                return
            if self._seal.exists():
                message = f"The cache entry {self.folder.name} is damaged. It was recomputed."
                warnings.warn(message, stacklevel=1)
                shutil.rmtree(self.folder)
            self._run(watch, share, device)

    def _run(self, watch: Callable[[], None], share: Share, device: torch.device) -> None:
        reported = 0.0

        def progress(fraction: float) -> None:
            nonlocal reported
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                reported = time.monotonic()
                with suppress(OSError):
                    self._progress.write_text(str(float(fraction)))
                watch()

        def locate(other: Job[Any]) -> Path:
            return next(entry.folder for entry in self.needs if entry.job == other)

        self.job.run(
            Workspace.at(self.folder, device=device, progress=progress, locate=locate, share=share)
        )
        checkpoint = self.folder / CHECKPOINT
        files = {
            path.relative_to(self.folder).as_posix(): _fingerprint(path)
            for path in sorted(self.folder.rglob("*"))
            if path.is_file() and path != checkpoint
        }
        seal = {
            "format": FORMAT,
            "job": repr(self.job),
            "hardware": hardware(),
            "files": files,
            "versions": training_versions(),
        }
        write_text(self._seal, json.dumps(seal, indent=1))
        checkpoint.unlink(missing_ok=True)
        self._progress.unlink(missing_ok=True)


def fill(entries: Sequence[CacheEntry], watch: Callable[[], None] = lambda: None) -> list[str]:
    """Fill entries, in one cohort if there are several. Returns the warnings that they gave."""
    # Every run takes its locks in the same order, or two could wait for each other for ever.
    in_lock_order = sorted(entries, key=lambda entry: entry.folder)
    with one_thread(), explaining_a_full_card(), warnings.catch_warnings(record=True) as log:
        run_together([partial(e.fill, watch, device=claimed_device()) for e in in_lock_order])
    torch.cuda.empty_cache()  # another process may share the card
    return [str(warning.message) for warning in log]


def fill_on_worker(entries: Sequence[CacheEntry]) -> list[str]:
    """`fill`, after tuning the memory allocator, which must be left alone in a user's kernel."""
    keep_freed_memory()
    return fill(entries)
