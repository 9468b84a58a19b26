"""CIFAR-10 and CIFAR-100 (Krizhevsky 2009), from the binary archives, which hold no pickle."""

import tarfile
from pathlib import PurePosixPath

import numpy as np

from fedlib.data.dataset import Dataset
from fedlib.data.sources import fetch

ARCHIVES = {
    10: fetch.Remote(
        "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    ),
    100: fetch.Remote(
        "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
        "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
    ),
}
PIXELS = 3 * 32 * 32


def read(label: str, classes: int) -> Dataset:
    remote = ARCHIVES[classes]
    members = {}
    with tarfile.open(fetch.obtain(label, f"cifar{classes}", remote.url, remote.check)) as archive:
        for member in archive:
            if member.isfile() and (file := archive.extractfile(member)):
                members[PurePosixPath(member.name).name] = file.read()
    if classes == 10:
        train = b"".join(members[f"data_batch_{i}.bin"] for i in range(1, 6))
        test, names, labels = members["test_batch.bin"], members["batches.meta.txt"], 1
    else:  # a row starts with the coarse label, then the fine one
        train = members["train.bin"]
        test, names, labels = members["test.bin"], members["fine_label_names.txt"], 2
    rows = np.frombuffer(train + test, np.uint8).reshape(-1, labels + PIXELS)
    pixels = np.ascontiguousarray(rows[:, labels:]).reshape(-1, 3, 32, 32)
    y = rows[:, labels - 1].astype(np.int64)
    return Dataset(label, pixels, y, len(train) // rows.shape[1], tuple(names.decode().split()))
