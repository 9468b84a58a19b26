"""The lists of markets that 0.1.0's DeDES notebooks ask for."""

from collections.abc import Callable
from typing import Any

from fedlib.experiments.markets import (
    MarketCase,
    MarketJob,
    MarketSetup,
    market_case,
    market_job,
    oracle_job,
)
from fedlib.experiments.profile import Profile

Markets = dict[MarketCase, MarketJob]


def market(
    profile: Profile, setup: MarketSetup, partition: str, seed: int, **changes: Any
) -> MarketJob:
    return market_job(profile, market_case(profile, setup, partition, seed), **changes)


def markets(profile: Profile, *setups: MarketSetup | None, **changes: Any) -> Markets:
    cases = [
        market_case(profile, setup, partition, seed)
        for setup in [given or profile.oneshot.main for given in setups or [None]]
        for partition in setup.partitions
        for seed in profile.seeds
    ]
    return {case: market_job(profile, case, **changes) for case in cases}


def oracles(profile: Profile) -> Markets:
    return {c: oracle_job(profile, c) for c in markets(profile, *profile.oneshot.ensembles)}


def shared_starts(profile: Profile) -> Markets:
    kept = {"validation_images": 0, "layers": (), "checkpoints": False}
    return markets(profile, profile.oneshot.shared_start, shared_start=True, **kept)


def enumeration(profile: Profile) -> Markets:
    setup = profile.oneshot.enumeration.setup()
    return markets(profile, setup, samples=profile.oneshot.samples_each(setup.m or 1))


def sweeps(profile: Profile) -> Markets:
    jobs: Markets = {}
    for setup in profile.oneshot.sweep_setups():
        jobs |= markets(profile, setup, samples=profile.oneshot.samples_each(setup.m or 1))
    return jobs


def mixed(profile: Profile) -> Markets:
    jobs = markets(profile, *profile.oneshot.ensembles)
    case = max(jobs, key=lambda case: len(case.model))
    return {case: jobs[case]}


def _jobs(*groups: Markets) -> list[MarketJob]:
    return list(dict.fromkeys(job for group in groups for job in group.values()))


PLAN: dict[str, Callable[[Profile], list[MarketJob]]] = {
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
