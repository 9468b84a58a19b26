"""A job's cache key: its fields, its data's checksum, the kind of device and its code."""

import dataclasses
import hashlib
import inspect
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from fedlib.cohort.devices import device_kind
from fedlib.cohort.relay import run_together
from fedlib.data import Dataset, outline
from fedlib.data.sources.outlines import checksum
from fedlib.plugins import PREFIX, is_plugin, load_plugin
from fedlib.runs import sources
from fedlib.runs.job import ADDED_LATER, Job


def key(job: Job[Any], device: str | None = None) -> str:
    """The name of the job's entry in the cache, when trained on "cpu" or "cuda"."""
    device = device or device_kind()
    needed = [key(other, device) for other in job.needs()]
    identity = [_plain(job, []), device, job_code(job), needed]
    return f"{type(job).__name__}-{_digest(identity)}"


def spec(job: Job[Any]) -> str:
    """A hash of the job's fields and data alone, which no edit to the training code changes."""
    return _digest(_plain(job, []))


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def job_code(job: Job[Any]) -> str | None:
    """A hash of the code that can shape a job's result. None if some of it is in a cell."""
    definitions, skipping = _roots(job)
    return sources.code_hash(*definitions, skipping=skipping)


def files_of(jobs: Iterable[Job[Any]]) -> set[Path]:
    """The source files that these jobs reach. One that was edited under the kernel is refused."""
    files: dict[Path, str] = {}
    all_definitions: list[Any] = []
    for definitions, skipping in set(map(_roots, jobs)):
        files.update(sources.reach(definitions, skipping))
        all_definitions += definitions
    sources.check_unedited(all_definitions, files)
    return set(files)


def _roots(job: Job[Any]) -> tuple[tuple[Any, ...], tuple[str, ...]]:
    """Where the search for a job's code starts, and the names of the methods that it skips.

    It starts from the job's class, and from the classes and functions in the job's fields.
    """
    definitions: list[Any] = [Dataset, run_together, *map(type, job.needs())]
    _plain(job, definitions, read_data=False)
    # `cost` cannot change a result. Nor can `load`, unless the job loads another job's result.
    skipping = ("cost",) if job.needs() else ("cost", "load")
    return tuple(dict.fromkeys(definitions)), skipping


def _plain(value: Any, definitions: list[Any], read_data: bool = True) -> Any:
    """A value as JSON. The classes and functions met on the way are added to `definitions`."""

    def plain(value: Any, name: object = None) -> Any:
        if name == "dataset" and isinstance(value, str | Path) and read_data:
            return [outline(value).name, checksum(value)]
        if name in ("model", "loss"):
            names = value if isinstance(value, tuple) else [value]
            definitions.extend(load_plugin(each) for each in names if is_plugin(each))
        if isinstance(value, type) or inspect.isfunction(value):
            definitions.append(value)
            if value.__module__.startswith(PREFIX):  # moving a plug-in's file must keep its key
                return f"{PREFIX}.{value.__qualname__}"
            return f"{value.__module__}.{value.__qualname__}"
        if isinstance(value, BaseModel):
            return [plain(type(value)), plain(dict(value))]
        if dataclasses.is_dataclass(value):
            return [plain(type(value)), plain(_stated_fields(value))]
        if isinstance(value, Mapping):
            return {str(label): plain(item, label) for label, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return value.item() if isinstance(value, np.generic) else value

    return plain(value)


def _stated_fields(instance: Any) -> dict[str, Any]:
    """A dataclass's fields. One that was `ADDED_LATER` is left out while it has its default."""
    stated = {}
    for field in dataclasses.fields(instance):
        value = getattr(instance, field.name)
        if not (field.metadata == ADDED_LATER and value == field.default):
            stated[field.name] = value
    return stated
