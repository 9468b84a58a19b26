"""Run trained models, changing nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedlib.cohort.batches import Pool, cohorts, cut, in_step
from fedlib.cohort.losses import Outputs, cross_entropy
from fedlib.cohort.network import Network, cohort_size


@dataclass(frozen=True)
class Scores:
    """Each client's number of right answers, number of samples and mean loss."""

    correct: np.ndarray
    count: np.ndarray
    loss: np.ndarray

    @property
    def accuracy(self) -> np.ndarray:
        """Each client's share of right answers."""
        return self.correct / self.count


def _batch_size(net: Network) -> int:
    return 256 if net.device.type == "cuda" else 32


def _tensors(net: Network, rows: Tensor) -> dict[str, Tensor]:
    views = net.views(rows, net.trainable + net.buffers)
    return {key: view.contiguous() for key, view in views.items()}


@torch.no_grad()
def evaluate(
    net: Network,
    models: Tensor,
    pool: Pool,
    shards: Sequence[np.ndarray],
    answer: Callable[[Tensor, Outputs], Tensor] = lambda rows, outputs: outputs.logits,
) -> Scores:
    """Score each model on its own shard, by the logits that `answer` gives for some of the rows."""
    count = np.array([len(shard) for shard in shards])
    totals = models.new_zeros(2, len(models), dtype=torch.float64)
    width = _batch_size(net)
    for members in cohorts(count.tolist(), cohort_size(net, width)):
        index = torch.tensor(members, device=models.device)
        tensors, sums = _tensors(net, models[index]), totals[:, index]
        plans = [cut(shards[client], width)[:, None] for client in members]  # one batch a step
        for (batch,) in in_step(pool, plans):
            active = len(batch.counts)
            outputs = net.outputs({key: value[:active] for key, value in tensors.items()}, batch.x)
            logits = answer(index[:active], outputs)
            sums[0, :active] += ((logits.argmax(2) == batch.y) & batch.real).sum(1)
            sums[1, :active] += cross_entropy(logits, batch.y).where(batch.real, 0).sum(1)
        totals[:, index] = sums
    correct, loss_sum = totals.cpu().numpy()
    return Scores(correct.astype(np.int64), count, loss_sum / np.maximum(count, 1))


@torch.no_grad()
def predict(net: Network, models: Tensor, x: Tensor) -> Tensor:
    """Every model's logits on the same samples: [models, samples, classes]."""
    logits = models.new_empty(len(models), len(x), net.classes)
    width = _batch_size(net)
    most = min(cohort_size(net, width), max(1, len(models)))
    # Few models leave room for more samples at a time, up to 8 times as many.
    room = max(1, cohort_size(net, width) // most)
    width *= min(8, room)
    for rows, out in zip(models.split(most), logits.split(most), strict=True):
        tensors = _tensors(net, rows)
        for start in range(0, len(x), width):
            some = slice(start, start + width)
            out[:, some] = net.outputs(tensors, x[None, some]).logits
    return logits
