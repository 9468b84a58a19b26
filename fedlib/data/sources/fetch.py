"""Finding a dataset's files, or downloading them, and checking what they hold."""

import hashlib
import http.client
import os
import socket
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from fedlib.errors import InputError
from fedlib.files import atomic, user_cache

TIMEOUT = 10  # seconds of silence before a server is given up on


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

    def check(self, path: Path) -> None:
        with path.open("rb") as file:
            found = hashlib.file_digest(file, "sha256" if self.sha256 else "md5").hexdigest()
        expect(found, self.sha256 or self.md5)


def expect(found: str, expected: str) -> None:
    if found != expected:
        raise WrongFile(f"its checksum starts {found[:12]}, not {expected[:12]}")


def cache_folder(folder: str) -> Path:
    """Where a dataset's downloads are kept. `FEDLIB_CACHE` does not move it."""
    return user_cache() / "data" / folder


def places(folder: str, *others: str) -> list[Path]:
    """The folders that may hold a dataset: under `FEDLIB_DATA`, then in the user's cache."""
    roots = [user_cache() / "data"]
    if chosen := os.environ.get("FEDLIB_DATA"):
        roots.insert(0, Path(chosen).expanduser())
    return [root / inner for root in roots for inner in (folder, *others, "")]


def reject(path: Path, folder: str, problem: WrongFile) -> None:
    """Refuse a user's wrong file. A damaged download is only warned of, and fetched again."""
    message = f"{path} is not the official file: {problem}."
    if path.parent != cache_folder(folder):
        raise InputError(f"{message} Replace it, or move it away to have it downloaded.") from None
    warnings.warn(f"{message} Fetching it again.", stacklevel=2)


def unavailable(label: str, folder: str, wanted: str, problems: Sequence[str]) -> DataUnavailable:
    return DataUnavailable(
        f"{label} is not on this machine, and could not be fetched: {'; '.join(problems)}. "
        f"Put {wanted} in {cache_folder(folder)}, or in the folder that FEDLIB_DATA names."
    )


@contextmanager
def only_fetcher(folder: str) -> Iterator[Path]:
    """Wait until no other process is fetching this dataset, and yield its folder."""
    target = cache_folder(folder)
    try:
        target.mkdir(parents=True, exist_ok=True)
        with FileLock(target / ".lock"):
            for abandoned in target.glob(".*.tmp*"):  # left by a process that was killed
                abandoned.unlink()
            yield target
    except OSError as error:
        raise DataUnavailable(
            f"Cannot keep data in {target}: {error}. Make room there, or set XDG_CACHE_HOME."
        ) from None


def find(remote: Remote, folder: str, *others: str) -> Path | None:
    """A checked copy of the file that is already on this machine."""
    for path in (place / remote.name for place in places(folder, *others)):
        if path.is_file():
            try:
                remote.check(path)
                return path
            except WrongFile as problem:
                reject(path, folder, problem)
    return None


def obtain(label: str, remote: Remote, folder: str, *others: str) -> Path:
    """A checked copy of the file, downloaded unless it is already on this machine."""
    if found := find(remote, folder, *others):
        return found
    with only_fetcher(folder) as target:
        path = target / remote.name
        with suppress(FileNotFoundError, WrongFile):
            remote.check(path)  # another process may have fetched it while we waited
            return path
        try:
            with atomic(path) as scratch:
                download(remote.url, scratch)
                remote.check(scratch)
        except WrongFile as problem:
            raise unavailable(label, folder, remote.name, [failure(remote.url, problem)]) from None
    return path


def failure(url: str, problem: WrongFile) -> str:
    return f"the download of {url} failed or was cut short ({problem}), and nothing of it was kept"


def download(url: str, path: Path) -> None:
    """Copy `url` to a new file, with progress on stderr. The caller checks what came."""
    from torchvision.datasets.utils import download_url

    usual = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT)  # torchvision would wait for ever behind a firewall
    try:
        download_url(url, path.parent, path.name)
    except (OSError, RuntimeError, http.client.HTTPException) as error:
        raise WrongFile(str(error) or type(error).__name__) from None
    finally:
        socket.setdefaulttimeout(usual)
