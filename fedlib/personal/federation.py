"""What every method is given: the clients, and one round's worth of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedlib import cohort
from fedlib.cohort import Network, Pool, Step, devices
from fedlib.data import Split
from fedlib.errors import InputError
from fedlib.seeds import stream
from fedlib.validation import Count, Share, check


@dataclass(frozen=True, eq=False)
class Federation:
    """The clients and their common terms. Methods that are compared share one federation."""

    net: Network
    initial: Tensor
    """The row that every client starts from."""
    pool: Pool
    splits: Sequence[Split]
    """Each client's indices into the pool."""
    epochs: int = 1
    batch_size: int = 32
    participation: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        check("participation", self.participation, Annotated[Share, Field(gt=0)])
        check("epochs", self.epochs, Count)
        check("batch_size", self.batch_size, Count)
        if not self.splits:
            raise InputError("There are no clients. Give at least one.")
        for client, split in enumerate(self.splits):
            if len(split.train) < self._fewest:
                raise InputError(
                    f"Client {client} has {len(split.train)} training samples, and this model "
                    f"needs {self._fewest} or more. Leave it out."
                )

    def __len__(self) -> int:
        return len(self.splits)

    @property
    def floats(self) -> Tensor:
        """A mask of the entries of a row that can be sent: all but BatchNorm's batch counters."""
        return ~self.net.counters

    @property
    def _fewest(self) -> int:
        """The fewest samples that the model can train on. BatchNorm needs two."""
        return 2 if self.net.has_norm else 1

    def head(self, method: str) -> Tensor:
        """The entries of a row that belong to the last linear layer, which this method needs."""
        if self.net.head not in self.net.layers:
            raise InputError(
                f"{method}'s head is the last nn.Linear, and this model has none that can be "
                "trained. End the model with one, or choose another method."
            )
        mask = torch.zeros_like(self.net.norm)
        mask[self.net.layers[self.net.head]] = True
        return mask

    def sample(self, number: int) -> np.ndarray:
        """Who takes part in a round. It does not depend on the method."""
        count = max(1, round(self.participation * len(self)))
        return np.sort(stream(self.seed, "sample", number).choice(len(self), count, replace=False))

    def for_each_client(self, row: Tensor) -> Tensor:
        """A table with a copy of `row` for each client."""
        self.reserve(len(self) * row.numel())
        return row.repeat(len(self), 1)

    def reserve(self, scalars: int) -> None:
        """Refuse, before allocating it, a table that the device could never hold."""
        memory = devices.memory(self.initial.device)
        needed = scalars * torch.float32.itemsize
        if needed > memory / 2:
            raise InputError(
                f"For {len(self):,} clients this method needs a table of "
                f"{needed / 2**30:,.1f} GiB, over half of the {memory / 2**30:,.1f} GiB here. "
                "Use fewer clients, a smaller model, or fedavg-ft, which stores a single model."
            )

    def hold_out(self, client: int, share: float) -> tuple[np.ndarray, np.ndarray]:
        """Cut a client's training data into a part to fit and a part to check, the same each time.

        The validation split is left for tuning. Data too small to cut serves as both parts.
        """
        train = stream(self.seed, "hold out", client).permutation(self.splits[client].train)
        if len(train) < 2 * self._fewest:
            return train, train
        held = np.clip(round(share * len(train)), self._fewest, len(train) - self._fewest)
        return train[held:], train[:held]


@dataclass(frozen=True, eq=False)
class Round:
    """Some clients at one round. Row g of each matrix belongs to `clients[g]`."""

    federation: Federation
    number: int
    clients: np.ndarray
    purpose: str = "train"
    """Evaluation draws from other random streams than training does."""
    diverged: set[int] = field(default_factory=set)

    def __len__(self) -> int:
        return len(self.clients)

    @property
    def net(self) -> Network:
        return self.federation.net

    @property
    def index(self) -> Tensor:
        """The clients, for picking their rows out of a table."""
        return torch.as_tensor(self.clients, device=self.federation.initial.device)

    def streams(self, label: str = "") -> list[np.random.Generator]:
        """Each client's generator for this round, whoever else takes part."""
        seed = self.federation.seed
        return [stream(seed, self.purpose, label, self.number, i) for i in self.clients]

    def broadcast(self, row: Tensor) -> Tensor:
        """A copy of one model for each client."""
        return row.repeat(len(self), 1)

    def one_by_one(self) -> Iterator["Round"]:
        """The same round, for one client at a time."""
        for g in range(len(self)):
            yield replace(self, clients=self.clients[g : g + 1])

    def train(
        self,
        models: Tensor,
        step: Step,
        *,
        shards: Sequence[np.ndarray] | None = None,
        epochs: int | None = None,
        state: dict[str, Tensor] | None = None,
        phase: str = "",
        **options: Any,
    ) -> Tensor:
        """Train each client's model on its own data, and return the trained models.

        A client that diverges is recorded, and hands back the model that it was given. `state`
        is updated in place. Give each training of one round its own `phase`, for a fresh batch
        order. `options` are those of `cohort.train`.
        """
        federation = self.federation
        if epochs == 0:
            return models.clone()
        if shards is None:
            shards = [federation.splits[i].train for i in self.clients]
        out = cohort.train(
            self.net,
            models,
            federation.pool,
            shards,
            self.streams(phase),
            step,
            epochs=epochs or federation.epochs,
            batch_size=federation.batch_size,
            state=state,
            **options,
        )
        # A client has diverged if its model or any of its state has. It gets all of them back.
        state = state or {}
        before_and_after = [(models, out.models)]
        before_and_after += [(rows, out.state[key]) for key, rows in state.items()]
        failed = sorted({g for _, after in before_and_after for g in cohort.diverged(after)})
        self.diverged.update(self.clients[failed].tolist())
        for before, after in before_and_after:
            after[failed] = before[failed]
        for key, rows in state.items():
            rows.copy_(out.state[key])
        return out.models

    def average(self, models: Tensor, *, weighted: bool = True) -> Tensor:
        """The mean model, by training-set size unless told otherwise, without diverged clients."""
        weights = np.ones(len(self), np.int64)
        if weighted:
            weights = np.array([len(self.federation.splits[i].train) for i in self.clients])
        diverged = np.isin(self.clients, list(self.diverged))
        # If all diverged, each row is what the server sent, so their mean changes nothing.
        if not diverged.all():
            weights[diverged] = 0
        return self.net.average(models, models.new_tensor(weights))
