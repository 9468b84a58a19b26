"""A job's cache key: its spec, its data's checksum and the code of its stage."""

import ast
import dataclasses
import hashlib
import inspect
import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from fedlib.data import load_dataset
from fedlib.errors import InputError
from fedlib.runs.job import Job

PACKAGE = Path(__file__).resolve().parents[1]
_SHARED = ("data", "models", "cohort", "seeds.py")
_READERS = PACKAGE / "data" / "sources"  # the data's checksum speaks for these

# Read now, so that a key describes the code that is running, even if a file is edited later.
_SOURCES = {path: path.read_bytes() for path in PACKAGE.rglob("*.py")}


def key(job: Job[Any]) -> str:
    """The name of the job's entry in the cache."""
    identity = [_describe(job), _code(type(job)), [key(other) for other in job.needs()]]
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return f"{type(job).__name__}-{digest[:24]}"


def check_unedited(kind: type[Job[Any]]) -> None:
    """After an edit in a live kernel, nobody can say whether the old or the new code would run."""
    for path in stage(kind):
        if path in _SOURCES and meaning(path.read_bytes()) != meaning(_SOURCES[path]):
            raise InputError(f"{path.name} has changed since it was imported. Restart the kernel.")


def library_hash() -> list[str]:
    """Stands for all of the library's code, analysis included."""
    return sorted(map(meaning, _SOURCES.values()))


def stage(kind: type[Job[Any]]) -> list[Path]:
    """The source files that shape the results of one kind of job."""
    roots = [PACKAGE / name for name in _SHARED + kind.code]
    if missing := [root for root in roots if not root.exists()]:
        raise FileNotFoundError(f"{kind.__name__}.code names {missing[0]}, which does not exist.")
    files = {
        path
        for path in _SOURCES
        if any(path.is_relative_to(root) for root in roots) and not path.is_relative_to(_READERS)
    }
    return sorted(files | {Path(inspect.getfile(kind)).resolve()})


@cache
def _code(kind: type[Job[Any]]) -> list[str]:
    return sorted(meaning(_SOURCES.get(path) or path.read_bytes()) for path in stage(kind))


@cache
def meaning(source: bytes) -> str:
    """A hash of source code that comments, docstrings and formatting do not change."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value = ast.Constant("")
    return hashlib.sha256(ast.dump(tree).encode()).hexdigest()


def _describe(value: Any, name: object = None) -> Any:
    if name == "dataset" and isinstance(value, str | Path):
        dataset = load_dataset(value)
        return [dataset.name, dataset.checksum]
    if isinstance(value, BaseModel):
        return [type(value).__name__, _describe(dict(value))]
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return [type(value).__name__, _describe(fields)]
    if isinstance(value, Mapping):
        return {str(label): _describe(item, label) for label, item in value.items()}
    if isinstance(value, list | tuple):
        return [_describe(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value
