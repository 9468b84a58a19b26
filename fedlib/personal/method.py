"""What a personalized method is: settings, a first state, a round, and the models to score."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field
from torch import Tensor

from fedlib.cohort import Outputs
from fedlib.errors import InputError
from fedlib.personal.federation import Federation, Round
from fedlib.validation import check

FLOAT_BYTES = 4  # values are sent as float32
LR_RANGE = (0.01, 0.3)  # where tuning first looks for η

State = dict[str, Tensor]
"""All that the server and the clients remember between rounds."""


class Traffic(NamedTuple):
    """Bytes sent in one round, summed over its participants."""

    down: int
    up: int

    @classmethod
    def each_way(cls, now: Round, scalars: int | Tensor) -> "Traffic":
        """Every participant gets and returns this many float32 values."""
        total = FLOAT_BYTES * int(scalars) * len(now)
        return cls(total, total)


def setting(
    default: float | None, low: float = 0, high: float = math.inf, whole: bool = False
) -> Any:
    """A numeric field and its range, ends included."""
    number = int if whole else float
    limits = Field(ge=low, le=high if high < math.inf else None)
    kind: Any = Annotated[number, limits]
    if default is None:
        kind = kind | None
    return field(default=default, metadata={"range": (low, high), "kind": kind})


def one_of(default: str, *others: str) -> Any:
    """A field that takes one of these words."""
    return field(default=default, metadata={"kind": Literal[(default, *others)]})


@dataclass(frozen=True, kw_only=True)
class Method(ABC):
    """A method's fields are its settings. It keeps nothing else: the rest is in the state."""

    label: ClassVar[str]
    """The name in tables and legends."""

    search: ClassVar[Mapping[str, tuple[float, float]] | None] = None
    """The range in which tuning first looks for each setting besides η, the most important first.
    By default, each positive float setting is tried from a tenth to ten times its value."""

    lr: float = setting(0.01)
    """η, the clients' learning rate."""

    def __post_init__(self) -> None:
        for spec in fields(self):
            kind = spec.metadata.get("kind")  # which `setting` and `one_of` put there
            if kind is not None:
                check(f"{self.label}'s {spec.name}", getattr(self, spec.name), kind)

    @abstractmethod
    def init(self, federation: Federation) -> State:
        """The state before the first round."""

    @abstractmethod
    def apply(self, state: State, now: Round) -> Traffic:
        """Play one round. The state is changed in place, as it can hold a model per client."""

    @abstractmethod
    def models(self, state: State, now: Round) -> Tensor:
        """The models that these clients would use now. This must leave the state alone."""

    def predict(self, state: State, clients: Tensor, outputs: Outputs) -> Tensor:
        """The logits that these clients answer with, [clients, batch, classes]."""
        return outputs.logits

    def search_space(self, clients: int, rounds: int) -> dict[str, tuple[float, float]]:
        """The ranges to tune over, for a federation of this size and length."""
        if self.search is not None:
            space = dict(self.search)
        else:
            space = {}
            for name, value in vars(self).items():
                if name != "lr" and isinstance(value, float) and value > 0:
                    space[name] = (value / 10, 10 * value)
        for name, (low, high) in space.items():
            if name not in vars(self) or not 0 < low < high:
                raise InputError(
                    f"{self.label} searches {name} from {low} to {high}. Name one of its fields, "
                    "with a rising range above zero."
                )
        space.setdefault("lr", LR_RANGE)
        return space

    def work(self, train: float, epochs: int, batch_size: int) -> tuple[float, float]:
        """Roughly how many samples a client trains on, if it has `train` of them.

        The first number is for one round. The second is for adapting its model before it is
        scored. Only estimates of time use them.
        """
        return train * epochs, 0

    def note(self, federation: Federation) -> str | None:
        """Anything that a reader of this method's results on this federation should be told."""
        return None
