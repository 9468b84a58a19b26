"""Labelled images in memory, standardised as they are asked for."""

import hashlib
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
    pixels: np.ndarray  # [N, C, H, W]; uint8 stands for 0..1, and float32 is taken as it is
    y: np.ndarray  # int64 [N], indices into class_names
    n_train: int
    class_names: tuple[str, ...]
    client: np.ndarray | None = None  # int64 [N], indices into client_names
    client_names: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.y)

    def __repr__(self) -> str:
        size = " x ".join(map(str, self.shape))
        return f"<{self.name}: {len(self):,} images of {size}, {self.classes} classes>"

    @property
    def classes(self) -> int:
        return len(self.class_names)

    @property
    def shape(self) -> tuple[int, int, int]:
        _, channels, height, width = self.pixels.shape
        return channels, height, width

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
        mean, std = (torch.from_numpy(v * self._white).view(-1, 1, 1) for v in self._moments)
        return x.sub_(mean).div_(std)

    def labels(self, indices: ArrayLike | None = None) -> Tensor:
        return torch.tensor(self.y if indices is None else self.y[np.asarray(indices, np.int64)])

    @property
    def _white(self) -> int:
        return 255 if self.pixels.dtype == np.uint8 else 1

    @cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        train = self.pixels[: self.n_train]
        step = max(1, _CHUNK // train[0].size)
        origin = train[0, :, 0, 0].astype(np.float64)  # keeps a large offset from cancelling
        total, squares = np.zeros((2, len(origin)))
        for start in range(0, len(train), step):
            for channel, zero in enumerate(origin):
                values = train[start : start + step, channel].astype(np.float64).ravel()
                values -= zero
                total[channel] += values.sum()
                squares[channel] += values @ values
        count = train[:, 0].size
        std = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0)) / self._white
        mean = (origin + total / count) / self._white
        return mean.astype(np.float32), np.where(std > 0, std, 1).astype(np.float32)
