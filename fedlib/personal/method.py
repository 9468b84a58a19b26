"""What a personalized method is: settings, a first state, a round, and the models to score."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from fedlib.errors import InputError, unknown
from fedlib.personal.federation import Federation, Round

State = dict[str, Tensor]
"""All that the server and the clients remember between rounds."""


class Traffic(NamedTuple):
    """Bytes sent in one round, summed over its participants."""

    down: int
    up: int

    @classmethod
    def each_way(cls, now: Round, scalars: int | Tensor) -> "Traffic":
        """Every participant gets and returns this many float32 values."""
        total = 4 * int(scalars) * len(now)
        return cls(total, total)


def setting(default: float | None, low: float = 0, high: float = math.inf, **kind: bool) -> Any:
    """A numeric field and its range, ends included. `whole=True` asks for an integer."""
    return field(default=default, metadata={"range": (low, high), **kind})


def one_of(default: str, *others: str) -> Any:
    """A field that takes one of these words."""
    return field(default=default, metadata={"words": (default, *others)})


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
            value = getattr(self, spec.name)
            if "words" in spec.metadata and value not in spec.metadata["words"]:
                raise unknown(f"{spec.name} of {self.label}", value, spec.metadata["words"])
            if "range" not in spec.metadata or (value is None and spec.default is None):
                continue
            (low, high), whole = spec.metadata["range"], spec.metadata.get("whole")
            number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
            if not (number and math.isfinite(value) and low <= value <= high):
                span = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
                kind = "whole number" if whole else "number"
                raise InputError(f"{self.label}'s {spec.name} is {value!r}. Give a {kind}, {span}.")

    @abstractmethod
    def init(self, federation: Federation) -> State:
        """The state before the first round."""

    @abstractmethod
    def apply(self, state: State, now: Round) -> Traffic:
        """Play one round. The state is changed in place, as it can hold a model per client."""

    @abstractmethod
    def models(self, state: State, now: Round) -> Tensor:
        """The models that these clients would use now. This must leave the state alone."""

    def search_space(self, clients: int, rounds: int) -> dict[str, tuple[float, float]]:
        """The ranges to tune over, for a federation of this size and length."""
        own = {k: v for k, v in vars(self).items() if isinstance(v, float) and v > 0 and k != "lr"}
        space = (
            {k: (v / 10, 10 * v) for k, v in own.items()} if self.search is None else self.search
        )
        for name, (low, high) in space.items():
            if name not in vars(self) or not 0 < low < high:
                raise InputError(
                    f"{self.label} searches {name} from {low} to {high}. Name one of its fields, "
                    "with a rising range above zero."
                )
        return {**space, "lr": space.get("lr", (0.01, 0.3))}

    def note(self, federation: Federation) -> str | None:
        """Anything that a reader of this method's results on this federation should be told."""
        return None
