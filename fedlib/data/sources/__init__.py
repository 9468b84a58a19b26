"""Where datasets come from. To add one, write a reader and give it a row in `_READERS`.

Cache keys hold a checksum of what a reader returns, so this folder's code is not hashed.
"""

import os
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path

from fedlib.data.dataset import Dataset
from fedlib.data.sources import cifar, digits, emnist, fashion, femnist, mnist, npz, svhn
from fedlib.data.sources.fetch import DataUnavailable
from fedlib.errors import unknown

_READERS: dict[str, tuple[str, Callable[[str], Dataset]]] = {
    "digits": ("Digits", digits.read),
    "fashion-mnist": ("FashionMNIST", fashion.read),
    "mnist": ("MNIST", mnist.read),
    "emnist-digits": ("EMNIST Digits", partial(emnist.read, split="digits")),
    "emnist-digits-sample": ("EMNIST Digits sample", emnist.read_sample),
    "emnist-letters": ("EMNIST Letters", partial(emnist.read, split="letters")),
    "emnist-balanced": ("EMNIST Balanced", partial(emnist.read, split="balanced")),
    "svhn": ("SVHN", svhn.read),
    "cifar10": ("CIFAR10", partial(cifar.read, classes=10)),
    "cifar100": ("CIFAR100", partial(cifar.read, classes=100)),
    "femnist": ("FEMNIST", femnist.read),
}
DATASETS = tuple(_READERS)
LABELS = {name: label for name, (label, _) in _READERS.items()}  # as tables print them


def load_dataset(name: str | Path) -> Dataset:
    """A dataset by name, downloaded if need be, or your own from an .npz file."""
    if isinstance(name, str) and name in _READERS:
        return _official(name, os.environ.get("FEDLIB_DATA"))
    path = Path(name).expanduser()
    if path.is_file():
        status = path.stat()
        return _own(path, path.resolve(), status.st_mtime_ns, status.st_size)
    if path.suffix.lower() == ".npz":
        raise DataUnavailable(f"{path.absolute()}: there is no such file. Check the path.")
    raise unknown("dataset", str(name), [*DATASETS, "FILE.npz"])


@lru_cache(maxsize=4)
def _official(name: str, _folder: str | None) -> Dataset:
    """`_folder` is here only for `lru_cache`, so that another `FEDLIB_DATA` is read anew."""
    label, read = _READERS[name]
    return read(label)


@lru_cache(maxsize=4)
def _own(path: Path, *_version: object) -> Dataset:
    """`_version` is here only for `lru_cache`, so that an edited file is read anew."""
    # A file called CIFAR10.npz must not have its results set beside the published CIFAR10's.
    taken = path.stem in (*LABELS.values(), "EMNIST")
    return npz.read(path, path.name if taken else path.stem)
