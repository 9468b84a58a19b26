"""Estimate each client's class shares from its model's last layer. Ours, not the paper's.

Cross-entropy moves class c's row by (y_c - p_c) h for a sample with features h. Three facts follow.

1. The moves sum to zero over classes, so the mean row is what is left of the initial weights.
   Its size measures how much of the layer is noise.
2. After a ReLU h ≥ 0, so only a class's own samples push its row up. The positive part of a row
   grows with the class's count, and an unseen class has none beyond noise.
3. The bias moves likewise, with h = 1.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

_TINY = 1e-12


class Calibration(NamedTuple):
    """The estimator's constants. All are pure numbers: none has the units of a weight."""

    steepness: float = 2.5  # a rare class's share grows as this power of its energy
    saturation: float = 2.1  # the energy around which the share stops growing
    bias: float = 0.3  # the weight of the bias's evidence
    chance: float = 0.28  # the spread of log-shares that balanced data gives by chance


FROZEN = Calibration()


def estimate_shares(weights: Any, biases: Any = None, calibration: Calibration = FROZEN) -> Tensor:
    """[m, C] class shares from m last layers: weights [C, d] and, if they have them, biases [C].

    Each may be an array or a tensor, and d may differ between models. Rescaling a layer does not
    change its estimate.
    """
    layers = zip(weights, [None] * len(weights) if biases is None else biases, strict=True)
    energy, offset = zip(*(signals(weight, bias) for weight, bias in layers), strict=True)
    return shares_from_signals(torch.stack(energy), torch.stack(offset), calibration)


def signals(weight: Any, bias: Any = None) -> tuple[Tensor, Tensor]:
    """For each class: its row's positive energy over the mean row's, and its standardised bias."""
    weight = torch.as_tensor(weight).detach().float()
    unit = weight.abs().max() + 1e-30
    initial = weight.mean(dim=0) / unit
    energy = (weight / unit - initial).relu().square().mean(dim=1) + _TINY
    offset = torch.zeros_like(energy)
    if bias is not None:
        offset = torch.as_tensor(bias).detach().to(energy) / unit
        offset = offset - offset.mean()
        noise = len(weight) * initial.square().mean()  # the variance of one initial weight
        offset = offset / (offset.square().mean() + 4 * noise + _TINY).sqrt()
    return energy / energy.mean(), offset


def shares_from_signals(energy: Tensor, offset: Tensor, calibration: Calibration) -> Tensor:
    """A saturating power of the energy, tilted by the bias, shrunk towards uniform."""
    steepness, saturation, bias, chance = calibration
    log_shares = F.logsigmoid(steepness * (energy / saturation).log()) + bias * offset
    spread = log_shares.var(dim=1, correction=0, keepdim=True) + _TINY
    return (log_shares * (1 - chance**2 / spread).clamp(min=0)).softmax(dim=1)


def smoothed_counts(shares: Tensor, sizes: Tensor | ArrayLike) -> Tensor:
    """N_ic = n_i π_ic + 1/2. Half a sample of every class keeps the vote's ratios finite."""
    return shares * torch.as_tensor(sizes).to(shares)[:, None] + 0.5
