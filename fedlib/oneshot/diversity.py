"""How differently a team's members predict (the paper's appendix B)."""

import numpy as np
from numpy.typing import ArrayLike


def diversity(predictions: ArrayLike) -> tuple[float, float]:
    """Binary disagreement and Cohen's kappa, each averaged over pairs of members.

    `predictions` holds classes, [members, samples]. A diverse team has high disagreement and
    low kappa. A team of one is compared with itself.
    """
    labels = np.asarray(predictions)
    K, samples = labels.shape
    if K < 2:
        return 0.0, 1.0
    classes = int(labels.max()) + 1
    frequencies = np.stack([np.bincount(row, minlength=classes) for row in labels]) / samples
    # For each pair of members: how often they would agree by chance, and how often they do.
    pairs = np.triu_indices(K, 1)
    chance = (frequencies @ frequencies.T)[pairs]
    agreed = [(labels[i] == labels[i + 1 :]).sum(axis=1, dtype=np.uint32) for i in range(K)]
    observed = np.concatenate(agreed) / samples
    # Two members that always give one and the same class would divide by zero. Their kappa is 1.
    kappa = np.divide(observed - chance, 1 - chance, out=np.ones(len(chance)), where=chance < 1)
    return float(1 - observed.mean()), float(kappa.mean())
