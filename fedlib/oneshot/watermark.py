"""A trigger-set watermark (Adi et al., 2018): secret images with secret, random labels.

The owner teaches them to its model before uploading it. A copy answers them as taught; a model
made without the key can only guess.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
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


def embed(
    net: Network,
    models: Tensor,
    keys: Sequence[Key],
    pool: Pool,
    shards: Sequence[NDArray[np.int64]],
    rngs: Sequence[np.random.Generator],
    *,
    epochs: int,
    lr: float,
    batch_size: int,
) -> Tensor:
    """Fine-tune each model on its own data and its key, repeated to a quarter of the data."""
    images, labels, mixed, start = [], [], [], 0
    for shard, key in zip(shards, keys, strict=True):
        images += [pool.x[shard], key.images.to(pool.x)]
        labels += [pool.y[shard], key.labels.to(pool.y)]
        own, triggers = np.split(start + np.arange(len(shard) + len(key.labels)), [len(shard)])
        repeats = max(1, round(len(own) / 4 / len(triggers)))
        mixed.append(np.concatenate([own, np.tile(triggers, repeats)]))
        start += len(own) + len(triggers)
    step = sgd(lambda epoch: lr * (1 - epoch / epochs), momentum=0.9)
    marked = Pool(torch.cat(images), torch.cat(labels))
    return train(
        net, models, marked, mixed, rngs, step, epochs=epochs, batch_size=batch_size
    ).models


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
