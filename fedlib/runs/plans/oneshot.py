"""The markets that each DeDES notebook asks for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fedlib.data import default_k, load_dataset, partition_label
from fedlib.models import label, named_layers
from fedlib.oneshot.cluster import clustering_for
from fedlib.oneshot.select import Settings
from fedlib.runs.job import Job
from fedlib.runs.jobs.market import MarketJob
from fedlib.runs.settings.oneshot import PARTITIONS, Setup
from fedlib.seeds import stream

if TYPE_CHECKING:
    from fedlib.runs.profile import Profile


@dataclass(frozen=True)
class Case:
    """One market and a team size: where a result belongs in a table."""

    dataset: str
    model: tuple[str, ...]
    partition: str
    m: int
    K: int
    seed: int

    def settings(self, **changes: Any) -> Settings:
        """The paper's DeDES for this partition, with any changes."""
        return replace(Settings(clustering=clustering_for(self.partition)), **changes)

    def rng(self, purpose: str = "DeDES") -> np.random.Generator:
        """A fresh stream, so that every notebook finds the same team."""
        return stream(self.seed, "select", purpose, self.partition)

    def columns(self) -> dict[str, Any]:
        """The case in the published tables' words."""
        data = load_dataset(self.dataset)
        # The paper calls FEMNIST's split by writer noniid-lds.
        by_writer = (self.dataset, self.partition) == ("femnist", "natural")
        scheme = "noniid-lds" if by_writer else self.partition
        return {
            "dataset": data.name,
            "model": " + ".join(map(label, self.model)),
            "partition": partition_label(scheme, default_k(data)),
            "m": self.m,
            "K": self.K,
        }

    def rows(self, metrics: Mapping[str, float], **columns: Any) -> list[dict[str, Any]]:
        """A row of a tidy table for each metric."""
        where = self.columns() | columns | {"seed": self.seed}
        return [where | {"metric": metric, "value": value} for metric, value in metrics.items()]


Markets = dict[Case, MarketJob]


def market(profile: Profile, setup: Setup, partition: str, seed: int, **changes: Any) -> MarketJob:
    """One market of a setup. `changes` replace fields of the job.

    What a market keeps depends on every experiment that uses it, so it is trained only once.
    """
    section = profile.oneshot

    def identity(of: Setup | None) -> tuple[str, tuple[str, ...], int]:
        of = of or section.main
        return of.dataset or profile.dataset, of.model, section.sizes(of)[0]

    dataset, model, m = identity(setup)
    fields = section.training.model_dump()
    if identity(setup) != identity(section.filtering):
        fields["validation_images"] = 0
    if identity(setup) == identity(section.layers):
        fields["layers"] = tuple(name for name in layer_names(model) if name != "last_layer")
    return MarketJob(dataset, seed, partition, m, model, **fields | changes)


def markets(profile: Profile, *setups: Setup | None, **changes: Any) -> Markets:
    """A market for each setup, partition and seed. No setup, or None, means `main`."""
    jobs = {}
    for given in setups or [None]:
        setup = given or profile.oneshot.main
        m, K = profile.oneshot.sizes(setup)
        for partition in setup.partitions:
            for seed in profile.seeds:
                job = market(profile, setup, partition, seed, **changes)
                jobs[Case(job.dataset, job.model, partition, m, K, seed)] = job
    return jobs


def layer_names(model: tuple[str, ...]) -> list[str]:
    """Figure 4's layers that all of these architectures have."""
    first, *others = map(named_layers, model)
    return [name for name in first if all(name in other for other in others)] + ["rnd_layer"]


def oracles(profile: Profile) -> Markets:
    """For each case of Table 6, one model of its first architecture, trained on all the data."""
    jobs = {}
    for case, job in markets(profile, *profile.oneshot.ensembles).items():
        shared = profile.oneshot.shared_oracle and job.partition in PARTITIONS
        jobs[case] = replace(
            job,
            oracle=True,
            partition="homo" if shared else job.partition,
            model=job.model[:1],
            validation_images=0,
            layers=(),
            probabilities=False,
            checkpoints=False,
        )
    return jobs


def shared_starts(profile: Profile) -> Markets:
    """The control, where every client starts from the same initial model."""
    kept = {"validation_images": 0, "layers": (), "checkpoints": False}
    return markets(profile, profile.oneshot.shared_start, shared_start=True, **kept)


def enumeration(profile: Profile) -> Markets:
    """Table 7's small markets."""
    spec = profile.oneshot.enumeration
    common = spec.model_dump(include={"dataset", "model", "partitions"})
    return _redealt(profile, [Setup(m=spec.clients, K=spec.members, **common)])


def sweeps(profile: Profile) -> Markets:
    """The markets of the sweep of m."""
    setups = (
        Setup(dataset=sweep.dataset, model=(model,), m=m, partitions=sweep.partitions)
        for sweep in profile.oneshot.sweeps
        for model in sweep.model
        for m in sweep.clients
    )
    return _redealt(profile, setups)


def mixed(profile: Profile) -> Markets:
    """Figure 2's one market: the first among Table 6's that have the most architectures."""
    jobs = markets(profile, *profile.oneshot.ensembles)
    case = max(jobs, key=lambda case: len(case.model))
    return {case: jobs[case]}


def _redealt(profile: Profile, setups: Iterable[Setup]) -> Markets:
    """Markets of other sizes that hold as much data in all as `main`'s."""
    jobs: Markets = {}
    section = profile.oneshot
    each, (main, _) = section.training.samples, section.sizes(section.main)
    for setup in setups:
        samples = each and max(1, each * main // section.sizes(setup)[0])
        jobs |= markets(profile, setup, samples=samples)
    return jobs


def _jobs(*groups: Markets) -> list[Job]:
    return list(dict.fromkeys(job for group in groups for job in group.values()))


PLAN: dict[str, Callable[[Profile], list[Job]]] = {
    "02_training": lambda p: _jobs(markets(p)),
    "03_filtering": lambda p: _jobs(markets(p, p.oneshot.filtering)),
    "04_representation": lambda p: _jobs(
        markets(p, p.oneshot.layers), markets(p, p.oneshot.reductions), mixed(p)
    ),
    "05_clustering": lambda p: _jobs(markets(p)),
    "06_ensembles": lambda p: _jobs(
        markets(p, *p.oneshot.ensembles),
        oracles(p),
        shared_starts(p),
        markets(p, p.oneshot.shared_start),
        markets(p, p.oneshot.team_sizes),
        sweeps(p),
        enumeration(p),
    ),
    "08_timing": lambda p: _jobs(markets(p, *p.oneshot.timing)),
}
