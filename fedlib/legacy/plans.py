"""The other lists of jobs that 0.1.0's notebooks ask for, and every notebook's jobs by its name."""

from collections.abc import Callable
from dataclasses import replace

from fedlib.experiments.distillation import DenseJob, dense_job
from fedlib.experiments.markets import MarketCase
from fedlib.experiments.privacy import AuditJob, WatermarkJob, undefended_market
from fedlib.experiments.profile import Profile
from fedlib.legacy import federation_plans, market_plans
from fedlib.runs.job import Job


def markets(profile: Profile) -> market_plans.Markets:
    return market_plans.markets(profile)


def distillations(profile: Profile) -> dict[MarketCase, DenseJob]:
    jobs = [dense_job(profile, p, seed) for p in profile.dense.partitions for seed in profile.seeds]
    return {MarketCase.of(job.market): job for job in jobs}


def case(profile: Profile, seed: int) -> MarketCase:
    return MarketCase.of(undefended_market(profile, seed))


def audits(profile: Profile) -> dict[tuple[str, float, int], AuditJob]:
    section, jobs = profile.privacy, {}
    for seed in profile.seeds:
        plain = undefended_market(profile, seed)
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
    fields = profile.privacy.watermark.model_dump()
    return {
        seed: WatermarkJob(undefended_market(profile, seed), **fields) for seed in profile.seeds
    }


PLAN: dict[str, Callable[[Profile], list]] = {
    **market_plans.PLAN,
    **federation_plans.PLAN,
    "07_distillation": lambda p: [
        j for job in distillations(p).values() for j in (job.market, job)
    ],
    "11_coverage": lambda p: list(markets(p).values()),
    "12_privacy": lambda p: [
        *dict.fromkeys(job.market for job in audits(p).values()),
        *audits(p).values(),
        *watermarks(p).values(),
    ],
}


def planned(notebook: str, profile: Profile) -> list[Job]:
    return PLAN[notebook](profile) if notebook in PLAN else []
