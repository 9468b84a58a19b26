"""Two attacks on uploaded models, and two defences by noise.

These measure leakage; they prove nothing. A defence that defeats these attacks may fall to a
better one, and none here is calibrated to give differential privacy.
"""

import torch
from torch import Tensor


def share_error(estimated: Tensor, counts: Tensor) -> Tensor:
    """[m]: total variation between estimated and true shares, the fraction put in a wrong class."""
    return (estimated - counts / counts.sum(dim=1, keepdim=True)).abs().sum(dim=1) / 2


def label_leakage(estimated: Tensor, counts: Tensor) -> float:
    """The part of a uniform guess's error that the estimate removes, over a whole market.

    1 means that the shares are known exactly; 0 or less, that the attack learnt nothing. It is
    NaN if the uniform guess is already exact.
    """
    uniform = torch.full_like(estimated, 1 / counts.shape[1])
    uniform_error = float(share_error(uniform, counts).mean())
    if uniform_error <= 1e-6:  # zero, but for rounding
        return torch.nan
    return 1 - float(share_error(estimated, counts).mean()) / uniform_error


def membership_auc(member_losses: Tensor, outsider_losses: Tensor) -> float:
    """How well "a low loss means a training sample" works, over every threshold (Yeom et al.).

    This is the chance that a random member has a lower loss than a random outsider, with ties
    counting half. 0.5 is a coin toss. Outsiders must come from the members' distribution, or
    the attack merely detects the difference.
    """
    ordered = member_losses.sort().values
    below = torch.searchsorted(ordered, outsider_losses)
    not_above = torch.searchsorted(ordered, outsider_losses, right=True)
    return float((below + not_above).double().mean() / (2 * len(ordered)))


def noisy_weights(
    weights: Tensor, bound: float, strength: float, generator: torch.Generator
) -> Tensor:
    """Clip each row of [m, P] to norm `bound`, then add Gaussian noise.

    The noise has deviation `strength * bound / √P`, so its norm is about `strength * bound`.
    """
    clipped = weights * (bound / weights.norm(dim=1, keepdim=True)).clamp(max=1)
    return noisy_outputs(clipped, strength * bound / weights.shape[1] ** 0.5, generator)


def noisy_outputs(logits: Tensor, deviation: float, generator: torch.Generator) -> Tensor:
    """Add independent Gaussian noise to every logit that a model answers with."""
    noise = torch.randn(logits.shape, generator=generator, device=logits.device)
    return logits + deviation * noise
