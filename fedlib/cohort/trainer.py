"""Local training, for many clients at once. Each ends as if it had trained alone."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedlib.cohort import threads
from fedlib.cohort.batches import Batch, Pool, cohorts, cut, in_step
from fedlib.cohort.devices import torch_threads
from fedlib.cohort.losses import Loss
from fedlib.cohort.network import Network, Question, cohort_size
from fedlib.cohort.steps import Step, Update
from fedlib.errors import InputError
from fedlib.seeds import torch_stream


@dataclass(frozen=True)
class Trained:
    """Each client's model, step state, mean loss over its last epoch, and number of updates."""

    models: Tensor
    state: dict[str, Tensor]
    loss: Tensor
    updates: np.ndarray


def diverged(models: Tensor) -> list[int]:
    """The rows that hold a NaN or an infinity."""
    finite = models.abs().amax(1).isfinite()
    return (~finite).nonzero().flatten().tolist()


def train(
    net: Network,
    models: Tensor,
    pool: Pool,
    shards: Sequence[np.ndarray],
    rngs: Sequence[np.random.Generator],
    step: Step,
    *,
    epochs: int = 1,
    batch_size: int,
    batches: int = 1,
    state: Mapping[str, Tensor] | None = None,
    updates: int | None = None,
) -> Trained:
    """Train a copy of each row of `models` on its own shard of the pool.

    Args:
        rngs: One generator per client, for its batch order and dropout masks.
        step: Makes one update; see `sgd`.
        epochs: Passes over each shard. With BatchNorm, a last batch of one sample is skipped.
        batches: Separate batches per update. An epoch has that many times fewer updates.
        state: Further tensors with a row per client, for the step to read and change.
        updates: Make this many updates, reshuffling as needed, in place of counting epochs.
    """
    training = _Training(net, models, pool, shards, rngs, step, batch_size, batches, state, updates)
    for cohort in training.cohorts():
        for epoch in range(epochs if updates is None else 1):
            cohort.run(epoch)
        cohort.write_back()
    return training.result


class Epochs:
    """`train`, an epoch at a time. Each result is overwritten by the next: clone what you keep."""

    def __init__(
        self,
        net: Network,
        models: Tensor,
        pool: Pool,
        shards: Sequence[np.ndarray],
        rngs: Sequence[np.random.Generator],
        step: Step,
        *,
        batch_size: int,
        state: Mapping[str, Tensor] | None = None,
    ) -> None:
        given = net, models, pool, shards, rngs, step
        self._training = _Training(*given, batch_size, 1, state, None)
        self._cohorts = list(self._training.cohorts())

    def run(self, epoch: int) -> Trained:
        """Train every client for one more epoch, which has this number."""
        for cohort in self._cohorts:
            cohort.run(epoch)
            cohort.write_back()
        return self._training.result

    def saved(self) -> list[Any]:
        """All that `restore` needs to go on exactly, momentum and random streams included."""
        return [cohort.saved() for cohort in self._cohorts]

    def restore(self, saved: list[Any]) -> None:
        for cohort, own in zip(self._cohorts, saved, strict=True):
            cohort.restore(own)


