"""The jobs of Table 8."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fedlib.runs.job import Job
from fedlib.runs.jobs.dense import DenseJob
from fedlib.runs.jobs.market import MarketJob
from fedlib.runs.plans.oneshot import Case

if TYPE_CHECKING:
    from fedlib.runs.profile import Profile


def distillations(profile: Profile) -> dict[Case, DenseJob]:
    """One for each partition and seed. Each holds its market's job."""
    section = profile.dense
    dataset, m, model = section.dataset or profile.dataset, section.m, section.model
    fields: dict[str, Any] = section.training.model_dump() | {"checkpoints": True}
    return {
        Case(dataset, model, partition, m, m, seed): DenseJob(
            MarketJob(dataset, seed, partition, m, model, **fields), section.recipe
        )
        for partition in section.partitions
        for seed in profile.seeds
    }


PLAN: dict[str, Callable[[Profile], list[Job]]] = {
    "07_distillation": lambda profile: [
        needed for job in distillations(profile).values() for needed in (job.market, job)
    ],
}
