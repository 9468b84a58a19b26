"""Labelled images, or rows of features, in memory, standardised as they are asked for."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

_CHUNK = 1 << 20  # values converted at a time, so that no float copy of the whole set is made


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """The official training images, then the official test images, pooled."""

    name: str
    # Images [N, C, H, W] or rows [N, F]. uint8 values are scaled to 0..1; float32 ones are not.
    pixels: np.ndarray
    y: np.ndarray  # int64 [N], indices into class_names
    n_train: int
    class_names: tuple[str, ...]
    client: np.ndarray | None = None  # int64 [N], indices into client_names
    client_names: tuple[str, ...] = ()

    @classmethod
    def pooled(
        cls, name: str, parts: Sequence[tuple[np.ndarray, ArrayLike]], class_names: Iterable[str]
    ) -> "Dataset":
        """A dataset from the training images and labels, then the test images and labels."""
        pixels = np.ascontiguousarray(np.concatenate([x for x, _ in parts]))
        y = np.concatenate([y for _, y in parts]).astype(np.int64)
        training_images, _ = parts[0]
        return cls(name, pixels, y, len(training_images), tuple(class_names))

    def __len__(self) -> int:
        return len(self.y)

    def __repr__(self) -> str:
        size = " x ".join(map(str, self.shape))
        samples = "rows" if len(self.shape) == 1 else "images"
        return f"<{self.name}: {len(self):,} {samples} of {size}, {self.classes} classes>"

    @property
    def classes(self) -> int:
        return len(self.class_names)

    @property
    def shape(self) -> tuple[int, ...]:
        """A sample's (channels, height, width), or a row's (features,). Features are channels."""
        return self.pixels.shape[1:]

    @cached_property
    def checksum(self) -> str:
        """SHA-256 of the decoded data, whichever files it came from."""
        layout = (self.pixels.shape, self.pixels.dtype.name, int(self.n_train), self.classes)
        digest = hashlib.sha256(repr(layout).encode())
        for array in (self.pixels, self.y, self.client):
            if array is not None:
                digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    @property
    def mean(self) -> np.ndarray:
        """Each channel's mean over the training part."""
        return self._moments[0]

    @property
    def std(self) -> np.ndarray:
        """Each channel's standard deviation over the training part; 1 if it is constant."""
        return self._moments[1]

    def images(self, indices: ArrayLike | None = None) -> Tensor:
        """The images at `indices`, or all of them, as standardised float32 [n, C, H, W]."""
        chosen = self.pixels if indices is None else self.pixels[np.asarray(indices, np.int64)]
        x = torch.from_numpy(chosen.astype(np.float32, order="C"))
        by_channel = (-1, 1, 1) if x.ndim == 4 else (-1,)
        mean = torch.from_numpy(self.mean * self._white).view(by_channel)
        std = torch.from_numpy(self.std * self._white).view(by_channel)
        return x.sub_(mean).div_(std)

    def labels(self, indices: ArrayLike | None = None) -> Tensor:
        return torch.tensor(self.y if indices is None else self.y[np.asarray(indices, np.int64)])

    @property
    def _white(self) -> int:
        """The stored value that stands for 1."""
        return 255 if self.pixels.dtype == np.uint8 else 1

    @cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's mean and standard deviation, added up a chunk of images at a time."""
        train = self.pixels[: self.n_train]
        step = max(1, _CHUNK // train[0].size)
        channels = self.shape[0]
        # Values are measured from each channel's first one. Otherwise, in data far from zero, the
        # variance would be a small difference of two huge numbers, and lost to rounding.
        origin = train[0].reshape(channels, -1)[:, 0].astype(np.float64)
        total, squares = np.zeros(channels), np.zeros(channels)
        for start in range(0, len(train), step):
            chunk = train[start : start + step]
            values = chunk.reshape(len(chunk), channels, -1) - origin[:, None]
            total += values.sum(axis=(0, 2))
            squares += np.einsum("ncp,ncp->c", values, values)
        count = train[:, 0].size
        std = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0)) / self._white
        mean = (origin + total / count) / self._white
        return mean.astype(np.float32), np.where(std > 0, std, 1).astype(np.float32)
