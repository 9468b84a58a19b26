"""Run the notebooks under one profile."""

import os
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedlib.data import DataUnavailable, load_dataset
from fedlib.errors import unknown
from fedlib.runs import machine, manifest
from fedlib.runs.compute import cluster, in_order, is_long
from fedlib.runs.job import Job
from fedlib.runs.notebook import Notebook, all_notebooks, find
from fedlib.runs.places import default_out
from fedlib.runs.plans import planned
from fedlib.runs.profile import load_profile
from fedlib.runs.threads import side_by_side

# One needs a quiet machine and the other everyone's tables, so they run alone and last.
_ALONE = ("08_timing", "15_claims")


@dataclass(frozen=True)
class Task:
    """A notebook, the parameters that it takes, and the jobs that it is expected to ask for."""

    notebook: Notebook
    parameters: dict[str, Any]

    def jobs(self) -> list[Job[Any]]:
        return planned(self.notebook.name, self.notebook.resolve(self.parameters))


def prepare(only: Sequence[str], parameters: Mapping[str, Any]) -> tuple[list[Task], Path]:
    """Check every setting before anything trains. Returns the tasks and their default folder."""
    notebooks = list(dict.fromkeys(map(find, only))) or all_notebooks()
    parameters = {name: value for name, value in parameters.items() if value is not None}
    valid = dict.fromkeys(name for notebook in notebooks for name in notebook.parameters)
    for name in parameters:
        if name not in valid:
            raise unknown("parameter", name, valid)

    profile = load_profile(parameters.get("profile"))
    try:
        load_dataset(parameters.get("dataset", profile.dataset))
    except DataUnavailable as error:
        if {"profile", "dataset"} & parameters.keys() or os.environ.get("FEDLIB_PROFILE"):
            raise
        print(f"{error}\nRunning the smoke profile on the embedded digits.", file=sys.stderr)
        parameters["profile"], profile = "smoke", load_profile("smoke")

    tasks = [
        Task(notebook, {k: v for k, v in parameters.items() if k in notebook.parameters})
        for notebook in notebooks
    ]
    for task in tasks:
        task.notebook.resolve(task.parameters)
    changes = {name: value for name, value in parameters.items() if name != "profile"}
    return tasks, default_out(profile.name, changes)


def reproduce(tasks: Sequence[Task], out: Path) -> None:
    """Execute the tasks, stopping at the first failure."""
    manifest.read(out)
    if address := os.environ.get("FEDLIB_SCHEDULER"):
        cluster(address).close()
    waves = {task.notebook: in_order(task.jobs()) for task in tasks}  # finds missing data now
    training, stopped = threading.Lock(), threading.Event()

    def execute(task: Task) -> None:
        if not stopped.is_set():
            began, number = time.monotonic(), tasks.index(task) + 1
            sys.stderr.write(f"[{number}/{len(tasks)}] {task.notebook.name}\n")
            task.notebook.execute(task.parameters, out)
            sys.stderr.write(f"{task.notebook.name} took {time.monotonic() - began:.0f} s\n")

    def take_turn(task: Task) -> None:
        """A notebook with much to train uses every core. The others run two at a time."""
        with training:
            if is_long([e for wave in waves[task.notebook] for e in wave if not e.whole()]):
                return execute(task)
        execute(task)

    tasks = sorted(tasks, key=lambda task: task.notebook.name in _ALONE)
    together = [task for task in tasks if task.notebook.name not in _ALONE]
    for group, slots in ((together, min(2, machine.workers())), (tasks[len(together) :], 1)):
        with closing(side_by_side(take_turn, group, slots)) as outcomes:
            try:
                for _, error in outcomes:
                    if error:
                        raise error
            except BaseException:
                stopped.set()
                raise
