"""When each of `reproduce`'s notebooks starts, so that the cores are busy and not crowded."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fedlib.runs import machine
from fedlib.runs.cache import CacheEntry
from fedlib.runs.compute import in_order, is_long, job_flops
from fedlib.runs.tasks import Task
from fedlib.runs.workers import training_device

_MOST_AT_ONCE = 3  # on two cores, one can then load or wait while two compute
_A_MINUTE = 1e12  # about so many FLOPs keep one core busy for that long


class Turns:
    """A notebook that trains on workers uses every core. The next starts as it turns to drawing.

    Workers take seconds to start. So where the notebooks can fill the cores by themselves, one with
    little to train does that in its own kernel, and the next starts at once.
    """

    def __init__(self, tasks: Sequence[Task]) -> None:
        """This also finds missing data, or a cluster that does not answer, before any training."""
        cores = machine.workers()
        together = {task for task in tasks if not task.listing.alone}
        self.slots = _MOST_AT_ONCE if cores > 1 else 1
        on_this_cpu = training_device() == "cpu" and not os.environ.get("FEDLIB_SCHEDULER")
        self._fill_the_cores = on_this_cpu and cores < min(self.slots, len(together))
        self._work = {task: _job_sizes(task) for task in tasks}
        self._waiting = together
        self._queue = threading.Lock()
        self._on_workers: set[Task] = set()

    def _to_train(self, task: Task) -> dict[Path, float]:
        return {entry.folder: size for entry, size in self._work[task] if not entry.whole()}

    def _suits_one_core(self, task: Task) -> bool:
        """Whether it has little to train, and none of that is wanted by a later notebook."""
        if not self._fill_the_cores or task.listing.alone or not task.jobs():
            return False
        own = self._to_train(task)
        for later in self._waiting:
            if any(entry.folder in own for entry, _ in self._work[later]):
                return False
        return sum(own.values()) < _A_MINUTE

    def _workers_are_busy(self) -> bool:
        running = self._on_workers.copy()  # other threads take their tasks out of it
        return any(is_long(self._to_train(task).values()) for task in running)

    @contextmanager
    def take(self, task: Task) -> Iterator[dict[str, str]]:
        """Wait for the task's turn, and give the environment variables of its kernel."""
        with self._queue:
            while self._workers_are_busy():
                time.sleep(0.5)
            self._waiting.discard(task)
            one_core = self._suits_one_core(task)
            if not one_core:
                self._on_workers.add(task)
        try:
            yield {"FEDLIB_WORKERS": "1"} if one_core else {}
        finally:
            self._on_workers.discard(task)


def _job_sizes(task: Task) -> list[tuple[CacheEntry, float]]:
    """Each job that the task needs, with its FLOPs."""
    return [(entry, job_flops(entry.job)) for wave in in_order(task.jobs()) for entry in wave]
