"""Estimate each client's class shares from its model's last layer. Ours, not the paper's."""

from collections.abc import Sequence

import torch
from numpy.typing import ArrayLike
from torch import Tensor


def estimate_shares(
    weights: Tensor | Sequence[Tensor], biases: Tensor | Sequence[Tensor | None] | None = None
) -> Tensor:
    """[m, C] class shares from last-layer weights, each [C, d]; d may differ between models."""
    energy = torch.stack([w.float().square().sum(dim=1) for w in weights])
    excess = energy - 0.9 * energy.amin(dim=1, keepdim=True) + 1e-30
    return excess / excess.sum(dim=1, keepdim=True)


def smoothed_counts(shares: Tensor, sizes: Tensor | ArrayLike) -> Tensor:
    """N_ic = n_i π_ic + 1/2. Half a sample of every class keeps the vote's ratios finite."""
    return shares * torch.as_tensor(sizes).to(shares)[:, None] + 0.5
