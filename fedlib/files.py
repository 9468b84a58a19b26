"""Writing files whole or not at all, and keeping users' text as text."""

import hashlib
import os
import re
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from fedlib.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

IMPORTED_AT = time.time()  # a user's file saved since then may differ from the code that runs
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_RESERVED_ON_WINDOWS = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_LONGEST_NAME = 80


def cache_root() -> Path:
    """Where trained models and downloads are kept: `FEDLIB_CACHE`, else the user's cache."""
    if moved := os.environ.get("FEDLIB_CACHE"):
        return Path(moved).expanduser().resolve()
    return user_cache()


def writable_cache(folder: str = "") -> Path:
    """`cache_root` or a folder of it, after checking that files can be made there."""
    root = cache_root() / folder
    try:
        root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        raise InputError(
            f"Cannot write to the cache, {root}: {error.strerror}. Set FEDLIB_CACHE to a folder "
            "that you can write to."
        ) from error
    return root


def user_cache() -> Path:
    """This project's folder in the user's cache directory."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedlib"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write to. It replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex[:12]}.tmp{path.suffix}")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_together(files: Iterable[tuple[Path, bytes]], mode: int = 0o666) -> None:
    """Write every file aside and then move them in, so that a full disk replaces nothing.

    They are moved in reverse order. So if the first file is there, all of the others are too.
    """
    with ExitStack() as renames:
        for path, content in files:
            scratch = renames.enter_context(atomic(path))
            scratch.touch(mode)
            scratch.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="\n")


def sha256(path: Path) -> str:
    """The checksum of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def safe_name(text: object) -> str:
    """A portable file name for any text. Text that had to change gets a hash, to stay distinct."""
    raw = str(text)
    name = re.sub(r"[^A-Za-z0-9._-]+", "_", raw).strip(".")[:_LONGEST_NAME]
    if name == raw and name and not _RESERVED_ON_WINDOWS.fullmatch(name):
        return name
    digest = hashlib.sha256(raw.encode(errors="replace")).hexdigest()[:8]
    return f"{name.replace('.', '_')}-{digest}".lstrip("-")


def csv_cell(value: object) -> object:
    """Prefix text that a spreadsheet would run as a formula with an apostrophe."""
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return value if _NUMBER.fullmatch(value) else f"'{value}"
    return value


def csv_text(frame: "pd.DataFrame") -> str:
    """A table as CSV that is the same on every platform and safe to open in a spreadsheet."""
    safe = frame.rename(columns=csv_cell)
    for column in safe.select_dtypes(exclude=["number", "bool"]):
        safe[column] = safe[column].astype(object).map(csv_cell)
    return safe.to_csv(index=False, lineterminator="\n", float_format="%.10g")
