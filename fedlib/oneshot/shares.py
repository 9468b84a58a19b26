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

from fedlib.errors import InputError

_TINY = 1e-30  # added where a divisor could be zero


class Calibration(NamedTuple):
    """The estimator's constants. All are pure numbers: none has the units of a weight."""

    steepness: float = 2.5  # a rare class's share grows as this power of its energy
    saturation: float = 2.0  # the energy around which the share stops growing
    bias: float = 0.3  # the weight of the bias's evidence
    chance: float = 0.25  # the spread of log-shares that balanced data gives by chance


FROZEN = Calibration()
POWER_LAW = (3.1, 0.36)  # the power of the energy, and the weight of the bias


def estimate_shares(weights: Any, biases: Any = None) -> Tensor:
    """[m, C] class shares from m last layers: weights [C, d] and, if they have them, biases [C].

    Each may be an array or a tensor, and d may differ between models. Rescaling a layer does not
    change its estimate.
    """
    return shares_from_signals(*signals(weights, biases), FROZEN)


def power_law_shares(weights: Any, biases: Any = None) -> Tensor:
    """A variant of `estimate_shares`, fitted to clients who have thousands of samples.

    At such a client, a class with many more samples has only a little more energy. So here the
    share keeps growing with the energy, where `estimate_shares` lets it level off.
    """
    return power_law_from_signals(*signals(weights, biases), *POWER_LAW)


def power_law_from_signals(
    energy: Tensor, offset: Tensor, power: float, bias_weight: float
) -> Tensor:
    """Shares in proportion to energy^power · exp(bias_weight · offset)."""
    return (power * energy.log() + bias_weight * offset).softmax(dim=1)


@torch.no_grad()
def signals(weights: Any, biases: Any = None) -> tuple[Tensor, Tensor]:
    """The two kinds of evidence of how much each model saw of each class, both [m, C].

    A class's *energy* is the squared length of the positive part of its row, after the mean row is
    taken away. It is given as a multiple of the model's mean energy. Its *offset* is its bias,
    standardised over the model's classes.
    """
    if biases is None:
        biases = [None] * len(weights)
    if len(biases) != len(weights) or not len(weights):
        raise InputError(f"There are {len(weights)} weights and {len(biases)} biases. Give m each.")
    m, classes = len(weights), len(weights[0])
    lengths = torch.empty(m, classes)
    offset = torch.zeros(m, classes)
    noise = torch.empty(m, 1)
    # One layer at a time stays in the CPU's cache, which is faster than one large tensor.
    for i, (given, bias) in enumerate(zip(weights, biases, strict=True)):
        weight = torch.as_tensor(given).float()
        bias_fits = bias is None or len(bias) == classes
        if weight.ndim != 2 or len(weight) != classes or not bias_fits:
            raise InputError(
                f"Model {i}'s last layer, of shape {tuple(weight.shape)}, needs a row and any "
                f"bias for each of model 0's {classes} classes. Leave it out."
            )
        initial = weight.mean(dim=0)
        lengths[i] = torch.linalg.vector_norm((weight - initial).relu_(), dim=1)
        noise[i] = initial @ initial * (classes / len(initial))  # one initial weight's variance
        if bias is not None:
            offset[i] = torch.as_tensor(bias)
    energy = lengths.square()
    not_finite = ~(energy + noise + offset).isfinite().all(dim=1)
    if not_finite.any():
        i = int(not_finite.nonzero()[0])
        raise InputError(f"Model {i}'s last layer holds NaN or infinite values. Leave it out.")
    energy = (energy + _TINY) / (energy + _TINY).mean(dim=1, keepdim=True)
    offset = offset - offset.mean(dim=1, keepdim=True)
    # Biases within about two deviations of the initial noise stay small.
    offset = offset / (offset.square().mean(dim=1, keepdim=True) + 4 * noise + _TINY).sqrt()
    return energy, offset


def shares_from_signals(energy: Tensor, offset: Tensor, calibration: Calibration) -> Tensor:
    """A saturating power of the energy, tilted by the bias, shrunk towards uniform."""
    steepness, saturation, bias_weight, chance = calibration
    log_shares = F.logsigmoid(steepness * (energy / saturation).log()) + bias_weight * offset
    # Keep only the part of the classes' variance that chance alone would not give.
    variance = log_shares.var(dim=1, correction=0, keepdim=True) + _TINY
    beyond_chance = (1 - chance**2 / variance).clamp(min=0)
    return (log_shares * beyond_chance).softmax(dim=1)


def smoothed_counts(shares: Tensor, sizes: Tensor | ArrayLike) -> Tensor:
    """N_ic = n_i π_ic + 1/2. Half a sample of every class keeps the vote's ratios finite."""
    return shares * torch.as_tensor(sizes).to(shares)[:, None] + 0.5
