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
    """A task for each run. A parameter that has no effect on any of them is refused."""
    tasks = [_task(notebook, dotted(parameters)) for notebook, parameters in runs]
    taken: set[str] = set()
    for task in tasks:
        taken.update(name for name, value in task.parameters.items() if value is not None)
    errors = []
    for task in tasks:
        errors += [error for name, error in task.left_out.items() if name not in taken]
    if errors:
        raise max(errors, key=_helpfulness)
    return tasks


def _task(notebook: Notebook, parameters: dict[str, Any]) -> Task:
    """List the notebook's jobs, dropping parameters that have no effect until none is left."""
    left_out: dict[str, NoEffect] = {}
    while True:
        try:
            return Task(notebook, parameters, notebook.listing(parameters), left_out)
        except NoEffect as error:
            names = [name for name in parameters if error.name in (name, nested_name(name))]
            if not names:  # it is typed in the notebook itself
                raise
            for name in names:
                left_out[name] = error
            parameters = {name: value for name, value in parameters.items() if name not in names}


def _helpfulness(error: NoEffect) -> tuple[bool, float]:
    """Ranks errors. Best is that of a notebook which knows the name, then of the nearest name."""
    knows_the_name = not error.valid  # `valid` lists the alternatives to an unknown name
    similarities = [SequenceMatcher(None, error.name, name).ratio() for name in error.valid]
    return knows_the_name, max(similarities, default=0)
