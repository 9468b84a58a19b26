"""The selectors by name. Each takes `(market, K, rng)` and returns the indices of its team."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedlib.errors import InputError, choose
from fedlib.oneshot.coverage import select_by_coverage
from fedlib.oneshot.select import Settings, cv, dedes, ds, rs
from fedlib.oneshot.shares import estimate_shares, smoothed_counts
from fedlib.plugins import broken, is_plugin, load_plugin, short_name


@dataclass(frozen=True, eq=False)
class Uploads:
    """All that a selector may see of a market, with an entry for each model.

    Attributes:
        scores: Validation accuracies, from 0 to 1.
        sizes: Numbers of training samples.
        head_weights: Last layers, as [classes, features].
    """

    scores: np.ndarray
    sizes: np.ndarray
    head_weights: Sequence[np.ndarray]
    head_biases: Sequence[np.ndarray]
    architectures: Sequence[str]

    @classmethod
    def of(cls, market: Any) -> "Uploads":
        """A trained market without its label counts and its predictions."""
        heads = market.head_weights, market.head_biases
        return cls(market.scores.copy(), market.sizes.copy(), *heads, market.architectures)

    def __len__(self) -> int:
        return len(self.scores)

    def vectors(self) -> list[np.ndarray]:
        """Each last layer as one vector: its weight, then its bias."""
        heads = zip(self.head_weights, self.head_biases, strict=True)
        return [np.concatenate([weight.ravel(), bias]) for weight, bias in heads]


@dataclass(frozen=True)
class Selector:
    """A function that picks a team, and its name in tables."""

    label: str
    function: Callable[..., Any]
    plugin: str = ""

    def __call__(self, market: Any, K: int, rng: np.random.Generator, **options: Any) -> np.ndarray:
        try:
            team = np.asarray(self.function(Uploads.of(market), K, rng, **options))
        except Exception as error:
            if not self.plugin:
                raise
            raise broken(self.plugin, "failed", error) from error
        whole = team.ndim == 1 and team.dtype.kind in "iu"
        if not (whole and 0 < len(set(team) & set(range(len(market)))) == len(team) <= K):
            raise InputError(
                f"The selector {self.plugin or self.label} returned {team.tolist()!r:.60}. Return "
                f"up to {K} different indices, from 0 to {len(market) - 1}."
            )
        return team


def _dedes(market: Uploads, K: int, rng: Any, settings: Settings | None = None) -> np.ndarray:
    uploads = market.vectors(), market.scores, market.sizes
    return dedes(*uploads, K, rng, settings or Settings(), market.architectures).team


def _coverage(market: Uploads, K: int, rng: Any) -> Any:
    shares = estimate_shares(market.head_weights, market.head_biases)
    return select_by_coverage(smoothed_counts(shares, market.sizes), K)


SELECTORS = {
    "dedes": Selector("DeDES", _dedes),
    "coverage": Selector("Coverage's team", _coverage),
    "cv": Selector("CV", lambda market, K, rng: cv(market.scores, K)),
    "ds": Selector("DS", lambda market, K, rng: ds(market.sizes, K)),
    "rs": Selector("RS", lambda market, K, rng: rs(len(market), K, rng)),
}


def selector(name: str | Callable[..., Any]) -> Selector:
    """A selector by name, as `file.py:function`, or from a function."""
    if callable(name):
        return Selector(getattr(name, "__name__", type(name).__name__), name)
    if is_plugin(name):
        return Selector(short_name(name), load_plugin(name), name)
    return choose("method", name, SELECTORS)
