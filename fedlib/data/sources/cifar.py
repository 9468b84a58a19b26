"""CIFAR-10 and CIFAR-100 (Krizhevsky 2009)."""

import pickle
import tarfile
from pathlib import Path, PurePosixPath

import numpy as np

from fedlib.data.dataset import Dataset
from fedlib.data.sources import fetch

_HOME = "https://www.cs.toronto.edu/~kriz/"
BINARY = {
    10: fetch.Remote(
        _HOME + "cifar-10-binary.tar.gz",
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    ),
    100: fetch.Remote(
        _HOME + "cifar-100-binary.tar.gz",
        "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
    ),
}
# Never downloaded, but used if they are here: torchvision fetches these, and the host is slow.
PYTHON = {
    10: fetch.Remote(
        _HOME + "cifar-10-python.tar.gz",
        "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce",
    ),
    100: fetch.Remote(
        _HOME + "cifar-100-python.tar.gz",
        "85cd44d02ba6437773c5bbd22e183051d648de2e7d6b014e1ef29b855ba677a7",
    ),
}
_BATCHES = {10: [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"], 100: ["train", "test"]}
_PIXELS = 3 * 32 * 32

Batches = list[tuple[np.ndarray, np.ndarray]]  # rows of pixels and their labels; the last is test


def read(label: str, classes: int) -> Dataset:
    folder = f"cifar{classes}"
    if path := fetch.find(PYTHON[classes], folder):
        batches, names = _python(_members(path), classes)
    else:
        batches, names = _binary(_members(fetch.obtain(label, BINARY[classes], folder)), classes)
    pixels = np.concatenate([x for x, _ in batches]).reshape(-1, 3, 32, 32)
    y = np.concatenate([y for _, y in batches]).astype(np.int64)
    return Dataset(label, pixels, y, len(y) - len(batches[-1][1]), tuple(names))


def _members(path: Path) -> dict[str, bytes]:
    with tarfile.open(path) as archive:
        return {
            PurePosixPath(member.name).name: file.read()
            for member in archive
            if member.isfile() and (file := archive.extractfile(member))
        }


def _binary(members: dict[str, bytes], classes: int) -> tuple[Batches, list[str]]:
    # CIFAR-100's rows start with the coarse label, then the fine one.
    labels, names = (1, "batches.meta.txt") if classes == 10 else (2, "fine_label_names.txt")
    tables = [
        np.frombuffer(members[f"{batch}.bin"], np.uint8).reshape(-1, labels + _PIXELS)
        for batch in _BATCHES[classes]
    ]
    batches = [(rows[:, labels:], rows[:, labels - 1]) for rows in tables]
    return batches, members[names].decode().split()


def _python(members: dict[str, bytes], classes: int) -> tuple[Batches, list[str]]:
    # Unpickling is safe only because the archive's checksum has proved it to be the official one.
    meta, fine = ("batches.meta", "") if classes == 10 else ("meta", "fine_")
    about, *parts = (
        pickle.loads(members[name], encoding="latin1") for name in (meta, *_BATCHES[classes])
    )
    batches = [(part["data"], np.array(part[f"{fine}labels"])) for part in parts]
    return batches, about[f"{fine}label_names"]
