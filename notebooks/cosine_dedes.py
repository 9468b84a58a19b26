"""Notebook 16's variant of DeDES, which replaces one of its four steps and keeps the others."""

import numpy as np
from scipy.spatial.distance import pdist, squareform

from fedlib.oneshot import Steps, dedes


def by_angle(vectors):
    """Models are alike if their last layers point the same way, however long they are."""
    return squareform(pdist(np.stack(vectors), "cosine"))


def cosine(market, K, rng):
    uploads = market.vectors(), market.scores, market.sizes
    return dedes(*uploads, K, rng, market.settings, steps=Steps(represent=by_angle)).team
