"""Random crops and mirror images, which show a model a new version of each picture every time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fedlib.cohort import LocalBatch, cross_entropy

_PADDING = 4  # pixels, as is usual for CIFAR


def crop(images: Tensor, padding: int, top: Tensor, left: Tensor, mirror: Tensor) -> Tensor:
    """Cut each image out of its zero-padded self. The last three are [images, 1]."""
    n, channels, height, width = images.shape
    rows = top + torch.arange(height, device=images.device)
    columns = left + torch.arange(width, device=images.device)
    columns = torch.where(mirror, columns.flip(1), columns)
    # For each pixel of a crop, its position in the padded image, counted row by row.
    source = rows[:, :, None] * (width + 2 * padding) + columns[:, None, :]
    padded = F.pad(images, [padding] * 4).flatten(2)
    return padded.gather(2, source.view(n, 1, -1).expand(-1, channels, -1)).view_as(images)


def augment(images: Tensor, padding: int, generator: torch.Generator) -> Tensor:
    """Crop each image at a random place, and mirror it with probability 1/2."""
    n, device = len(images), images.device
    top, left = torch.randint(2 * padding + 1, (2, n, 1), generator=generator, device=device)
    mirror = torch.rand(n, 1, generator=generator, device=device) < 0.5
    return crop(images, padding, top, left, mirror)


def augmented_loss(batch: LocalBatch) -> Tensor:
    """A market's `loss`: cross-entropy on images that are cropped and mirrored at random."""
    draws = batch.rand(3).flatten(0, 1)  # from each client's own stream
    top, left = (draws[:, :2] * (2 * _PADDING + 1)).long().split(1, dim=1)
    images = crop(batch.x.flatten(0, 1), _PADDING, top, left, mirror=draws[:, 2:] < 0.5)
    (outputs,) = batch.run(images.view_as(batch.x))
    return cross_entropy(outputs.logits, batch.y)
