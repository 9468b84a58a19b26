"""Run the notebooks under one profile."""

import os
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from fedlib.data import DataUnavailable, load_dataset
from fedlib.runs import machine, manifest
from fedlib.runs.compute import in_order, is_long, job_flops
from fedlib.runs.folders import default_out
from fedlib.runs.notebook import Notebook, all_notebooks, find
from fedlib.runs.parameters import nest
from fedlib.runs.profile import read_profile
from fedlib.runs.tasks import Task, plan
from fedlib.runs.threads import side_by_side
from fedlib.runs.workers import training_device


def prepare(
    only: Sequence[str], parameters: Mapping[str, Any], needs_data: bool = True
) -> tuple[list[Task], Path]:
    """Check every setting before anything trains. Returns the tasks and their default folder."""
    parameters = {name: value for name, value in parameters.items() if value is not None}
    profile = read_profile(parameters.get("profile"))
    names = only or map(str, profile.get("notebooks") or ())
    notebooks = list(dict.fromkeys(map(find, names))) or all_notebooks()
    try:
        if needs_data and (dataset := parameters.get("dataset", profile.get("dataset"))):
            load_dataset(str(dataset))
    except DataUnavailable as error:
        if {"profile", "dataset"} & parameters.keys() or os.environ.get("FEDLIB_PROFILE"):
            raise
        print(f"{error}\nRunning the smoke profile on the embedded digits.", file=sys.stderr)
        parameters["profile"] = "smoke"

    tasks = plan((notebook, parameters) for notebook in notebooks)
    for name in dict.fromkeys(name for task in tasks for name in task.left_out):
        others = [task.notebook.name for task in tasks if name in task.left_out]
        print(f"{name} does not reach {', '.join(others)}.", file=sys.stderr)
    # A value that is typed in a parameters cell is an override too.
    changes = {k: v for notebook in notebooks for k, v in notebook.typed().items()}
    changes |= nest(parameters)
    name, out = read_profile(changes.pop("profile", None))["name"], changes.pop("out", None)
    return tasks, Path(out).expanduser() if out else default_out(name, changes)


def reproduce(tasks: Sequence[Task], out: Path) -> None:
    """Execute the tasks, stopping at the first failure."""
    manifest.read(out)
    training_device()  # finds out whether a cluster answers
    planned_work = {  # listing it also finds missing data before anything trains
        task.notebook: [(e, job_flops(e.job)) for wave in in_order(task.jobs()) for e in wave]
        for task in tasks
    }
    running: set[Notebook] = set()
    queue, stopped = threading.Lock(), threading.Event()

    def training(notebook: Notebook) -> bool:
        return is_long(size for entry, size in planned_work[notebook] if not entry.whole())

    def take_turn(task: Task) -> None:
        """A notebook that is training uses every core. The next starts as it turns to drawing."""
        with queue:
            while any(map(training, running.copy())):
                time.sleep(1)
            running.add(task.notebook)
        try:
            if not stopped.is_set():
                began = time.monotonic()
                _say(f"[{tasks.index(task) + 1}/{len(tasks)}] {task.notebook.name}")
                task.notebook.execute(task.parameters, out)
                _say(f"{task.notebook.name} took {time.monotonic() - began:.0f} s")
        except BaseException:
            stopped.set()
            raise
        finally:
            running.discard(task.notebook)

    tasks = sorted(tasks, key=lambda task: task.listing.alone)
    together = [task for task in tasks if not task.listing.alone]
    for group, slots in ((together, min(2, machine.workers())), (tasks[len(together) :], 1)):
        with closing(side_by_side(take_turn, group, slots)) as outcomes:
            try:
                for _, error in outcomes:
                    if error:
                        raise error
            except BaseException:
                stopped.set()
                raise


def _say(line: str) -> None:
    """In one write, and over any progress bar that another notebook is showing."""
    sys.stderr.write(("\r\x1b[K" if sys.stderr.isatty() else "\r") + line + "\n")
