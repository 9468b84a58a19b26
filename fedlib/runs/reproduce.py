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
from fedlib.runs import manifest
from fedlib.runs.folders import default_out
from fedlib.runs.notebook import all_notebooks, find
from fedlib.runs.parameters import nest
from fedlib.runs.profile import read_profile
from fedlib.runs.tasks import Task, plan
from fedlib.runs.threads import side_by_side
from fedlib.runs.turns import Turns


def prepare(
    only: Sequence[str], parameters: Mapping[str, Any], needs_data: bool = True
) -> tuple[list[Task], Path]:
    """Check every setting before anything trains. Returns the tasks and their default folder."""
    parameters = {name: value for name, value in parameters.items() if value is not None}
    profile = read_profile(parameters.get("profile"))
    names = only or map(str, profile.get("notebooks") or ())
    notebooks = list(dict.fromkeys(map(find, names))) or all_notebooks()
    needs_data = needs_data and "resume" not in parameters  # saved runs may need none
    try:
        if needs_data and (dataset := parameters.get("dataset", profile.get("dataset"))):
            load_dataset(str(dataset))
    except DataUnavailable as error:
        chosen = "profile" in parameters or "dataset" in parameters
        if chosen or os.environ.get("FEDLIB_PROFILE"):
            raise  # other data never stands in for what the user asked for
        print(f"{error}\nRunning the smoke profile on the embedded digits.", file=sys.stderr)
        parameters["profile"] = "smoke"

    tasks = plan((notebook, parameters) for notebook in notebooks)
    for name in dict.fromkeys(name for task in tasks for name in task.left_out):
        others = [task.notebook.name for task in tasks if name in task.left_out]
        print(f"{name} does not reach {', '.join(others)}.", file=sys.stderr)
    # A value that is typed in a parameters cell is an override too.
    changes = {k: v for notebook in notebooks for k, v in notebook.typed().items()}
    changes |= nest(parameters)
    profile_name = read_profile(changes.pop("profile", None))["name"]
    if out := changes.pop("out", None):
        return tasks, Path(out).expanduser()
    return tasks, default_out(profile_name, changes)


def reproduce(tasks: Sequence[Task], out: Path) -> None:
    """Execute the tasks, stopping at the first failure."""
    manifest.check_usable(out)
    together = [task for task in tasks if not task.listing.alone]
    alone = [task for task in tasks if task.listing.alone]
    tasks = together + alone
    turns, stopped = Turns(tasks), threading.Event()

    def execute(task: Task) -> None:
        with turns.take(task) as environment:
            try:
                if not stopped.is_set():
                    began = time.monotonic()
                    _say(f"[{tasks.index(task) + 1}/{len(tasks)}] {task.notebook.name}")
                    task.notebook.execute(task.parameters, out, environment)
                    _say(f"{task.notebook.name} took {time.monotonic() - began:.0f} s")
            except BaseException:
                stopped.set()
                raise

    for group, slots in ((together, turns.slots), (alone, 1)):
        with closing(side_by_side(execute, group, slots)) as outcomes:
            try:
                for _, error in outcomes:
                    if error:
                        raise error
            except BaseException:
                stopped.set()
                raise


def _say(line: str) -> None:
    """Print a line in one write, over any progress bar that another notebook is showing."""
    erase_line = "\r\x1b[K" if sys.stderr.isatty() else "\r"
    sys.stderr.write(f"{erase_line}{line}\n")
