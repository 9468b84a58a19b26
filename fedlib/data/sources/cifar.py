"""CIFAR-10 and CIFAR-100 (Krizhevsky 2009)."""

import tarfile
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

import numpy as np

from fedlib.data.dataset import Dataset
from fedlib.data.sources import fetch

# torchvision cannot read these archives. They are never downloaded, but are used if present.
BINARY = {
    10: fetch.Remote(
        "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    ),
    100: fetch.Remote(
        "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
        "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
    ),
}


def read(label: str, classes: int) -> Dataset:
    folder = f"cifar{classes}"
    path = fetch.find(BINARY[classes].copy_in, folder, fetch.places(folder))
    if path:
        return _read_binary(label, path, classes)
    from torchvision.datasets import CIFAR10, CIFAR100, utils

    kind = CIFAR10 if classes == 10 else CIFAR100
    # Loading a pickle can run code, and the batches are pickles. So the archive's checksum is
    # checked here, and torchvision checks each batch's before it loads that batch.
    path = fetch.Remote(kind.url, md5=kind.tgz_md5).obtain(label, folder)
    with TemporaryDirectory() as root:
        utils.extract_archive(path, root)
        train, test = kind(root), kind(root, train=False)
    parts = [(part.data.transpose(0, 3, 1, 2), part.targets) for part in (train, test)]
    return Dataset.pooled(label, parts, train.classes)


def _read_binary(label: str, path: Path, classes: int) -> Dataset:
    contents = {}
    with tarfile.open(path) as archive:
        for member in archive:
            file = archive.extractfile(member)
            if file:  # a folder has none
                contents[PurePosixPath(member.name).name] = file.read()
    # A row is its label, then its pixels. CIFAR-100's has a coarse label before the fine one.
    label_bytes = 1 if classes == 10 else 2
    names_file = "batches.meta.txt" if classes == 10 else "fine_label_names.txt"

    def images_and_labels(*prefixes: str) -> tuple[np.ndarray, np.ndarray]:
        data = b"".join(contents[name] for name in sorted(contents) if name.startswith(prefixes))
        rows = np.frombuffer(data, np.uint8).reshape(-1, label_bytes + 3 * 32 * 32)
        return rows[:, label_bytes:].reshape(-1, 3, 32, 32), rows[:, label_bytes - 1]

    parts = [images_and_labels("data_batch", "train"), images_and_labels("test")]
    return Dataset.pooled(label, parts, contents[names_file].decode().split())
