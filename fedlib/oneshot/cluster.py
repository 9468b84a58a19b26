"""DeDES step 3: cluster the models, given the squared distances between them."""

from typing import Literal, get_args

import numpy as np

from fedlib.errors import unknown

Linkage = Literal["ward", "single", "complete", "average", "centroid"]
Clustering = Literal["k-means", Linkage, "spectral", "dbscan"]

UNCLUSTERED = -1
_LLOYD_STEPS = 300


def clustering_for(partition: str) -> Clustering:
    """The paper's choice: hierarchical on the iid partitions, k-means otherwise."""
    return "ward" if partition in ("homo", "iid-dq") else "k-means"


def cluster(
    squared: np.ndarray, K: int, method: Clustering, rng: np.random.Generator
) -> np.ndarray:
    """A cluster number for each model, with at most K clusters. DBSCAN gives its noise -1."""
    if method not in get_args(Clustering):
        raise unknown("clustering", method, get_args(Clustering))
    if len(squared) <= K:
        return np.arange(len(squared))
    if K == 1 or not squared.any():
        return np.zeros(len(squared), np.int64)
    if method == "k-means":
        return lloyd(squared, kmeans_plus_plus(squared, K, rng))
    if method == "spectral":
        return _spectral(squared, K, rng)
    if method == "dbscan":
        return _dbscan(np.sqrt(squared), K)
    return _hierarchical(np.sqrt(squared), K, method)


def kmeans_plus_plus(squared: np.ndarray, K: int, rng: np.random.Generator) -> list[int]:
    """Up to K models to start k-means from: each is the best of a few drawn far from the rest."""
    centres = [int(rng.integers(len(squared)))]
    nearest = squared[centres[0]]  # each model's squared distance to its nearest centre
    candidates = 2 + int(np.log(K))  # as in scikit-learn
    while len(centres) < K and nearest.any():
        drawn = rng.choice(len(squared), candidates, p=nearest / nearest.sum())
        nearest_if_chosen = np.minimum(nearest, squared[drawn])
        best = nearest_if_chosen.sum(axis=1).argmin()
        centres.append(int(drawn[best]))
        nearest = nearest_if_chosen[best]
    return centres


def lloyd(squared: np.ndarray, centres: list[int]) -> np.ndarray:
    """k-means without coordinates.

    A point's squared distance to a cluster's mean is its mean squared distance to the members,
    less half of the members' mean squared distance to each other.
    """
    labels = squared[centres].argmin(axis=0)
    for _ in range(_LLOYD_STEPS):
        labels = _renumbered(labels)  # in case a cluster has become empty
        to_means = np.empty((labels.max() + 1, len(squared)))
        for c in range(len(to_means)):
            members = labels == c
            to_means[c] = squared[members].mean(axis=0)
            to_means[c] -= to_means[c, members].mean() / 2
        previous, labels = labels, to_means.argmin(axis=0)
        if np.array_equal(previous, labels):
            break
    return labels


def _hierarchical(distances: np.ndarray, K: int, method: str) -> np.ndarray:
    from scipy.cluster.hierarchy import linkage
    from scipy.spatial.distance import squareform

    m = len(distances)
    # Each step merges two clusters. The models are 0 to m - 1, and step i makes cluster m + i.
    steps = linkage(squareform(distances, checks=False), method)
    # Stopping after m - K steps gives K clusters even where merge heights tie or decrease.
    merged_pairs = steps[: m - K, :2].astype(int)
    final_cluster = np.arange(2 * m - K)
    for step in reversed(range(m - K)):
        final_cluster[merged_pairs[step]] = final_cluster[m + step]
    return _renumbered(final_cluster[:m])


def _renumbered(labels: np.ndarray) -> np.ndarray:
    """The same clusters, numbered 0, 1, 2... without gaps."""
    _, numbers = np.unique(labels, return_inverse=True)
    return numbers


def _spectral(squared: np.ndarray, K: int, rng: np.random.Generator) -> np.ndarray:
    from sklearn.cluster import SpectralClustering

    # scikit-learn's fixed kernel width rounds every affinity to 0 in this many dimensions.
    affinity = np.exp(-squared / np.median(squared[squared > 0]))
    seed = int(rng.integers(2**31))
    model = SpectralClustering(K, affinity="precomputed", n_init=1, random_state=seed)
    return model.fit_predict(affinity).astype(np.int64)


def _dbscan(distances: np.ndarray, K: int) -> np.ndarray:
    """DBSCAN takes a radius, not K: try ten, and keep the most clusters that K allows."""
    from sklearn.cluster import DBSCAN

    to_nearest = np.where(distances > 0, distances, np.inf).min(axis=1)
    best = np.zeros(len(distances), np.int64)
    for radius in np.quantile(to_nearest, np.linspace(1, 0.1, 10)):
        labels = DBSCAN(radius, min_samples=2, metric="precomputed").fit_predict(distances)
        if best.max() < labels.max() < K:
            best = labels
    return best
