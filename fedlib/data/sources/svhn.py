"""SVHN's cropped digits (Netzer et al. 2011), without the "extra" images."""

import numpy as np

from fedlib.data.dataset import Dataset
from fedlib.data.sources import fetch

FILES = (
    fetch.Remote(
        "http://ufldl.stanford.edu/housenumbers/train_32x32.mat",
        "435e94d69a87fde4fd4d7f3dd208dfc32cb6ae8af2240d066de1df7508d083b8",
    ),
    fetch.Remote(
        "http://ufldl.stanford.edu/housenumbers/test_32x32.mat",
        "cdce80dfb2a2c4c6160906d0bd7c68ec5a99d7ca4831afa54f09182025b6a75b",
    ),
)


def read(label: str) -> Dataset:
    from scipy.io import loadmat

    parts = [loadmat(fetch.obtain(label, file, "svhn")) for file in FILES]
    pixels = np.concatenate([part["X"].transpose(3, 2, 0, 1) for part in parts])
    y = np.concatenate([part["y"].ravel() for part in parts]).astype(np.int64) % 10  # 10 means 0
    return Dataset(label, np.ascontiguousarray(pixels), y, len(parts[0]["y"]), tuple("0123456789"))
