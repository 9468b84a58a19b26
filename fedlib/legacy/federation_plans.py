"""The lists of jobs that 0.1.0's notebooks 09 and 10 ask for."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from fedlib.experiments.federations import (
    FederationCase,
    FederationSetup,
    PersonalJob,
    federation_case,
    tuned_method,
)
from fedlib.experiments.profile import Profile
from fedlib.experiments.search import spread
from fedlib.personal import Method, make_method


def cases(
    profile: Profile, scale: FederationSetup, partitions: Iterable[str]
) -> list[FederationCase]:
    return [
        federation_case(profile, scale, dataset, partition, seed)
        for dataset in profile.personal.dataset or [profile.dataset]
        for partition in partitions
        for seed in profile.seeds_of(scale)
    ]


def method(
    profile: Profile, scale: FederationSetup, dataset: str, name: str, **changes: Any
) -> Method:
    return tuned_method(profile, scale, dataset, name, **changes)


def jobs(
    profile: Profile,
    scale: FederationSetup | None,
    partitions: Iterable[str],
    name: str,
    **changes: Any,
) -> list[PersonalJob]:
    if scale is None:
        return []
    return [
        PersonalJob(case, method(profile, scale, case.dataset, name, **changes), scale.evaluations)
        for case in cases(profile, scale, partitions)
    ]


def comparison(profile: Profile) -> list[PersonalJob]:
    section = profile.personal
    return [
        job
        for scale in filter(None, (section.few, section.many))
        for name in section.methods_at(scale)
        for job in jobs(profile, scale, section.partitions_at(scale), name)
    ]


def top_m(profile: Profile) -> list[PersonalJob]:
    section = profile.personal
    sweep = (jobs(profile, section.many, ["split1"], "pfedla-topm", M=M) for M in section.M)
    return [replace(job, evaluations=1) for runs in sweep for job in runs]


def kept_layers(profile: Profile) -> list[PersonalJob]:
    section = profile.personal
    return [
        job for k in section.k for job in jobs(profile, section.few, ["split1"], "heurpfedla", k=k)
    ]


def heatmaps(profile: Profile) -> list[PersonalJob]:
    section = profile.personal
    rate = {"hyper_lr": section.heatmap_rate} if section.heatmap_rate else {}
    return jobs(profile, section.heatmap, ["overlap"], "pfedla", **rate)


def contrasts(profile: Profile) -> list[PersonalJob]:
    first = heatmaps(profile)[0]
    chosen: Any = first.method
    auto = method(profile, profile.personal.heatmap, first.case.dataset, "pfedla-auto")
    others = [replace(chosen, hyper_lr=chosen.hyper_lr * factor) for factor in (1 / 20, 20)]
    return [replace(first, method=other) for other in (*others, auto)]


def first_candidates(name: str, clients: int, rounds: int) -> list[dict[str, float]]:
    plain = make_method(name)
    first, *_ = plain.search_space(clients, rounds).items()
    return spread(plain, dict([first]))


PLAN: dict[str, Callable[[Profile], list[PersonalJob]]] = {
    "09_pfedla": lambda profile: [*comparison(profile), *top_m(profile), *kept_layers(profile)],
    "10_heatmaps": lambda profile: [*heatmaps(profile), *contrasts(profile)],
}
