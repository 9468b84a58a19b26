"""The markets that the coverage notebook asks for."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from fedlib.runs.job import Job
from fedlib.runs.plans import oneshot

if TYPE_CHECKING:
    from fedlib.runs.profile import Profile


def markets(profile: Profile) -> oneshot.Markets:
    """The `main` markets, with the probabilities that the vote needs."""
    return oneshot.markets(profile, probabilities=True)


PLAN: dict[str, Callable[[Profile], list[Job]]] = {
    "11_coverage": lambda profile: list(markets(profile).values()),
}
