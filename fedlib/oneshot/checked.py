"""Coverage for models that we did not train, whose last layers may say nothing of their classes."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedlib.oneshot.shares import signals

# The least `support` at which estimated shares are used. It was chosen on validation images, as was
# the square root in `checked_shares`.
SUPPORT = 0.3


def support(weights: Sequence[Tensor]) -> float:
    """How well the odd and the even features agree on which model saw more of which class.

    It is a correlation, near 0 if the layers differ only by noise, as under iid data or after a
    short fine-tuning.
    """
    if min(weight.shape[1] for weight in weights) < 2:
        return 0.0

    def evidence(features: slice) -> Tensor:
        energy, _ = signals([weight[:, features] for weight in weights])
        return (energy - energy.mean(dim=0)).flatten()

    even, odd = evidence(slice(0, None, 2)), evidence(slice(1, None, 2))
    return float(F.cosine_similarity(even, odd, dim=0))


def checked_shares(shares: Tensor, weights: Sequence[Tensor], sizes: np.ndarray) -> Tensor | None:
    """The [m, C] estimated shares, fit to vote with, or None if the weights give them no support.

    Coverage's vote answers as if all classes were equally common, which costs accuracy where some
    are rare everywhere. Dividing by the market's own class counts undoes that. Those are only
    estimated, so their root is taken.
    """
    if support(weights) <= SUPPORT:
        return None
    # Each class's samples in the whole market, with half a sample added for each model.
    pooled = torch.as_tensor(sizes).to(shares) @ shares + len(sizes) / 2
    return F.normalize(shares / pooled.sqrt(), p=1)


def trusted_sizes(sizes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Sizes, lessened where a score is below the median, so that a bad model counts less."""
    median = np.median(scores)
    return sizes * np.minimum(1, scores / median) if median else sizes
