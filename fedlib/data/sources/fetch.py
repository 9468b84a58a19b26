"""Finding a dataset's files, or downloading them, and checking what they hold."""

import hashlib
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

from filelock import FileLock
from tqdm import tqdm

from fedlib.errors import InputError
from fedlib.files import user_cache

TIMEOUT = 10  # seconds to reach a server, which behind a firewall never answers
PAUSE = 120  # seconds that a server may stay silent in the middle of a download
_offline = ContextVar("offline", default=False)

T = TypeVar("T")


class DataUnavailable(InputError):
    """A dataset can be neither found nor downloaded."""


class WrongFile(Exception):
    """A file is not what it should be. The message says how."""


@dataclass(frozen=True)
class Remote:
    """An official file, known by its SHA-256, or by the MD5 sum that torchvision lists."""

    url: str
    sha256: str = ""
    md5: str = ""

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def obtain(self, label: str, folder: str, *others: str) -> Path:
        """A checked copy, downloaded unless it is already on this machine."""
        found = find(self.copy_in, folder, places(folder, *others))
        return found or fetched(label, self.name, self.copy_in, folder, [self._download])

    def copy_in(self, place: Path) -> Path | None:
        """The checked copy that this folder holds, if it holds one."""
        path = place / self.name
        if not path.is_file():
            return None
        self._check(path, path)
        return path

    def _download(self, target: Path) -> None:
        with downloaded(self.url, target) as part:
            self._check(part, self.name)
            part.replace(target / self.name)

    def _check(self, path: Path, called: object) -> None:
        with path.open("rb") as file:
            found = hashlib.file_digest(file, "sha256" if self.sha256 else "md5").hexdigest()
        expect(called, found, self.sha256 or self.md5)


def expect(file: object, found: str, expected: str) -> None:
    """Raise `WrongFile` unless the two checksums agree."""
    if found != expected:
        raise WrongFile(
            f"{file} is not the official file: its checksum starts {found[:12]}, not "
            f"{expected[:12]}"
        )


def cache_folder(folder: str) -> Path:
    """Where a dataset's downloads are kept. `FEDLIB_CACHE` does not move it."""
    return user_cache() / "data" / folder


def places(folder: str, *others: str) -> list[Path]:
    """The folders that may hold a dataset: under `FEDLIB_DATA`, then in the user's cache."""
    roots = [user_cache() / "data"]
    if chosen := os.environ.get("FEDLIB_DATA"):
        roots.insert(0, Path(chosen).expanduser())
    subfolders = (folder, *others, "")  # "" is the root itself
    return [root / subfolder for root in roots for subfolder in subfolders]


def find(load: Callable[[Path], T | None], folder: str, among: Sequence[Path]) -> T | None:
    """What `load` reads in the first place that has it.

    A user's wrong file is refused. A damaged download is only warned of, to be fetched again.
    """
    for place in among:
        try:
            if found := load(place):
                return found
        except WrongFile as problem:
            if place != cache_folder(folder):
                remedy = "Replace it, or move it away to have it downloaded."
                raise InputError(f"{problem}. {remedy}") from None
            warnings.warn(f"{problem}. Fetching it again.", stacklevel=2)
    return None


def fetched(
    label: str,
    wanted: str,
    load: Callable[[Path], T | None],
    folder: str,
    sources: Sequence[Callable[[Path], None]],
) -> T:
    """Download a dataset into the cache, and return what `load` reads there.

    The `sources` are tried in turn. `label` and `wanted` name the dataset and its files in errors.
    """
    target = cache_folder(folder)
    problems = []
    if _offline.get():
        raise DataUnavailable(f"{label} is not on this machine, and a dry run downloads nothing.")
    try:
        target.mkdir(parents=True, exist_ok=True)
        with FileLock(target / ".lock"):
            for abandoned in target.glob(".*.tmp*"):  # left by a process that was killed
                abandoned.unlink()
            with suppress(WrongFile):
                if found := load(target):  # another process fetched it while we waited
                    return found
            for source in sources:
                try:
                    source(target)
                    if found := load(target):
                        return found
                except WrongFile as problem:
                    problems.append(str(problem))
    except OSError as error:
        raise DataUnavailable(
            f"Cannot keep data in {target}: {error}. Make room there, or set XDG_CACHE_HOME."
        ) from None
    raise DataUnavailable(
        f"{label} is not on this machine, and could not be fetched: {'; '.join(problems)}. "
        f"Put {wanted} in {target}, or in the folder that FEDLIB_DATA names."
    )


@contextmanager
def downloaded(url: str, folder: Path) -> Iterator[Path]:
    """Yield a copy of `url`, for the block to check and move. Progress goes to stderr.

    What has come stays in `folder` if the transfer stops, and the next attempt goes on from there.
    """
    part = folder / f"{url.rpartition('/')[2]}.part"
    try:
        _transfer(url, part)
    except OSError as error:  # this includes the errors of `requests`
        kept = ", and another attempt goes on from what came" if _size(part) else ""
        raise WrongFile(f"the download of {url} failed ({error}){kept}") from None
    try:
        yield part
    except WrongFile as error:
        raise WrongFile(f"the download of {url} failed ({error}), and was not kept") from None
    finally:
        part.unlink(missing_ok=True)


def _transfer(url: str, part: Path) -> None:
    """Ask for the rest of the file for as long as each request gets further."""
    import requests

    while True:
        had = _size(part)
        headers = {"Accept-Encoding": "identity"}
        if had:
            headers["Range"] = f"bytes={had}-"
        try:
            with requests.get(url, headers=headers, stream=True, timeout=(TIMEOUT, PAUSE)) as reply:
                if reply.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                    return  # there is no more
                reply.raise_for_status()
                # A server that ignores the range sends the whole file again.
                first = had if reply.status_code == HTTPStatus.PARTIAL_CONTENT else 0
                to_come = int(reply.headers.get("Content-Length", 0))
                total = first + to_come if to_come else None  # a server need not say
                bar = tqdm(desc=part.stem, initial=first, total=total, unit="B", unit_scale=True)
                with bar, part.open("ab" if first else "wb") as file:
                    for chunk in reply.iter_content(2**13):
                        bar.update(file.write(chunk))
            return
        except requests.RequestException:
            if _size(part) <= had:
                raise


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


@contextmanager
def offline() -> Iterator[None]:
    """Within this block, data that is not on the machine is unavailable."""
    token = _offline.set(True)
    try:
        yield
    finally:
        _offline.reset(token)
