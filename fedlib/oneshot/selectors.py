"""The selectors by name. Each takes `(market, K, rng)` and returns the indices of its team."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fedlib.errors import InputError, choose
from fedlib.oneshot.coverage import select_by_coverage, select_by_pairs
from fedlib.oneshot.select import PUBLISHED, Settings, cv, dedes, ds, rs
from fedlib.oneshot.shares import estimate_shares, smoothed_counts
from fedlib.plugins import broken, is_plugin, load_plugin, short_name


@dataclass(frozen=True, eq=False)
class Uploads:
    """All that a selector or a vote may see of a market, with an entry for each model.

    Attributes:
        scores: Validation accuracies, from 0 to 1.
        sizes: Numbers of training samples.
        head_weights: Last layers, as [classes, features].
        settings: The paper's DeDES for this market, whose clustering depends on the partition.
        shares: Class shares, where an experiment grants them in place of the estimated ones.
        layers: A vector for each model, where an experiment studies another layer than the last.
    """

    scores: np.ndarray
    sizes: np.ndarray
    head_weights: Sequence[np.ndarray]
    head_biases: Sequence[np.ndarray]
    architectures: Sequence[str]
    settings: Settings = PUBLISHED
    shares: Any = None
    layers: Sequence[np.ndarray] | None = None

    @classmethod
    def of(cls, market: Any, **changes: Any) -> "Uploads":
        """A trained market without its label counts and its predictions."""
        if not isinstance(market, Uploads):
            market = cls(
                market.scores,
                market.sizes,
                market.head_weights,
                market.head_biases,
                market.architectures,
            )
        return replace(market, scores=market.scores.copy(), sizes=market.sizes.copy(), **changes)

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def classes(self) -> int:
        return len(self.head_weights[0])

    def vectors(self) -> list[np.ndarray]:
        """A vector for each model: `layers` if given, else its last layer's weight, then bias."""
        if self.layers is not None:
            return list(self.layers)
        heads = zip(self.head_weights, self.head_biases, strict=True)
        return [np.concatenate([weight.ravel(), bias]) for weight, bias in heads]

    def counts(self) -> Tensor:
        """Each model's samples of each class, [models, classes], as Coverage estimates them."""
        if self.shares is None:
            shares = estimate_shares(self.head_weights, self.head_biases)
        else:
            shares = torch.as_tensor(self.shares)
        return smoothed_counts(shares, self.sizes)

    def members(self, team: np.ndarray) -> "Uploads":
        """The entries of these models alone."""
        return Uploads(
            scores=self.scores[team],
            sizes=self.sizes[team],
            head_weights=[self.head_weights[i] for i in team],
            head_biases=[self.head_biases[i] for i in team],
            architectures=[self.architectures[i] for i in team],
            settings=self.settings,
            shares=None if self.shares is None else self.shares[team],
        )


@dataclass(frozen=True)
class Named:
    """A built-in function or a user's, and its name in tables."""

    label: str
    function: Callable[..., Any]
    plugin: str = ""

    @classmethod
    def of(cls, name: str | Callable[..., Any], kind: str, built_in: Mapping[str, Self]) -> Self:
        if isinstance(name, cls):
            return name
        if callable(name):
            return cls(getattr(name, "__name__", type(name).__name__), name)
        if is_plugin(name):
            return cls(short_name(name), load_plugin(name), name)
        return choose(kind, name, built_in)

    def run(self, *arguments: Any) -> Any:
        if not self.plugin:
            return self.function(*arguments)
        function = load_plugin(self.plugin)  # as its file is now
        try:
            return function(*arguments)
        except Exception as error:
            raise broken(self.plugin, "failed", error) from error


class Selector(Named):
    """A function that picks a team. It is shown only the market's `Uploads`."""

    def __call__(self, market: Any, K: int, rng: np.random.Generator, **given: Any) -> np.ndarray:
        team = np.asarray(self.run(Uploads.of(market, **given), K, rng))
        if not _is_a_team(team, K, len(market)):
            raise InputError(
                f"The selector {self.plugin or self.label} returned {team.tolist()!r:.60}. Return "
                f"up to {K} different indices, from 0 to {len(market) - 1}."
            )
        return team


def _is_a_team(team: np.ndarray, K: int, m: int) -> bool:
    """Whether it lists from 1 to K different models, out of m."""
    if team.ndim != 1 or team.dtype.kind not in "iu":  # signed or unsigned integers
        return False
    all_different = len(set(team)) == len(team)
    all_exist = set(team) <= set(range(m))
    return 1 <= len(team) <= K and all_different and all_exist


def _dedes(market: Uploads, K: int, rng: Any) -> np.ndarray:
    selection = dedes(
        market.vectors(), market.scores, market.sizes, K, rng, market.settings, market.architectures
    )
    return selection.team


def _coverage(market: Uploads, K: int, rng: Any) -> np.ndarray:
    return select_by_coverage(market.counts(), K)


SELECTORS = {
    "dedes": Selector("DeDES", _dedes),
    "coverage": Selector("Coverage's team", _coverage),
    "pairs": Selector("Pairs", lambda market, K, rng: select_by_pairs(market.counts(), K)),
    "cv": Selector("CV", lambda market, K, rng: cv(market.scores, K)),
    "ds": Selector("DS", lambda market, K, rng: ds(market.sizes, K)),
    "rs": Selector("RS", lambda market, K, rng: rs(len(market), K, rng)),
}


def selector(name: str | Callable[..., Any]) -> Selector:
    """A selector by name, as `file.py:function`, or from a function."""
    return Selector.of(name, "method", SELECTORS)
