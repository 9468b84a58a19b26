"""Telling a Markdown page that fedlib wrote from a user's own, which must never be replaced."""

import hashlib
from pathlib import Path


def signed(text: str) -> str:
    """The page under a hidden first line with its checksum, by which a later run knows it."""
    checksum = hashlib.sha256(text.encode()).hexdigest()[:16]
    return f"<!-- fedlib rewrites this page, unless you edit it. Checksum: {checksum} -->\n{text}"


def free_name(folder: Path) -> str:
    """README.md or, if that is the user's, the first of README-fedlib.md, -2, -3... that is not."""
    name, number = "README.md", 0
    while _belongs_to_user(folder / name):
        number += 1
        name = "README-fedlib.md" if number == 1 else f"README-fedlib-{number}.md"
    return name


def _belongs_to_user(path: Path) -> bool:
    """True of anything at `path` but a page of ours that nobody has edited."""
    if path.is_symlink():
        return True
    try:
        page = path.read_text(encoding="utf-8")  # this also undoes git's line endings on Windows
    except FileNotFoundError:
        return False
    except (OSError, UnicodeDecodeError):
        return path.exists()
    _, _, text = page.partition("\n")
    return page != signed(text)
