"""Notebooks with the parameters to run them with, checked before anything trains."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from fedlib.errors import NoEffect
from fedlib.runs.job import Job
from fedlib.runs.listing import Listing
from fedlib.runs.notebook import Notebook
from fedlib.runs.parameters import dotted, nested_name


@dataclass(frozen=True, eq=False)
class Task:
    """A notebook, the parameters that change it, and why each of the others would not."""

    notebook: Notebook
    parameters: dict[str, Any]
    listing: Listing
    left_out: dict[str, NoEffect]

    def jobs(self) -> list[Job[Any]]:
        return self.listing.jobs


def plan(runs: Iterable[tuple[Notebook, Mapping[str, Any]]]) -> list[Task]:
    """A task for each run. A parameter may miss some of them, but is refused if it misses all."""
    tasks = [_task(notebook, dotted(parameters)) for notebook, parameters in runs]
    taken = {name for task in tasks for name, value in task.parameters.items() if value is not None}
    errors = [error for task in tasks for name, error in task.left_out.items() if name not in taken]
    if errors:
        raise max(errors, key=_helpfulness)
    return tasks


def _task(notebook: Notebook, parameters: dict[str, Any]) -> Task:
    left_out: dict[str, NoEffect] = {}
    while True:
        try:
            return Task(notebook, parameters, notebook.listing(parameters), left_out)
        except NoEffect as error:
            names = [name for name in parameters if error.name in (name, nested_name(name))]
            if not names:  # it is typed in the notebook itself
                raise
            left_out |= dict.fromkeys(names, error)
            parameters = {name: value for name, value in parameters.items() if name not in names}


def _helpfulness(error: NoEffect) -> tuple[bool, float]:
    """A notebook that knows the name explains best, and then the one with the nearest name."""
    nearest = max((SequenceMatcher(None, error.name, n).ratio() for n in error.valid), default=0)
    return not error.valid, nearest
