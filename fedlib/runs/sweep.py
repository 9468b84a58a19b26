"""Run one notebook at every point of a grid, and gather its tables."""

import hashlib
import itertools
import json
import math
import os
import sys
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from fedlib.data import load_dataset
from fedlib.errors import InputError, RunFailed
from fedlib.files import csv_text, sha256, write_text
from fedlib.plugins import is_plugin, load_plugin
from fedlib.runs import machine, manifest
from fedlib.runs.compute import in_order
from fedlib.runs.folders import default_out
from fedlib.runs.notebook import Notebook
from fedlib.runs.parameters import parse_value, read_yaml
from fedlib.runs.sources import code_hash, library_hash
from fedlib.runs.tasks import Task, plan
from fedlib.runs.threads import side_by_side
from fedlib.runs.workers import dask_client

_MOST_POINTS = 10_000
_KERNELS_PER_CORE = 4  # with a cluster, where a kernel mostly waits for its jobs


@dataclass(frozen=True)
class Point:
    """One setting of the parameters. `stamp` identifies everything that its results depend on."""

    task: Task
    parameters: dict[str, Any]
    folder: Path
    stamp: str

    def finished(self) -> bool:
        mark = self.folder / "finished"
        return mark.exists() and mark.read_text() == self.stamp


def read_grid(path: Path) -> list[dict[str, Any]]:
    """Every combination of the listed values. A flat list of `seeds` is one value."""
    axes = {}
    for name, value in read_yaml(path).items():
        if name == "out":
            raise InputError(f"{path} sets `out`, which the sweep chooses. Use --out instead.")
        if value == [] or isinstance(value, dict):
            raise InputError(f"{path} gives {name} no values. List them, as in `{name}: [1, 2]`.")
        several = isinstance(value, list)
        if several and name == "seeds":  # only a list of lists gives several points
            several = any(isinstance(item, list) for item in value)
        values = [parse_value(name, item) for item in (value if several else [value])]
        # Repeats are dropped by their text, since a list cannot be a dict's key.
        axes[name] = list({repr(item): item for item in values}.values())
    count = math.prod(len(values) for values in axes.values())
    if count > _MOST_POINTS:
        raise InputError(f"{path} has {count:,} points. Split it into grids of {_MOST_POINTS:,}.")
    return [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]


def sweep(notebook: Notebook, grid: list[dict[str, Any]], out: Path) -> Path:
    """Run the unfinished points and write `sweep.csv`. Failures are raised at the end."""
    tasks = plan((notebook, parameters) for parameters in grid)
    points = [_point(task, parameters, out) for task, parameters in zip(tasks, grid, strict=True)]
    todo = [point for point in points if not point.finished()]
    print(f"{len(points)} points, {len(points) - len(todo)} already finished", file=sys.stderr)
    workers = machine.workers()
    if address := os.environ.get("FEDLIB_SCHEDULER"):
        with dask_client(address) as client:
            on_the_cluster = len(client.nthreads())
        workers = max(workers, min(on_the_cluster, _KERNELS_PER_CORE * workers))
    slots = max(1, min(workers, len(todo)))
    environment = {"FEDLIB_WORKERS": str(workers // slots), machine.ALL_WORKERS: str(workers)}

    def execute(point: Point) -> None:
        (point.folder / "finished").unlink(missing_ok=True)
        notebook.execute(point.task.parameters, point.folder, environment)
        write_text(point.folder / "finished", point.stamp)

    failures = 0
    with closing(side_by_side(execute, todo, slots)) as outcomes:
        for number, (point, error) in enumerate(outcomes, 1):
            if error is not None:
                failures += 1
            print(f"[{number}/{len(todo)}] {point.folder.name}: {error or 'done'}", file=sys.stderr)

    tables = []
    for point in points:
        if point.finished():
            tables += _tables(point)
    if tables:
        write_text(out / "sweep.csv", csv_text(pd.concat(tables)))
    if failures:
        kept = f"{out / 'sweep.csv'} holds the others. " if tables else ""
        raise RunFailed(f"{failures} of {len(points)} points failed. {kept}Rerun to retry.")
    if not tables:
        raise InputError(f"{notebook.name} wrote no table to gather. Keep one with `run.table`.")
    return out / "sweep.csv"


def _point(task: Task, parameters: dict[str, Any], out: Path) -> Point:
    notebook, listing = task.notebook, task.listing
    cache_keys = []
    for wave in in_order(listing.jobs):
        cache_keys += [entry.folder.name for entry in wave if entry.cached]
    settings_and_data = None
    if listing.profile:
        data = load_dataset(listing.profile.dataset)
        settings_and_data = [listing.profile.model_dump(mode="json"), data.checksum]
    files = [_contents(value) for name, value in parameters.items() if name != "profile"]
    identity = [notebook.code, parameters, library_hash(), cache_keys, settings_and_data, files]
    # The hash keeps apart points whose names agree, such as two files called data.npz.
    name = default_out("point", _labels(parameters)).name[:60]
    folder = out / "points" / f"{name}-{_hash(parameters)[:8]}"
    return Point(task, parameters, folder, _hash(identity))


def _contents(value: Any) -> list[str]:
    """The checksums of the file or folder that a parameter names, if it names one."""
    if isinstance(value, list):
        return [checksum for item in value for checksum in _contents(item)]
    if is_plugin(value) and not Path(value).exists():
        return [code_hash(load_plugin(value)) or ""]
    if not isinstance(value, str) or not value.strip("./"):  # "" and "." are no user's files
        return []
    # Unlike `Path.exists`, this raises no error on text that is too long for a file's name.
    if not os.path.exists(value):  # noqa: PTH110
        return []
    itself_and_inside = [Path(value), *sorted(Path(value).glob("*"))]
    return [sha256(path) for path in itself_and_inside if path.is_file()]


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _labels(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters with each path cut to its last part, for a folder's name."""
    return {k: Path(v).name if isinstance(v, str) else v for k, v in parameters.items()}


def _tables(point: Point) -> list[pd.DataFrame]:
    """A point's tables, each led by the parameters and its own id."""
    lead = {f"param_{name}": str(value) for name, value in point.parameters.items()}
    ids = [id for record in manifest.read(point.folder).values() for id in record["outputs"]]
    paths = {id: point.folder / "tables" / f"{id}.csv" for id in ids}
    tables = []
    for id, path in paths.items():
        if path.exists():
            table = pd.read_csv(path, dtype=str, keep_default_na=False)
            table = table.rename(columns={"table": "its_table"})
            tables.append(pd.DataFrame(lead | {"table": id}, table.index).join(table))
    return tables