@dataclass
class _Training:
    """One call's arguments, and the result that its cohorts fill in."""

    net: Network
    models: Tensor
    pool: Pool
    shards: Sequence[np.ndarray]
    rngs: Sequence[np.random.Generator]
    step: Step
    batch_size: int
    batches: int
    state: Mapping[str, Tensor] | None
    updates: int | None

    def __post_init__(self) -> None:
        if not len(self.models) == len(self.shards) == len(self.rngs):
            raise InputError(
                f"Got {len(self.models)} models, {len(self.shards)} shards and {len(self.rngs)} "
                "generators. Pass one of each per client."
            )
        least, why = (2, " for BatchNorm") if self.net.has_norm else (1, "")
        if self.batch_size < least:
            raise InputError(f"The batch size is {self.batch_size}. Use {least} or more{why}.")
        for client, shard in enumerate(self.shards):
            if len(shard) < least:
                raise InputError(
                    f"The client in row {client} has {len(shard)} training samples. "
                    f"Give it {least} or more{why}, or leave it out."
                )
        self.result = Trained(
            self.models.detach().clone(memory_format=torch.contiguous_format),
            {name: rows.detach().contiguous().clone() for name, rows in (self.state or {}).items()},
            self.models.new_zeros(len(self.models)),
            np.zeros(len(self.models), dtype=np.int64),
        )

    def cohorts(self) -> Iterator["_Cohort"]:
        lengths = [len(shard) for shard in self.shards]
        most = cohort_size(self.net, min(self.batch_size, max(lengths, default=1)))
        return (_Cohort(self, members) for members in cohorts(lengths, most))

    def plan(self, client: int, width: int) -> np.ndarray:
        """One epoch of a client's batches, as [updates, batches, width]."""

        def shuffled() -> np.ndarray:
            return cut(self.rngs[client].permutation(self.shards[client]), width, self.net.has_norm)

        passes = [shuffled()]
        batches_a_pass = len(passes[0])
        updates = self.updates
        if updates is None:
            updates = max(1, batches_a_pass // self.batches)
        needed = updates * self.batches
        while len(passes) * batches_a_pass < needed:
            passes.append(shuffled())
        return np.concatenate(passes)[:needed].reshape(-1, self.batches, width)


class _Cohort:
    """The clients that share one stacked network, largest first."""

    def __init__(self, training: _Training, members: list[int]) -> None:
        self.training, self.members, self.net = training, members, training.net
        self.index = torch.tensor(members, device=self.net.device)
        rows = training.result.models.index_select(0, self.index)
        self.w = rows[:, : self.net.P].contiguous()
        buffers = self.net.views(rows, self.net.buffers)
        self.buffers = {key: buffer.contiguous().clone() for key, buffer in buffers.items()}
        self.state = {name: rows[self.index] for name, rows in training.result.state.items()}
        self.threads = torch.get_num_threads() if self.net.threaded else 1
        self.slots: dict[str, Tensor] = {}
        self.loss = self.w.new_zeros(len(members))
        device = self.net.device if self.net.device.type == "cuda" else "cpu"
        self.generators = [torch_stream(training.rngs[client], device) for client in members]

    @torch.no_grad()
    def run(self, epoch: int) -> None:
        training = self.training
        width = min(training.batch_size, len(training.shards[self.members[0]]))
        plans = [training.plan(client, width) for client in self.members]
        self.loss.zero_()
        with torch_threads(1) if self.threads > 1 else nullcontext():
            for batches in in_step(training.pool, plans):
                self._update(batches, epoch)
        updates = [len(plan) for plan in plans]
        self.loss /= torch.tensor(updates, device=self.net.device).clamp(min=1)
        training.result.updates[self.members] += updates

    def _update(self, batches: list[Batch], epoch: int) -> None:
        active = len(batches[0].counts)
        # Through `data`, a buffer updates in place without invalidating the others' history.
        buffers = {key: buffer[:active].data for key, buffer in self.buffers.items()}
        state = {name: rows[:active] for name, rows in self.state.items()}
        losses = []

        def grad(w: Tensor | None = None, batch: int = 0, loss: Loss | None = None) -> Tensor:
            at = self.w[:active] if w is None else w
            question = Question(at, buffers, batches[batch], self.generators[:active], loss, state)
            value, gradient = threads.gradient(self.net, question, self.threads)
            losses.append(value)
            return gradient

        def slot(name: str) -> Tensor:
            if name not in self.slots:
                self.slots[name] = torch.zeros_like(self.w)
            return self.slots[name][:active]

        self.training.step(Update(self.w[:active], grad, state, slot, epoch))
        if losses:
            self.loss[:active] += losses[0]

    def saved(self) -> dict[str, Any]:
        return {
            "tensors": [self.w, self.buffers, self.state, self.slots],
            "orders": [self.training.rngs[client].bit_generator.state for client in self.members],
            "masks": [generator.get_state() for generator in self.generators],
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self.w, self.buffers, self.state, self.slots = saved["tensors"]
        for i, client in enumerate(self.members):
            self.training.rngs[client].bit_generator.state = saved["orders"][i]
            self.generators[i].set_state(saved["masks"][i])

    def write_back(self) -> None:
        result = self.training.result
        result.models[:, : self.net.P].index_copy_(0, self.index, self.w)
        if self.buffers:
            buffers = [rows.reshape(len(self.w), -1).to(self.w) for rows in self.buffers.values()]
            result.models[:, self.net.P :].index_copy_(0, self.index, torch.cat(buffers, 1))
        result.loss[self.index] = self.loss
        for name, rows in self.state.items():
            result.state[name][self.index] = rows
