"""A local step: what a method does with one update's batches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from fedlib.cohort.losses import Loss


class Gradient(Protocol):
    def __call__(
        self, w: Tensor | None = None, batch: int = 0, loss: Loss | None = None
    ) -> Tensor: ...


@dataclass(frozen=True)
class Update:
    """What a step sees: one row for each client at work. It changes them in place.

    Attributes:
        w: The trainable part of the models.
        grad: `grad(w, batch, loss)` is the gradient at any `w`, by default the current one, on
            one of this update's batches. The default loss is cross-entropy.
        state: The tensors that were passed to `train` as `state`.
        slot: `slot(name)` is scratch like `w`, which starts at zero and lasts one call of `train`.
        epoch: Counted from zero.
    """

    w: Tensor
    grad: Gradient
    state: dict[str, Tensor]
    slot: Callable[[str], Tensor]
    epoch: int


Step = Callable[[Update], None]


def sgd(
    lr: float | Callable[[int], float],
    momentum: float = 0.0,
    weight_decay: float = 0.0,
    l1: float = 0.0,
    clip: float | None = None,
    only: slice | Tensor | None = None,
    loss: Loss | None = None,
) -> Step:
    """`torch.optim.SGD`'s update, at a fixed rate or one that follows the epoch.

    `clip` bounds each client's gradient norm, before decay. `only` freezes all other scalars.
    `loss` takes a `LocalBatch`, and stands in for cross-entropy.
    """
    columns = only if isinstance(only, slice) else slice(None)

    def step(u: Update) -> None:
        gradient = u.grad(loss=loss) if loss else u.grad()
        w, g = u.w[:, columns], gradient[:, columns]
        if isinstance(only, Tensor):
            g *= only
        if clip is not None:
            norm = torch.linalg.vector_norm(g, dim=1, keepdim=True)
            g *= (clip / (norm + 1e-6)).clamp_(max=1)
        if weight_decay:
            g.add_(w, alpha=weight_decay)
        if l1:
            g.add_(w.sign(), alpha=l1)
        if isinstance(only, Tensor) and (weight_decay or l1):
            g *= only
        if momentum:
            velocity = u.slot("velocity")[:, columns]
            g = torch.add(g, velocity, alpha=momentum, out=velocity)
        w.sub_(g, alpha=lr(u.epoch) if callable(lr) else lr)

    return step
