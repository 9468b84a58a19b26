"""The 1,797 handwritten digits that come with scikit-learn, enlarged to 16 x 16."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from fedlib.data.dataset import Dataset


def read(label: str) -> Dataset:
    x, y = _table()
    small = torch.from_numpy(x).reshape(-1, 1, 8, 8)
    large = torch.nn.functional.interpolate(small, scale_factor=2, mode="bilinear")
    pixels = (large * (255 / 16)).round().to(torch.uint8).numpy()
    return Dataset(label, pixels, y.astype(np.int64), len(y), tuple("0123456789"))


def _table() -> tuple[np.ndarray, np.ndarray]:
    # Importing scikit-learn would cost every worker a second, so try its file first.
    spec = find_spec("sklearn")
    if spec and spec.origin:
        path = Path(spec.origin).parent / "datasets" / "data" / "digits.csv.gz"
        if path.is_file():
            table = np.loadtxt(path, delimiter=",")
            return table[:, :-1], table[:, -1]
    from sklearn.datasets import load_digits

    return load_digits(return_X_y=True)
