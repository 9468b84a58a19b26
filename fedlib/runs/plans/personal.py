"""The jobs of notebooks 09 and 10."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fedlib.personal import Method, make_method
from fedlib.runs.job import Job
from fedlib.runs.jobs.personal import Case, PersonalJob
from fedlib.runs.settings.personal import Scale

if TYPE_CHECKING:
    from fedlib.runs.profile import Profile

_FAR = 20  # how far the contrasting runs' η_h is from the chosen one


def cases(profile: Profile, scale: Scale, partitions: Iterable[str]) -> list[Case]:
    """A federation for each dataset, partition and seed."""
    section = profile.personal
    size = scale.model_dump(exclude={"evaluations", "tuned"})
    common: dict[str, Any] = size | {"model": section.model, "batch_size": section.batch_size}
    return [
        Case(dataset=dataset, partition=partition, seed=seed, **common)
        for dataset in section.dataset or [profile.dataset]
        for partition in partitions
        for seed in profile.seeds
    ]


def method(profile: Profile, scale: Scale, dataset: str, name: str, **changes: Any) -> Method:
    """The named method with the profile's settings."""
    section = profile.personal
    settings = {"lr": section.rates.get(dataset, section.lr)} | section.fixed.get(name, {})
    return make_method(name, **settings | scale.tuned.get(name, {}) | changes)


def jobs(
    profile: Profile, scale: Scale | None, partitions: Iterable[str], name: str, **changes: Any
) -> list[PersonalJob]:
    """One method's runs at one scale. A scale that the profile leaves out has none."""
    if scale is None:
        return []
    return [
        PersonalJob(case, method(profile, scale, case.dataset, name, **changes), scale.evaluations)
        for case in cases(profile, scale, partitions)
    ]


def comparison(profile: Profile) -> list[PersonalJob]:
    """Figures 2 to 5."""
    section = profile.personal
    return [
        job
        for scale in (section.few, section.many)
        for name in dict.fromkeys(section.methods)
        for job in jobs(profile, scale, section.partitions, name)
    ]


def top_m(profile: Profile) -> list[PersonalJob]:
    """Table 1, which needs only the last round."""
    section = profile.personal
    sweep = (jobs(profile, section.many, ["split1"], "pfedla-topm", M=M) for M in section.M)
    return [replace(job, evaluations=1) for runs in sweep for job in runs]


def kept_layers(profile: Profile) -> list[PersonalJob]:
    """HeurpFedLA at each k."""
    section = profile.personal
    return [
        job for k in section.k for job in jobs(profile, section.few, ["split1"], "heurpfedla", k=k)
    ]


def heatmaps(profile: Profile) -> list[PersonalJob]:
    """Figure 6."""
    section = profile.personal
    rate = {"hyper_lr": section.heatmap_rate} if section.heatmap_rate else {}
    return jobs(profile, section.heatmap, ["overlap"], "pfedla", **rate)


def contrasts(profile: Profile) -> list[PersonalJob]:
    """Figure 6's first federation again: η_h far too low, far too high, and our variant."""
    first = heatmaps(profile)[0]
    chosen: Any = first.method
    auto = method(profile, profile.personal.heatmap, first.case.dataset, "pfedla-auto")
    others = [replace(chosen, hyper_lr=chosen.hyper_lr * factor) for factor in (1 / _FAR, _FAR)]
    return [replace(first, method=other) for other in (*others, auto)]


PLAN: dict[str, Callable[[Profile], list[Job]]] = {
    "09_pfedla": lambda profile: [*comparison(profile), *top_m(profile), *kept_layers(profile)],
    "10_heatmaps": lambda profile: [*heatmaps(profile), *contrasts(profile)],
}
