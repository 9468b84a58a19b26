"""The IDX files of the MNIST family. `sums` gives the SHA-256 of each, unpacked, by name."""

import gzip
import hashlib
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from fedlib.data.dataset import Dataset
from fedlib.data.sources import fetch
from fedlib.files import write_together


def decode(data: bytes) -> np.ndarray:
    """A file's labels [N] or images [N, H, W]."""
    # The header is four bytes, of which the last counts the axes, and then four for each axis.
    axes = data[3]
    shape = np.frombuffer(data, ">u4", count=axes, offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + 4 * axes).reshape(shape)


def pooled(label: str, parts: Iterable[bytes], classes: Iterable[str]) -> Dataset:
    """The dataset of the training images and labels, then the test images and labels."""
    x, y, x_test, y_test = map(decode, parts)
    return Dataset.pooled(label, [(x[:, None], y), (x_test[:, None], y_test)], classes)


def load(sums: Mapping[str, str], folder: Path) -> list[bytes] | None:
    """The checked contents of the files, if this folder holds them all, packed or not."""
    paths = [folder / (name if (folder / name).is_file() else f"{name}.gz") for name in sums]
    if not all(map(Path.is_file, paths)):
        return None
    return [unpack(sums, name, path) for name, path in zip(sums, paths, strict=True)]


def download(sums: Mapping[str, str], url: str, target: Path) -> None:
    """Fetch those of the files that `target` lacks. They are kept unpacked, which loads faster."""
    for name in sums:
        with suppress(fetch.WrongFile):
            if unpack(sums, name, target / name):
                continue
        with fetch.downloaded(f"{url}{name}.gz", target) as part:
            write_together([(target / name, unpack(sums, name, part))])


def unpack(sums: Mapping[str, str], name: str, path: Path) -> bytes:
    """The checked contents of the file `name`. A `path` with another name must be gzipped."""
    try:
        data = path.read_bytes() if path.name == name else gzip.decompress(path.read_bytes())
    except (OSError, EOFError, zlib.error) as error:
        raise fetch.WrongFile(f"{path} cannot be unpacked ({error})") from None
    fetch.expect(path, hashlib.sha256(data).hexdigest(), sums[name])
    return data
