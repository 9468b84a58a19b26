"""Data resident on the device, and the order in which a cohort reads it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Pool:
    """Every client's samples and labels. A client's shard is an array of indices into it."""

    x: Tensor
    y: Tensor


@dataclass(frozen=True)
class Batch:
    """One batch for each client, padded to the longest.

    The padding repeats a client's own first sample, so no client ever touches another's data.
    """

    x: Tensor  # [clients, batch, ...]
    y: Tensor  # [clients, batch]
    counts: list[int]  # known on the host, so that a step never waits for the device
    real: Tensor  # [clients, batch], false on the padding

    @property
    def ragged(self) -> bool:
        """Whether any client is padded."""
        return min(self.counts) < self.y.shape[1]

    @cached_property
    def shares(self) -> Tensor:
        """Each sample's weight in its client's batch mean."""
        real = self.real.to(self.x.dtype)
        return real / real.sum(1, keepdim=True)


def join(batches: Sequence[Batch]) -> Batch:
    """Several cohorts' batches as one."""
    width = max(batch.y.shape[1] for batch in batches)

    def widen(values: Tensor, filler: Tensor) -> Tensor:
        missing = width - values.shape[1]
        if not missing:
            return values
        return torch.cat([values, filler.expand(-1, missing, *values.shape[2:])], 1)

    return Batch(
        torch.cat([widen(batch.x, batch.x[:, :1]) for batch in batches]),
        torch.cat([widen(batch.y, batch.y[:, :1]) for batch in batches]),
        [count for batch in batches for count in batch.counts],
        torch.cat([widen(batch.real, ~batch.real[:, :1]) for batch in batches]),
    )


def cut(order: np.ndarray, batch_size: int, skip_single: bool = False) -> np.ndarray:
    """Indices as rows of `batch_size`, with -1 after the end."""
    if skip_single and len(order) % batch_size == 1:
        order = order[:-1]
    missing = -len(order) % batch_size  # how many more would fill the last row
    padding = np.full(missing, -1)
    return np.concatenate([order, padding]).astype(np.int64).reshape(-1, batch_size)


def in_step(pool: Pool, plans: Sequence[np.ndarray]) -> Iterator[list[Batch]]:
    """Walk through clients' plans together. Each is [updates, batches, width], longest first.

    Plans are aligned at their ends. The clients at work are then always the first few, which is a
    view and not a copy, and all their short last batches fall in the same step.
    """
    steps = len(plans[0])
    table = np.full((steps, plans[0].shape[1], len(plans), plans[0].shape[2]), -1)
    for client, plan in enumerate(plans):
        table[steps - len(plan) :, :, client] = plan
    counts = (table >= 0).sum(-1)
    real = torch.from_numpy(table >= 0).to(pool.x.device)
    padded = np.where(table >= 0, table, table[..., :1])  # -1 becomes the batch's first sample
    index = torch.from_numpy(padded).to(pool.x.device)

    def batch(step: int, k: int) -> Batch:
        sizes = [int(n) for n in counts[step, k] if n]
        part = (step, k, slice(len(sizes)), slice(max(sizes)))
        at = index[part]
        x = pool.x.index_select(0, at.flatten()).unflatten(0, at.shape)
        return Batch(x, pool.y[at], sizes, real[part])

    for step in range(steps):
        yield [batch(step, k) for k in range(table.shape[1])]


def cohorts(lengths: Sequence[int], most: int) -> list[list[int]]:
    """Clients from largest to smallest, in even groups of at most `most`."""
    order = np.argsort(-np.asarray(lengths), kind="stable")
    if not len(order):
        return []
    groups = math.ceil(len(order) / most)
    return [group.tolist() for group in np.array_split(order, groups)]
