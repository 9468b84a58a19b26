"""What is known of a dataset without its files, which is enough to price an experiment."""

from functools import cache
from pathlib import Path

import numpy as np

from fedlib.data.dataset import Dataset
from fedlib.data.sources import LABELS, load_dataset

_GREY, _COLOUR = (1, 28, 28), (3, 32, 32)
_FACTS = {  # images, those for training, an image's shape, and classes
    "digits": (1_797, 1_797, (1, 16, 16), 10),
    "fashion-mnist": (70_000, 60_000, _GREY, 10),
    "mnist": (70_000, 60_000, _GREY, 10),
    "emnist-digits": (280_000, 240_000, _GREY, 10),
    "emnist-digits-sample": (28_000, 24_000, _GREY, 10),
    "emnist-letters": (145_600, 124_800, _GREY, 26),
    "emnist-balanced": (131_600, 112_800, _GREY, 47),
    "svhn": (99_289, 73_257, _COLOUR, 10),
    "cifar10": (60_000, 50_000, _COLOUR, 10),
    "cifar100": (60_000, 50_000, _COLOUR, 100),
    "femnist": (805_263, 724_737, _GREY, 62),
}
_WRITERS = 3_597  # FEMNIST's
# Every form of CIFAR-10 is checked as it is read, and all are put in one order.
_CHECKSUMS = {"cifar10": "08c4183d4fc851eac520edefc0e47f25fd34c261556bdae958d7f5c2af97ab86"}


def outline(name: str | Path) -> Dataset:
    """A dataset of the right size, with blank images and even classes. A user's file is read."""
    if isinstance(name, str) and name in _FACTS:
        return _blank(name)
    return load_dataset(name)


def checksum(name: str | Path) -> str:
    """The real dataset's checksum. CIFAR-10's is known, so its saved runs open without it."""
    return _CHECKSUMS.get(str(name)) or load_dataset(name).checksum


@cache
def _blank(name: str) -> Dataset:
    size, n_train, shape, classes = _FACTS[name]
    pixels = np.broadcast_to(np.uint8(0), (size, *shape))  # which takes no memory
    y = np.arange(size) % classes
    class_names = tuple(map(str, range(classes)))
    if name != "femnist":
        return Dataset(LABELS[name], pixels, y, n_train, class_names)
    writers = np.arange(size) % _WRITERS
    writer_names = tuple(map(str, range(_WRITERS)))
    return Dataset(LABELS[name], pixels, y, n_train, class_names, writers, writer_names)
