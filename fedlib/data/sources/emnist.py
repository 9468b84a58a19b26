"""EMNIST Digits, Letters and Balanced (Cohen et al. 2017), from NIST's one archive."""

import gzip
import zipfile
from string import ascii_uppercase, digits

import numpy as np

from fedlib.data.dataset import Dataset
from fedlib.data.sources import fetch, idx

ARCHIVE = fetch.Remote(
    "https://biometrics.nist.gov/cs_links/EMNIST/gzip.zip",
    "fb9bb67e33772a9cc0b895e4ecf36d2cf35be8b709693c3564cea2a019fcda8e",
)
CLASSES = {
    "digits": digits,
    "letters": ascii_uppercase,
    "balanced": digits + ascii_uppercase + "abdefghnqrt",
}


def read(label: str, split: str) -> Dataset:
    path = fetch.obtain(label, ARCHIVE, "emnist", "EMNIST/raw")
    with zipfile.ZipFile(path) as archive:
        parts = [
            gzip.decompress(archive.read(f"gzip/emnist-{split}-{part}-{kind}-ubyte.gz"))
            for part in ("train", "test")
            for kind in ("images-idx3", "labels-idx1")
        ]
    transposed, y, n_train = idx.pooled(parts)
    upright = np.ascontiguousarray(transposed.swapaxes(2, 3))
    first = 1 if split == "letters" else 0
    return Dataset(label, upright, y - first, n_train, tuple(CLASSES[split]))
