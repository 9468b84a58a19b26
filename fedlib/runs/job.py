"""Training described as data, and the workspace that a job runs in."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch

from fedlib.cohort.relay import Share
from fedlib.runs import store

Result = TypeVar("Result", covariant=True)
Other = TypeVar("Other")

CHECKPOINT = "checkpoint"
CHECKPOINT_SECONDS = 20.0


@dataclass(frozen=True)
class Cost:
    """A job's rough size: training samples (an inference counts as 0.3) and bytes on disk."""

    model: str
    dataset: str
    samples: float
    bytes: float = 0


class Job(ABC, Generic[Result]):
    """A frozen dataclass that alone decides a result. A `dataset` field stands for the data itself.

    Attributes:
        code: The files and folders of `fedlib` that shape the result, beyond the job's own file
            and those that every job uses. Editing one of them changes the job's cache key.
    """

    code: ClassVar[tuple[str, ...]] = ()

    def needs(self) -> Sequence["Job[Any]"]:
        """The jobs whose results this one reads."""
        return ()

    def cacheable(self) -> bool:
        """False if the job uses code from outside `fedlib`. It then runs in the caller, afresh."""
        return True

    @abstractmethod
    def cost(self) -> Cost:
        """For progress, ordering and estimates."""

    @abstractmethod
    def run(self, work: "Workspace") -> None:
        """Do the work, and write the result into the workspace."""

    @abstractmethod
    def load(self, folder: Path) -> Result:
        """Read what `run` wrote."""


@dataclass
class Workspace:
    """A job's folder, which outlives a kill, and its links to the caller."""

    folder: Path
    device: torch.device
    progress: Callable[[float], None]  # takes the fraction that is done
    locate: Callable[[Job[Any]], Path]
    share: Share = lambda net: net  # train on `share(net)`, to stack with other jobs if asked
    _saved: float = field(default_factory=time.monotonic)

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

    def checkpoint(self, state: Any) -> None:
        """Offer the state to resume from, or a function that gives it. It is saved now and then."""
        if time.monotonic() - self._saved >= CHECKPOINT_SECONDS:
            self.save(CHECKPOINT, state() if callable(state) else state)
            self._saved = time.monotonic()

    def resume(self) -> Any:
        """The last saved state, or None."""
        return self.load(CHECKPOINT) if (self.folder / CHECKPOINT).exists() else None
