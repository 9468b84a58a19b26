"""Where a market's results belong in a table, and the job that trains it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedlib.data import default_k, outline, partition_label
from fedlib.data.partitions import ALPHA
from fedlib.experiments.markets.job import MarketJob
from fedlib.experiments.markets.settings import PARTITIONS, FieldSetup, MarketProfile, MarketSetup
from fedlib.models import label, named_layers
from fedlib.oneshot.cluster import clustering_for
from fedlib.oneshot.market import Market
from fedlib.oneshot.select import Settings
from fedlib.seeds import stream


@dataclass(frozen=True)
class MarketCase:
    """One market and a team size: where a result belongs in a table."""

    dataset: str
    model: tuple[str, ...]
    partition: str
    m: int
    K: int
    seed: int
    alpha: float = ALPHA
    draws: int = 1

    @classmethod
    def of(cls, job: MarketJob) -> MarketCase:
        """The case in which all of a market's models vote."""
        return cls(job.dataset, job.model, job.partition, job.m, job.m, job.seed, job.alpha)

    def settings(self, **changes: Any) -> Settings:
        """The paper's DeDES for this partition, with any changes."""
        return replace(Settings(clustering=clustering_for(self.partition)), **changes)

    def rng(self, purpose: str = "DeDES") -> np.random.Generator:
        """A fresh stream, so that every notebook finds the same team."""
        return stream(self.seed, "select", purpose, self.partition)

    def teams(
        self, pick: Callable[[np.random.Generator], np.ndarray], purpose: str = "DeDES"
    ) -> list[np.ndarray]:
        """The team that `pick` gives in each of `draws` tries, or just one if all are the same."""
        rng = self.rng(purpose)
        first, *others = (pick(rng) for _ in range(self.draws))
        all_alike = all(np.array_equal(first, other) for other in others)
        return [first] if all_alike else [first, *others]

    def dedes_teams(
        self, market: Market, layer: str = "last_layer", **changes: Any
    ) -> list[np.ndarray]:
        """DeDES's team for each draw, with any changes to its settings."""
        settings = self.settings(**changes)
        return self.teams(lambda rng: market.dedes(self.K, rng, settings, layer).team)

    def columns(self) -> dict[str, Any]:
        """The case in the published tables' words."""
        data = outline(self.dataset)
        # The paper calls FEMNIST's split by writer noniid-lds.
        by_writer = (self.dataset, self.partition) == ("femnist", "natural")
        scheme = "noniid-lds" if by_writer else self.partition
        return {
            "dataset": data.name,
            "model": " + ".join(map(label, self.model)),
            "partition": partition_label(scheme, default_k(data), self.alpha),
            "m": self.m,
            "K": self.K,
        }

    def rows(self, metrics: Mapping[str, float], **columns: Any) -> list[dict[str, Any]]:
        """A row of a tidy table for each metric."""
        where = {**self.columns(), **columns, "seed": self.seed}
        return [where | {"metric": metric, "value": value} for metric, value in metrics.items()]


def market_case(
    profile: MarketProfile, setup: MarketSetup | None, partition: str, seed: int
) -> MarketCase:
    """One market of a setup, with its dataset, m and K filled in. None stands for `main`."""
    setup = setup or profile.oneshot.main
    m, K = profile.oneshot.sizes(setup)
    dataset, alpha = setup.dataset or profile.dataset, profile.oneshot.training.alpha
    return MarketCase(dataset, setup.model, partition, m, K, seed, alpha, profile.oneshot.draws)


def market_job(profile: MarketProfile, case: MarketCase, **changes: Any) -> MarketJob:
    """The job that trains a case's market as the profile says. `changes` replace its fields.

    A market keeps what any notebook needs of it, so that it is trained only once.
    """
    section = profile.oneshot

    def serves(setup: MarketSetup | None) -> bool:
        """Whether this market is one of that setup's, whatever the size of the team."""
        other = market_case(profile, setup, case.partition, case.seed)
        return replace(other, K=case.K, draws=case.draws) == case

    fields: dict[str, Any] = section.training.model_dump()
    fields["alpha"] = case.alpha
    if serves(section.main):
        fields["probabilities"] = True
    if not serves(section.filtering):
        fields["validation_images"] = 0
    if serves(section.layers):
        fields["layers"] = tuple(name for name in layer_names(case.model) if name != "last_layer")
    fields.update(changes)
    return MarketJob(case.dataset, case.seed, case.partition, case.m, case.model, **fields)


def oracle_job(profile: MarketProfile, case: MarketCase) -> MarketJob:
    """One model of the case's first architecture, trained on all of the clients' data."""
    if profile.oneshot.shared_oracle and case.partition in PARTITIONS:
        case = replace(case, partition="homo", alpha=ALPHA)
    return market_job(
        profile,
        replace(case, model=case.model[:1]),
        oracle=True,
        validation_images=0,
        layers=(),
        probabilities=False,
        checkpoints=False,
    )


def field_job(
    profile: MarketProfile,
    alpha: float,
    seed: int,
    setup: FieldSetup | None = None,
    **changes: Any,
) -> MarketJob:
    """A market as other one-shot papers make it. The `setup` is by default `coverage.field`."""
    setup = setup or profile.coverage.field or FieldSetup()
    fields: dict[str, Any] = setup.training.model_dump()
    fields.update(alpha=alpha, model=setup.model, shared_start=setup.shared_start)
    fields.update(official_test=True, probabilities=True, checkpoints=False)
    fields.update(changes)
    return MarketJob(setup.dataset or profile.dataset, seed, "noniid-lds", setup.m, **fields)


def layer_names(model: tuple[str, ...]) -> list[str]:
    """Figure 4's layers that all of these architectures have."""
    first, *others = map(named_layers, model)
    shared = [name for name in first if all(name in other for other in others)]
    return [*shared, "rnd_layer"]
