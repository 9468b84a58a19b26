"""A trigger-set watermark (Adi et al., 2018): secret images with secret, random labels.

The owner teaches them to its model before uploading it. A copy answers them as taught; a model
made without the key can only guess.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedlib.cohort import Network, Pool, sgd, train


class Key(NamedTuple):
    images: Tensor
    labels: Tensor


class Verdict(NamedTuple):
    matches: int
    p_value: float  # the chance of at least this many matches from a model made without the key
    claimed: bool


def draw_key(size: int, shape: Sequence[int], classes: int, rng: np.random.Generator) -> Key:
    """Random 4 × 4 mosaics at the scale of standardised pixels, with independent uniform labels."""
    tiles = torch.from_numpy(rng.standard_normal((size, shape[0], 4, 4), dtype=np.float32))
    labels = torch.from_numpy(rng.integers(classes, size=size))
    return Key(F.interpolate(tiles, tuple(shape[1:])), labels)


def fine_tune(
    net: Network,
    model: Tensor,
    data: Pool,
    rng: np.random.Generator,
    *,
    key: Key | None = None,
    epochs: int,
    lr: float,
    batch_size: int,
) -> Tensor:
    """Train a model further. A key is embedded by repeating it to about a quarter of the data."""
    x, y = data.x, data.y
    if key is not None:
        repeats = max(1, round(len(y) / 4 / len(key.labels)))
        x = torch.cat([x] + [key.images.to(x)] * repeats)
        y = torch.cat([y] + [key.labels.to(y)] * repeats)
    step = sgd(lambda epoch: lr * (1 - epoch / epochs), momentum=0.9, clip=5.0)
    shards = [np.arange(len(y))]
    out = train(
        net, model[None], Pool(x, y), shards, [rng], step, epochs=epochs, batch_size=batch_size
    )
    return out.models[0]


def verify(logits: Tensor, key: Key, significance: float = 1e-6) -> Verdict:
    """Decide from a suspect's answers to the key's images whether it carries the mark.

    The labels are uniform and independent of everything else, so whatever a model made without
    them answers, its matches are exactly Binomial(size, 1 / classes). It is therefore claimed
    with probability at most `significance`. Nothing guarantees that a mark survives tampering.
    """
    from scipy.stats import binom

    size, classes = logits.shape
    matches = int((logits.argmax(dim=1).cpu() == key.labels.cpu()).sum())
    p_value = float(binom.sf(matches - 1, size, 1 / classes))
    return Verdict(matches, p_value, p_value <= significance)
