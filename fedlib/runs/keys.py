"""A job's cache key: its fields, its data's checksum, the kind of device and its code."""

import dataclasses
import hashlib
import inspect
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import BaseModel

from fedlib.cohort import default_device
from fedlib.cohort.relay import run_together
from fedlib.data import Dataset, load_dataset
from fedlib.plugins import PREFIX, is_plugin, load_plugin
from fedlib.runs import sources

if TYPE_CHECKING:
    from fedlib.runs.job import Job

_GIVEN_TO_EVERY_JOB = (Dataset, run_together)
_BOOKKEEPING = ("cacheable", "cost", "describe", "needs")


def key(job: "Job[Any]", device: str | None = None) -> str:
    """The name of the job's entry in the cache, when trained on "cpu" or "cuda"."""
    device = device or default_device().type
    named = [path for name in job.code for path in _files(sources.PACKAGE / name)]
    identity = [
        *(_plain(job, []), device, job_code(job)),
        [sources.source_hash(sources.read_source(path)) for path in named],
        [key(other, device) for other in job.needs()],
    ]
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return f"{type(job).__name__}-{digest[:24]}"


def job_code(job: "Job[Any]") -> str | None:
    """`code_hash` of all that a job's `run` can reach."""
    definitions, unused = _roots(job)
    return code_hash(*definitions, unused=unused)


def check_unedited_for(jobs: Iterable["Job[Any]"]) -> None:
    """Refuse to go on if a file of `fedlib` that these jobs reach has changed since its import."""
    sources.check_unedited({path for job in jobs for path in sources.reach(*_roots(job)).files})


def _roots(job: "Job[Any]") -> tuple[tuple[Any, ...], frozenset[tuple[type, str]]]:
    """Its class, those in its fields, and which of their methods play no part in `run`."""
    definitions: list[Any] = list(_GIVEN_TO_EVERY_JOB)
    _plain(job, definitions, read_data=False)
    needed = [kind for other in job.needs() for kind in type(other).__mro__]
    unused = {(kind, name) for kind in (*type(job).__mro__, *needed) for name in _BOOKKEEPING}
    unused |= {(kind, "load") for kind in type(job).__mro__ if kind not in needed}
    return tuple(dict.fromkeys([*definitions, *map(type, job.needs())])), frozenset(unused)


def code_hash(*definitions: Any, unused: frozenset[tuple[type, str]] = frozenset()) -> str | None:
    """A hash of the code that these classes and functions reach, wherever their files lie.

    It is None if no file says what would run, as for a class from a cell.
    """
    if not all(map(sources.is_in_a_file, definitions)):
        return None
    digest, files = sources.reach(tuple(dict.fromkeys(definitions)), unused)
    return digest if sources.is_as_imported(files) else None


def _files(root: Path) -> list[Path]:
    return sorted(root.rglob("*.py")) if root.is_dir() else [root]


def _plain(value: Any, definitions: list[Any], read_data: bool = True) -> Any:
    """A value as JSON. The classes and functions met on the way are added to `definitions`."""

    def plain(value: Any, name: object = None) -> Any:
        if name == "dataset" and isinstance(value, str | Path) and read_data:
            dataset = load_dataset(value)
            return [dataset.name, dataset.checksum]
        if name == "model":
            names = value if isinstance(value, tuple) else [value]
            definitions.extend(load_plugin(each) for each in names if is_plugin(each))
        if isinstance(value, type) or inspect.isfunction(value):
            definitions.append(value)
            moves = value.__module__.startswith(PREFIX)  # a plug-in's file may lie anywhere
            return f"{PREFIX if moves else value.__module__}.{value.__qualname__}"
        if isinstance(value, BaseModel):
            return [plain(type(value)), plain(dict(value))]
        if dataclasses.is_dataclass(value):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return [plain(type(value)), plain(fields)]
        if isinstance(value, Mapping):
            return {str(label): plain(item, label) for label, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return value.item() if isinstance(value, np.generic) else value

    return plain(value)
