"""The IDX format of the MNIST family."""

from collections.abc import Sequence

import numpy as np


def pooled(parts: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray, int]:
    """Decode training images and labels, then test images and labels.

    Returns the images [N, 1, H, W], the labels, and how many are for training.
    """
    x_train, y_train, x_test, y_test = map(_decode, parts)
    y = np.concatenate([y_train, y_test]).astype(np.int64)
    return np.concatenate([x_train, x_test])[:, None], y, len(y_train)


def _decode(data: bytes) -> np.ndarray:
    axes = data[3]
    shape = np.frombuffer(data, ">u4", count=axes, offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + 4 * axes).reshape(shape)
