"""The jobs of the privacy notebook."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from fedlib.runs.job import Job
from fedlib.runs.jobs.market import MarketJob
from fedlib.runs.jobs.privacy import AuditJob, WatermarkJob
from fedlib.runs.plans import oneshot

if TYPE_CHECKING:
    from fedlib.runs.profile import Profile


def market(profile: Profile, seed: int) -> MarketJob:
    """The undefended market."""
    section, main = profile.privacy, profile.oneshot.main
    setup = main.model_copy(update={"m": section.m or main.m})
    epochs = section.epochs or profile.oneshot.training.epochs
    return oneshot.market(profile, setup, section.partition, seed, epochs=epochs, checkpoints=True)


def case(profile: Profile, seed: int) -> oneshot.Case:
    """Where its results belong in a table. All m models vote."""
    job = market(profile, seed)
    return oneshot.Case(job.dataset, job.model, job.partition, job.m, job.m, seed)


def audits(profile: Profile) -> dict[tuple[str, float, int], AuditJob]:
    """An audit for each defence, strength and seed. Regularised markets are trained anew."""
    section, jobs = profile.privacy, {}
    for seed in profile.seeds:
        plain = market(profile, seed)
        bare = replace(plain, validation_images=0, probabilities=False, layers=())
        jobs["none", 0.0, seed] = AuditJob(plain)
        for strength in section.l1:
            jobs["L1", strength, seed] = AuditJob(replace(bare, l1=strength))
        for strength in section.l2:
            jobs["L2", strength, seed] = AuditJob(replace(bare, weight_decay=strength))
        for strength in section.weight_noise:
            jobs["weight noise", strength, seed] = AuditJob(plain, weight_noise=strength)
        for strength in section.output_noise:
            jobs["output noise", strength, seed] = AuditJob(plain, output_noise=strength)
    return jobs


def watermarks(profile: Profile) -> dict[int, WatermarkJob]:
    """One for each seed."""
    fields = profile.privacy.watermark.model_dump()
    return {seed: WatermarkJob(market(profile, seed), **fields) for seed in profile.seeds}


def _plan(profile: Profile) -> list[Job]:
    jobs = audits(profile).values()
    return [*dict.fromkeys(job.market for job in jobs), *jobs, *watermarks(profile).values()]


PLAN: dict[str, Callable[[Profile], list[Job]]] = {"12_privacy": _plan}
