"""The jobs of each notebook, listed without running it."""

from importlib import import_module
from pkgutil import iter_modules
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedlib.runs.job import Job
    from fedlib.runs.profile import Profile


def planned(notebook: str, profile: "Profile") -> "list[Job[Any]]":
    """What the packaged notebook of that name computes. Each module here has a `PLAN`."""
    for module in iter_modules(__path__):
        if plan := import_module(f"{__name__}.{module.name}").PLAN.get(notebook):
            return list(plan(profile))
    return []
