"""The 1,797 handwritten digits that come with scikit-learn, enlarged to 16 x 16."""

import numpy as np
import torch

from fedlib.data.dataset import Dataset


def read(label: str) -> Dataset:
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    small = torch.from_numpy(x).reshape(-1, 1, 8, 8)
    large = torch.nn.functional.interpolate(small, scale_factor=2, mode="bilinear")
    pixels = (large * (255 / 16)).round().to(torch.uint8).numpy()  # from 0..16 to 0..255
    return Dataset(label, pixels, y.astype(np.int64), len(y), tuple("0123456789"))
