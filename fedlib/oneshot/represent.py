"""DeDES step 2: from the models' parameters to the distances between models."""

from collections.abc import Hashable, Sequence
from typing import Literal

import numpy as np

from fedlib.validation import check

Reduction = Literal["none", "pca", "kernel-pca"]
Kernel = Literal["linear", "rbf", "poly", "cosine"]

_COLUMNS_AT_ONCE = 4096


def reduce(rows: np.ndarray, d: int, reduction: Reduction, kernel: Kernel = "linear") -> np.ndarray:
    """Each row's first d principal components.

    A component without variance is exactly 0, or scaling would blow its rounding noise up to
    the size of a real one.
    """
    from sklearn.decomposition import PCA, KernelPCA

    check("reduction", reduction, Reduction)
    if reduction == "none":
        return rows
    rows = np.asarray(rows, np.float64)
    reduced = np.zeros((len(rows), d))
    if (rows == rows[0]).all():
        return reduced
    if reduction == "pca":
        found = PCA(min(d, *rows.shape), svd_solver="full").fit_transform(rows)
    else:
        # The default width, 1 / length, leaves every kernel almost linear on weights this small.
        gamma = 1 / rows.var(axis=0).sum()
        found = KernelPCA(d, kernel=kernel, gamma=gamma, eigen_solver="dense").fit_transform(rows)
    spread = found.std(axis=0)
    reduced[:, : found.shape[1]] = np.where(spread > 1e-6 * spread.max(), found, 0)
    return reduced


def reduce_groups(
    vectors: Sequence[np.ndarray],
    groups: Sequence[Hashable],
    reduction: Reduction = "pca",
    kernel: Kernel = "linear",
) -> np.ndarray:
    """One matrix for models of several architectures (Figure 2), with rows in the given order.

    Each group is reduced alone, to the shortest vector's length or the smallest group's size.
    """
    members: dict[Hashable, list[int]] = {}
    for i, group in enumerate(groups):
        members.setdefault(group, []).append(i)
    shortest_vector = min(len(vector) for vector in vectors)
    smallest_group = min(len(ids) for ids in members.values())
    d = min(shortest_vector, smallest_group)
    stacked = np.empty((len(vectors), d))
    for ids in members.values():
        stacked[ids] = reduce(np.stack([vectors[i] for i in ids]), d, reduction, kernel)
    return stacked


def scale(rows: np.ndarray) -> np.ndarray:
    """Stretch each column over 0..1. A constant column becomes 0."""
    low = rows.min(axis=0)
    span = rows.max(axis=0) - low
    scaled = (rows - low).astype(np.result_type(rows, np.float32), copy=False)
    scaled /= np.where(span > 0, span, 1)
    return scaled


def squared_distances(rows: np.ndarray) -> np.ndarray:
    """Squared Euclidean distances between the rows, after `scale`.

    They come from the Gram matrix, so the long vectors are read once, however many passes the
    clustering then makes.
    """
    gram = np.zeros((len(rows), len(rows)))
    for start in range(0, rows.shape[1], _COLUMNS_AT_ONCE):
        block = scale(rows[:, start : start + _COLUMNS_AT_ONCE])
        block -= block.mean(axis=0)  # moves no distance, and keeps single precision accurate
        gram += block @ block.T
    # |a - b|² = |a|² + |b|² - 2 a·b, worked out in place. Rounding can take it below zero.
    norms = gram.diagonal().copy()
    gram *= -2
    gram += np.add.outer(norms, norms)
    return np.maximum(gram, 0, out=gram)
