"""Training described as data, and the workspace that a job runs in."""

import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from fedlib.cohort import default_device
from fedlib.cohort.relay import Share
from fedlib.errors import InputError
from fedlib.runs import store

Result = TypeVar("Result", covariant=True)
Other = TypeVar("Other")

CHECKPOINT = "checkpoint"
CHECKPOINT_SECONDS = 20.0
INFERENCE = 0.3  # predicting a sample costs about this share of training on it
# Marks a field that a job did not always have, and whose default is what the job did before. At
# that default it is left out of the job's spec, so that runs saved earlier are still found.
ADDED_LATER = {"added_later": True}


@dataclass(frozen=True)
class Memory:
    """What a job holds at its peak."""

    clients: int = 1  # that train at once
    batch: int = 32  # the samples in each one's batch
    models: int = 0  # that are only stored
    images: float = 0


@dataclass(frozen=True)
class Cost:
    """A job's rough size: training samples, with predictions counted in, and bytes on disk."""

    model: str
    dataset: str
    samples: float
    bytes: float = 0
    memory: Memory = Memory()
    mixed_with: tuple[str, ...] = ()  # other models, which each take as many of the samples


class Job(ABC, Generic[Result]):
    """A frozen dataclass that alone decides a result. Its `dataset` field stands for the data."""

    def needs(self) -> Sequence["Job[Any]"]:
        """The jobs whose results this one reads."""
        return ()

    def describe(self) -> dict[str, Any]:
        """Its `partition`, `method`, `clients` and `seed`, as far as it has them, for a dry run."""
        return {}

    @abstractmethod
    def cost(self) -> Cost:
        """For progress, ordering and dry runs. It needs no data if it uses `data.outline`."""

    @abstractmethod
    def run(self, work: "Workspace") -> None:
        """Do the work, and write the result into the workspace."""

    @abstractmethod
    def load(self, folder: Path) -> Result:
        """Read what `run` wrote."""


def map_jobs(function: Callable[[Job[Any]], Any], jobs: Any, lazily: bool = False) -> Any:
    """Apply a function to each job in nested dicts and lists, and keep their shape.

    With `lazily`, a dict's value is worked out anew each time that it is looked up.
    """
    if isinstance(jobs, Job):
        return function(jobs)
    if isinstance(jobs, Mapping):
        mapped = _Mapped(jobs, lambda item: map_jobs(function, item, lazily))
        return mapped if lazily else dict(mapped.items())
    if isinstance(jobs, Iterable) and not isinstance(jobs, str):
        return [map_jobs(function, item, lazily) for item in jobs]
    raise InputError(f"{jobs!r} is not a job. Pass jobs, in any nesting of lists and dicts.")


@dataclass(eq=False)
class _Mapped(Mapping[Any, Any]):
    """A view of `source` that passes each value through `function` when it is looked up."""

    source: Mapping[Any, Any]
    function: Callable[[Any], Any]

    def __getitem__(self, name: Any) -> Any:
        return self.function(self.source[name])

    def __iter__(self) -> Iterator[Any]:
        return iter(self.source)

    def __len__(self) -> int:
        return len(self.source)


def _unknown_job(job: Job[Any]) -> Path:
    raise KeyError(job)


@dataclass
class Workspace:
    """A running job's folder, which outlives a kill, and the functions that its caller gives it."""

    folder: Path
    device: torch.device = field(default_factory=default_device)
    progress: Callable[[float], None] = lambda done: None  # takes the fraction that is done
    locate: Callable[[Job[Any]], Path] = _unknown_job  # gives the folder of a job that is needed
    share: Share = lambda net: net  # train on `share(net)`, to stack with other jobs if asked
    _saved: float = field(default_factory=time.monotonic)  # when the last checkpoint ended
    _saving: float = 0.0  # the seconds that it took

    @classmethod
    def at(cls, folder: Path, **links: Any) -> "Workspace":
        """The workspace in a folder, which is made, or cleared of half-written files."""
        folder.mkdir(0o700, parents=True, exist_ok=True)  # the data may be private
        for scratch in folder.rglob(".*tmp*"):  # left by a kill
            scratch.unlink()
        return cls(folder, **links)

    def result(self, job: Job[Other]) -> Other:
        """The result of a job that this one `needs`."""
        return job.load(self.locate(job))

    def between(self, start: float, end: float) -> "Workspace":
        """The same workspace, for a stage whose progress covers that part of the whole."""
        return replace(self, progress=lambda done: self.progress(start + done * (end - start)))

    def save(self, name: str, tree: Any) -> None:
        """Store nested tensors, arrays and plain values."""
        store.save(self.folder / name, tree)

    def load(self, name: str) -> Any:
        """Read back what `save` stored."""
        return store.load(self.folder / name, self.device)

    def checkpoint(self, state: Any, now: bool = False) -> None:
        """Offer the state to resume from, or a function that gives it. It is saved now and then."""
        began = time.monotonic()
        # A state that takes over a second to write is saved less often, in proportion.
        if now or began - self._saved >= CHECKPOINT_SECONDS * max(1, self._saving):
            try:
                self.save(CHECKPOINT, state() if callable(state) else state)
            except OSError as error:  # a full cache must not cost the run itself
                message = f"No checkpoint was saved ({error.strerror}). Set FEDLIB_CACHE."
                warnings.warn(message, stacklevel=1)
            self._saved = time.monotonic()
            self._saving = self._saved - began

    def resume(self) -> Any:
        """The last saved state, or None."""
        try:
            return self.load(CHECKPOINT) if (self.folder / CHECKPOINT).exists() else None
        except store.Damaged:
            warnings.warn("A checkpoint is damaged, so its run starts again.", stacklevel=1)
            return None
