"""What a client does before its one upload: train, and keep the epoch that validates best."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedlib.cohort import (
    Epochs,
    LocalBatch,
    Loss,
    Network,
    Outputs,
    Pool,
    cross_entropy,
    diverged,
    evaluate,
    sgd,
)

_UNSEEN_COUNT = 0.1  # added to every class's count, so that a class with none has a logarithm


@dataclass(frozen=True, eq=False)
class BestEpochs:
    """A cohort after local training."""

    models: Tensor  # [G, D], each from its best epoch
    loss_curves: np.ndarray  # [G, epochs]
    score_curves: np.ndarray  # [G, epochs] validation accuracy; its maximum is the score
    diverged: np.ndarray  # [G] bool


def train_clients(
    net: Network,
    models: Tensor,
    pool: Pool,
    training: Sequence[np.ndarray],
    validation: Sequence[np.ndarray],
    rngs: Sequence[np.random.Generator],
    *,
    epochs: int,
    batch_size: int,
    lr: float,
    momentum: float,
    weight_decay: float,
    l1: float = 0.0,
    loss: Loss | None = None,
    counts: Tensor | None = None,
    saved: dict[str, Any] | None = None,
    progress: Callable[[float, Callable[[], Any]], None] = lambda fraction, saved: None,
) -> BestEpochs:
    """SGD with cosine decay to zero, stepped per epoch. The earliest best epoch wins.

    `counts` is each client's samples of each class, which a `loss` finds in its `state`. Outputs
    beyond those classes are never an answer.

    After each epoch, `progress` gets the fraction done, and a function that returns the state so
    far. Pass that state as `saved` to resume.
    """
    state = {} if counts is None else {"counts": counts}
    classes = None if counts is None else counts.shape[1]

    def rate(epoch: int) -> float:
        return lr * (1 + math.cos(math.pi * epoch / epochs)) / 2

    step = sgd(rate, momentum=momentum, weight_decay=weight_decay, l1=l1, loss=loss)
    trainer = Epochs(net, models, pool, training, rngs, step, batch_size=batch_size, state=state)
    found: dict[str, Any] = saved or {"best": models.clone(), "losses": [], "scores": []}
    if saved:
        trainer.restore(saved.pop("trainer"))
    best, losses, scores = found["best"], found["losses"], found["scores"]
    for epoch in range(len(scores), epochs):
        out = trainer.run(epoch)
        score = evaluate(net, out.models, pool, validation, among(classes)).accuracy
        best_so_far = np.max(scores, axis=0, initial=-1)  # -1 before the first epoch
        better = np.flatnonzero(score > best_so_far)
        rows = torch.as_tensor(better, device=best.device)
        best[rows] = out.models[rows]
        losses.append(np.array(out.loss.tolist()))
        scores.append(score)
        found["failed"] = np.isin(np.arange(len(models)), diverged(out.models))
        progress(len(scores) / epochs, lambda: found | {"trainer": trainer.saved()})
    return BestEpochs(best, np.stack(losses, axis=1), np.stack(scores, axis=1), found["failed"])


def among(classes: int | None) -> Callable[[Tensor, Outputs], Tensor]:
    """An `answer` for `evaluate` that leaves out any outputs beyond the classes."""
    return lambda rows, outputs: outputs.logits[..., :classes]


def logit_adjusted(batch: LocalBatch) -> Tensor:
    """Cross-entropy with the client's log class counts added to the logits (Menon et al., 2021)."""
    priors = (batch.state["counts"] + _UNSEEN_COUNT).log()
    return cross_entropy(batch.outputs.logits + priors[:, None], batch.y)


def last_layer(net: Network, row: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Copies of a model's last weight and bias. A layer without a bias has one of zeros."""
    tensors = net.unflatten(row.cpu())
    weight = tensors[f"{net.head}.weight"]
    bias = tensors.get(f"{net.head}.bias", weight.new_zeros(len(weight)))
    return weight.numpy().copy(), bias.numpy().copy()


def layer_columns(net: Network, prefix: str) -> np.ndarray:
    """Where a module's stored tensors, BatchNorm statistics included, lie in a model's row."""
    return _columns(net, [key for key in net.slices if key.startswith(f"{prefix}.")])


def random_columns(net: Network, rng: np.random.Generator) -> np.ndarray:
    """The same for rnd_layer: a random tenth of the stored tensors, and at least one."""
    keys = sorted(net.slices)
    drawn = rng.choice(len(keys), max(1, len(keys) // 10), replace=False)
    return _columns(net, [keys[i] for i in sorted(drawn)])


def _columns(net: Network, keys: list[str]) -> np.ndarray:
    spans = [net.slices[key] for key in keys]
    return np.concatenate([np.arange(span.start, span.stop) for span in spans])
